#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/graph/work.h"
#include "core/train/learnability.h"
#include "launcher/commands/chat_sample.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/graph_check.h"
#include "launcher/job_file/memory.h"
#include "launcher/preflight/graph_choice.h"
#include "launcher/preflight/hub.h"
#include "launcher/preflight/planned_gpu.h"
#include "launcher/preflight/reference_check.h"
#include "launcher/system/printable.h"
#include "launcher/system/table.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

void PrintLayers(const Model& model) {
  const Shape input = SampleOf(model.graph.spec(model.inputs).shape);
  std::vector<Strings> rows = {{"layer", "type", "output", "parameters"},
                               {"input", "", FormatSampleShape(input), ""}};
  for (const LayerSummary& layer : model.layers) {
    rows.push_back({layer.name, layer.type, FormatSampleShape(layer.output),
                    layer.parameters > 0 ? FormatCount(layer.parameters) : ""});
  }
  PrintTable(std::cout, rows, 3);
}

void PrintLine(std::string_view label, const auto&... parts) {
  std::cout << absl::StrFormat("%-17s%s\n", label, OneLine(absl::StrCat(parts...)));
}

// Shows how the data files were understood.
void PrintRecord(const DataRecord& record) {
  constexpr size_t kMostListed = 12;
  Strings features;
  features.reserve(record.features.size());
  for (const auto& [name, categories] : record.features) {
    features.push_back(
        categories.empty() ? name : absl::StrCat(name, " (one of ", categories.size(), ")"));
  }
  for (const auto& [label, names] : {std::pair{"Features:", std::span<const std::string>(features)},
                                     {"Classes:", record.class_names}}) {
    if (!names.empty())
      PrintLine(label, FormatCount(std::ssize(names)), ": ", ListFirst(names, kMostListed));
  }
  for (const auto& [label, scale] :
       {std::pair{"Inputs:", &record.normalization}, {"Targets:", &record.target_normalization}}) {
    if (!*scale) continue;
    PrintLine(label, "normalized by mean ", ListFirst((*scale)->mean, kMostListed), " and std ",
              ListFirst((*scale)->std, kMostListed));
  }
}

int64_t CountParameters(const Model& model, bool only_trained) {
  int64_t count = 0;
  for (const Variable& variable : model.variables) {
    if (only_trained ? variable.gradient.has_value() : variable.is_parameter)
      count += variable.spec.elements();
  }
  return count;
}

// One rank's memory. What a machine's ranks share is divided among them.
struct RankMemory {
  using Parts = std::vector<std::pair<const char*, uint64_t>>;

  explicit RankMemory(const CheckedJob& checked) {
    const MemoryEstimate& memory = checked.memory;
    const int ranks = checked.room.ranks;
    device = {
        {"weights", memory.weights},
        {"frozen weights", memory.frozen / (checked.room.devices.empty() ? ranks : 1)},
        {"gradients", memory.gradients},
        {"optimizer", memory.optimizer},
        {"shards", memory.shards},
        {"room to deal shards", std::max(memory.RoomToDeal(), memory.ForStep()) - memory.ForStep()},
        {"activations", memory.activations},
        {"scratch", memory.scratch},
        {"batches", memory.batches}};
    host = {{"snapshot", memory.SnapshotOf(ranks) / ranks},
            {"buffers", memory.buffers},
            {"data", memory.data / ranks},
            {"program", memory.process + memory.launcher / ranks}};
  }

  static uint64_t Sum(const Parts& parts) {
    uint64_t sum = 0;
    for (const auto& [name, bytes] : parts) sum += bytes;
    return sum;
  }

  static std::string Describe(const Parts& parts) {
    Strings texts;
    for (const auto& [name, bytes] : parts) {
      if (bytes > 0) texts.push_back(absl::StrCat(name, " ", FormatBytes(bytes)));
    }
    return absl::StrCat(FormatBytes(Sum(parts)), " (", absl::StrJoin(texts, ", "), ")");
  }

  Parts device;
  Parts host;
};

void PrintMemory(const CheckedJob& checked) {
  const RankMemory rank(checked);
  const MemoryRoom& room = checked.room;
  const uint64_t total = RankMemory::Sum(rank.device) + RankMemory::Sum(rank.host);
  PrintLine("Memory per rank:", FormatBytes(total));
  PrintLine(room.devices.empty() ? "  To compute:" : "  On the device:",
            RankMemory::Describe(rank.device));
  PrintLine(room.devices.empty() ? "  Beside that:" : "  On the host:",
            RankMemory::Describe(rank.host));
  if (room.devices.empty()) {
    PrintLine("Memory in all:", FormatBytes(checked.memory.OnCpus(room.ranks)), " of ",
              FormatBytes(room.host));
  } else {
    PrintLine("Device memory:", FormatBytes(std::ranges::min(room.devices)),
              " is left beside the driver");
  }
}

void PrintSharding(const CheckedJob& checked) {
  const JobPlan& plan = *checked.plan;
  const bool is_on = plan.layout().is_sharded();
  if (!is_on && plan.ranks() <= 2) return;
  const MemoryEstimate sharded = WithShards(checked.memory, plan.ShardedLayout(), plan.ranks());
  PrintLine("Sharding:", is_on ? "on" : "off", "; a rank's weights and optimizer state take ",
            FormatBytes(sharded.weights + sharded.shards), " with it, and ",
            FormatBytes(plan.layout().bytes()), " without");
  if (!is_on || !checked.fits.ok()) return;
  const int fewest = FewestRanksThatFit(plan, checked.memory, checked.room, /*is_sharded=*/true);
  if (fewest > 1) PrintLine("", "it fits on no fewer than ", fewest, " ranks");
}

