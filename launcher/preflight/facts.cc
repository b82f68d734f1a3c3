#include "launcher/preflight/facts.h"

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/data/open/saved_record.h"
#include "core/model/graph_file.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

using Facts = std::map<std::string, Fact>;

void Set(Facts& facts, const std::string& key, const std::string& value,
         const std::string& file = "") {
  facts[key] = {key, value, file};
}

void SetFile(Facts& facts, const std::string& key, const std::string& path) {
  const auto file = MapForReading(path);
  std::error_code ignored;
  Set(facts, key, file.ok() ? FormatHash(HashBytes((*file)->bytes())) : "",
      std::filesystem::canonical(path, ignored));
}

// Adds a fact for each value under `node`, and gives the first path among the values.
std::string AddKeys(const YamlNode& node, const std::string& key, Facts& facts) {
  const bool is_path = node.text.starts_with('/');
  if (node.is(YamlNode::Kind::kScalar)) Set(facts, key, is_path ? "a path" : node.text);
  if (is_path && key.starts_with("plugins")) SetFile(facts, key, node.text);
  std::string path = is_path ? node.text : "";
  for (size_t i = 0; i < node.children.size(); ++i) {
    const YamlNode& child = node.children[i];
    std::string found =
        AddKeys(child,
                absl::StrCat(key, key.empty() ? "" : ".",
                             node.is(YamlNode::Kind::kMap) ? child.key : absl::StrCat(i)),
                facts);
    if (path.empty()) path = std::move(found);
  }
  return path;
}

Facts FactsOf(const CheckedSetup& setup, const YamlNode& job, const std::string& command) {
  const Placement& placement = setup.placement;
  Facts facts;
  AddKeys(job, "", facts);
  facts.erase("train.recompute");
  facts.erase("cluster.threads");
  facts.erase("cluster.bind_cores");
  facts.erase("cluster.join_timeout");
  Set(facts, "device", setup.file.device);
  Set(facts, "the choice of communicators", absl::StrJoin(setup.file.communicators, ", "));
  Set(facts, "the command", command);
  Set(facts, "--nodes",
      placement.is_elastic ? absl::StrCat(placement.min_nodes, ":", placement.max_nodes)
                           : absl::StrCat(placement.max_nodes));
  SetFile(facts, "the program", "/proc/self/exe");
  return facts;
}

JoinRequest Compose(const CheckedSetup& setup, const Facts& facts) {
  const Placement& placement = setup.placement;
  JoinRequest join_request = {.host = HostName(),
                              .ranks = setup.ranks,
                              .min_machines = placement.min_nodes,
                              .max_machines = placement.max_nodes,
                              .is_elastic = placement.is_elastic,
                              .heartbeat_timeout = setup.file.heartbeat_timeout};
  if (placement.task) join_request.task = placement.task->index;
  for (const auto& [key, fact] : facts) join_request.facts.push_back(fact);
  return join_request;
}

}  // namespace

std::string RecordToOffer(const JobPlan& plan) {
  constexpr size_t kMostBytes = 2 << 20;  // Half of what a message to the coordinator may hold.
  const std::string summary = plan.job().start.steps > 0 ? SummarizeRecord(plan.data().record) : "";
  return summary.size() <= kMostBytes ? summary : "";
}

JoinRequest JoinRequestOf(const CheckedSetup& setup, const std::string& command) {
  return Compose(
      setup, setup.placement.is_cluster() ? FactsOf(setup, setup.file.resolved, command) : Facts());
}

JoinRequest JoinRequestOf(const Registry& registry, const CheckedJob& checked,
                          const YamlNode& as_written,
                          const std::map<std::string, std::string>& fingerprints) {
  if (!checked.placement.is_cluster()) return Compose(checked, {});
  const JobPlan& plan = *checked.plan;
  Facts facts = FactsOf(checked, as_written, plan.mode() == Mode::kTraining ? "train" : "eval");
  for (const auto& [key, hash] : fingerprints)
    Set(facts, key, hash, plan.job().data.FileOf(key).path);
  // The fingerprint of scaled targets includes the scale, which a machine may yet take from the
  // leader. Column's own covers only the stored values.
  for (const auto& [key, mode] : {std::pair{"data.train.targets", Mode::kTraining},
                                  {"data.eval.targets", Mode::kEvaluation}}) {
    if (!plan.data().record.target_normalization || !fingerprints.contains(key)) continue;
    facts.at(key).value = FormatHash(plan.data(mode)->targets->Column::Fingerprint());
  }

  // One machine may read a run's data.json where another, which lacks it, learns from the data.
  const std::string& record = plan.job().data.record;
  Set(facts, "the run's classes and statistics",
      RecordToOffer(plan).empty() ? FormatHash(HashBytes(FormatDataRecord(plan.data().record)))
                                  : "",
      record.empty() ? "what is learned without a run's data.json" : record);

  const ModelSpec& model = plan.job().model;
  if (model.graph_file) Set(facts, "the model's graph", model.graph_file->checksum, model.graph);

  Facts unused;
  std::string file = AddKeys(*as_written.Find("model"), "model", unused);
  if (file.empty()) file = model.pretrained;  // It is a Hub name's folder.
  if (!file.empty()) {
    // A machine that resumes does not read the first weights.
    Set(facts, "the first weights",
        plan.job().start.steps == 0 ? plan.FingerprintWeights().value_or("") : "", file);
  }
  if (plan.mode() == Mode::kTraining)
    Set(facts, "the hash of the frozen weights", plan.frozen().seal());
  // The ranks compare these too, but by then one unfit machine would fail the whole job.
  if (plan.job().train.reproducible) {
    Set(facts, "cluster.threads", absl::StrCat(checked.threads));
    const DeviceDef& def = **registry.Find<DeviceDef>(checked.file.device);
    const auto device = def.list ? absl::UnimplementedError("") : def.open({});
    if (device.ok())
      Set(facts, "the processor, which train.reproducible depends on,",
          (*device)->info().processor);
  }
  return Compose(checked, facts);
}

}  // namespace lockstep