void PrintFigures(const CheckedJob& checked) {
  const JobPlan& plan = *checked.plan;
  const RankMemory rank(checked);
  const Work work = CountWork(plan.model().graph, checked.file.device);
  const nlohmann::ordered_json figures = {
      {"parameters", CountParameters(plan.model(), /*only_trained=*/false)},
      {"trained_parameters", CountParameters(plan.model(), /*only_trained=*/true)},
      {"samples", plan.data(Mode::kTraining)->size()},
      {"fits", checked.fits.ok()},
      {"sharded", plan.layout().is_sharded()},
      {"device_bytes", RankMemory::Sum(rank.device)},
      {"host_bytes", RankMemory::Sum(rank.host)},
      {"flops", work.flops},
      {"bytes_moved", work.bytes_moved}};
  std::cout << figures.dump() << "\n";
  PrintNotes(checked.notes);
}

void PrintSummary(const CheckedJob& checked) {
  const JobPlan& plan = *checked.plan;
  const Dataset* eval = plan.data(Mode::kEvaluation);
  PrintLayers(plan.model());
  std::cout << "\n";
  PrintLine("Parameters:", FormatCount(CountParameters(plan.model(), /*only_trained=*/false)),
            ", of which ", FormatCount(CountParameters(plan.model(), /*only_trained=*/true)),
            " are trained");
  PrintLine("Samples:", FormatCount(plan.data(Mode::kTraining)->size()), " to train on, ",
            eval != nullptr ? FormatCount(eval->size()) : "none", " to evaluate");
  PrintRecord(plan.data().record);
  PrintLine("Steps:", FormatCount(plan.total_steps()), " (",
            FormatCount(plan.sampler(Mode::kTraining).steps_per_epoch()),
            " an epoch), in batches of ", plan.job().train.batch_size,
            " and micro-batches of up to ", plan.micro_batch_size());
  if (!plan.model().mixes_samples.empty()) {
    PrintLine("Batch norm:", plan.split(Mode::kTraining).is_one_group()
                                 ? "over the whole batch"
                                 : "over each micro-batch, as train.micro_batch_size is set");
  }
  PrintLine("Runs on:", checked.file.device == kPlannedGpu
                            ? absl::StrCat(Plural(checked.ranks, "GPU"), " of ",
                                           FormatBytes(checked.inventory.memory_bytes.front()))
                            : checked.DescribeRanks());
  PrintMemory(checked);
  PrintSharding(checked);
  for (const std::string& note : checked.notes) PrintLine("Note:", note);
}

absl::StatusOr<CheckedJob> PlanForGpus(Registry& registry, JobOptions job, uint64_t device_memory) {
  if (!job.device.empty() && job.device != "cuda" && job.device != "auto")
    return Invalid("--device-memory plans for GPUs; remove --device ", job.device);
  LS_TRY(AddPlannedGpu(registry, device_memory));
  job.device = kPlannedGpu;
  job.settings.emplace_back("cluster.communicator=auto");
  LS_TRY_ASSIGN(JobFile file, LoadJob(registry, job, RunWeights::kIgnored));
  file.job.data.plans_only = true;
  if (const DataSource& source = file.job.data.train;
      source.format == "text" || source.format == "chat" || !source.csv.text.empty())
    LS_TRY(FetchHubTokenizer(file));
  LS_TRY(ChooseGraph(job, {}, file));
  // Weights that are at hand can tell the size of a classifier's head.
  ModelSpec& model = file.job.model;
  if (InputFiles files;
      StoredWeights::AreNamedBy(model) && !StoredWeights::Open(registry, model, files).ok()) {
    model.weights = model.pretrained = model.adapter = "";
  }
  return PlanJob(registry, std::move(file), job, Mode::kTraining, Scratch::kAlways);
}

absl::StatusOr<CheckedJob> CheckOnThisMachine(Registry& registry, const JobOptions& job) {
  LS_TRY_ASSIGN(JobFile file, LoadJob(registry, job, RunWeights::kIfPresent));
  LS_TRY_ASSIGN(CheckedJob checked,
                PlanJob(registry, std::move(file), job, Mode::kTraining, Scratch::kAlways));
  if (!checked.fits.ok()) return checked;
  LS_TRY(CheckPlannedJob(checked));
  LS_TRY(CheckNewRunCanLearn(*checked.plan));
  const ModelSpec& model = checked.file.job.model;
  if (HasReferenceBatch(model)) {
    LS_TRY(RepeatReferenceBatch(registry, checked, model));
    checked.notes.emplace_back("the reference batch gives PyTorch's outputs and gradients");
  } else if (model.graph_file) {
    checked.notes.push_back(model.graph + " has no reference batch to repeat");
  }
  return checked;
}

}  // namespace

ExitCode CheckCommand(Registry& registry, const JobOptions& job, const CheckFlags& options) {
  if (IsGraphFolder(job.job)) return CheckGraphFolder(registry, job, options);
  const absl::StatusOr<CheckedJob> checked =
      options.device_memory ? PlanForGpus(registry, job, *options.device_memory)
                            : CheckOnThisMachine(registry, job);
  if (!checked.ok()) return PrintSetupError(checked.status());
  (options.json ? PrintFigures : PrintSummary)(*checked);
  const absl::Status shown = options.json ? absl::OkStatus() : PrintChatSample(*checked->plan);
  std::cout.flush();
  if (!shown.ok()) return PrintSetupError(shown);
  return checked->fits.ok() ? ExitCode::kDone : PrintSetupError(checked->fits);
}

}  // namespace lockstep
