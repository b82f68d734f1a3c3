#include "launcher/preflight/graph_choice.h"

#include "core/model/graph_file.h"
#include "core/state/seal.h"
#include "launcher/job_file/graph_model.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/preflight/importing.h"
#include "launcher/run/ending.h"
#include "launcher/run/names.h"
#include "launcher/run/verify.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The graph that a run was trained with.
struct KeptGraph {
  fs::path run;
  std::shared_ptr<const GraphFile> graph;  // It is null if there is no such run.
  std::string import_record;
};

// The files' names are `prefix` followed by those that they have in a run folder.
absl::StatusOr<KeptGraph> ReadKeptGraph(const fs::path& run, const std::string& prefix) {
  KeptGraph kept = {run};
  const std::string graph = prefix + run_file::kGraph;
  LS_TRY_ASSIGN(std::string text, ReadFile(graph, GraphFile::kMaxBytes));
  LS_TRY_ASSIGN(kept.graph, At(graph, ParseGraphFile(std::move(text))));
  const std::string record = prefix + run_file::kImport;
  if (!Exists(record)) return kept;
  LS_TRY_ASSIGN(text, ReadFile(record, GraphFile::kMaxBytes));
  auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!IsWholeJson(text) || !json.is_object())
    return Invalid(record, " is damaged; restore it from a copy of the run");
  json.erase(kJsonSeal);
  kept.import_record = json.dump();
  return kept;
}

// Looks in the run that the job resumes, in the one that its weights come from, and in its own.
absl::StatusOr<KeptGraph> FindKeptGraph(const JobOptions& options, const GraphUse& use,
                                        const Job& job) {
  std::vector<std::pair<fs::path, std::string>> places;
  if (!use.checkpoint.empty())
    places.emplace_back(use.checkpoint.parent_path().parent_path(),
                        use.checkpoint / NameOfCopy(""));
  const auto add_run = [&](const fs::path& run) { places.emplace_back(run, run / ""); };
  const bool has_weights = !job.model.weights.empty();
  if ((has_weights || job.data.resumes) && !job.data.record.empty())
    add_run(fs::path(job.data.record).parent_path());
  if (has_weights && options.IsJobOfRun()) add_run(options.DefaultOutput());
  absl::StatusOr<KeptGraph> kept = KeptGraph();
  for (const auto& [run, prefix] : places) {
    if (!Exists(prefix + run_file::kGraph)) continue;
    kept = ReadKeptGraph(run, prefix);
    // Only a checkpoint's copy has a twin to fall back on.
    if (kept.ok() || !prefix.ends_with(NameOfCopy(""))) break;
  }
  return kept;
}

void TakeKeptGraph(const KeptGraph& kept, JobFile& file) {
  file.job.model.graph = kept.run;
  file.job.model.graph_file = kept.graph;
  if (IsImported(file.job.model)) file.import_record = kept.import_record;
}

absl::Status ChooseExported(const JobOptions& options, const GraphUse& use, const KeptGraph& kept,
                            JobFile& file) {
  ModelSpec& spec = file.job.model;
  const fs::path folder = spec.graph;
  if (spec.weights.empty()) spec.weights = folder / GraphFile::kWeights;
  const bool is_named_anew = file.resolved.Find("model")->Find("graph")->is_from_setting;
  if (kept.graph && !is_named_anew &&
      (!use.trains || options.IsJobOfRun() || !Exists(folder / GraphFile::kName))) {
    TakeKeptGraph(kept, file);
    // The folder is worth naming for its reference batch.
    const auto exported = use.trains ? ReadGraphFile(folder).value_or(nullptr) : nullptr;
    if (exported && exported->checksum == kept.graph->checksum) spec.graph = folder;
    return absl::OkStatus();
  }
  if (folder.filename() == GraphFile::kName)
    return Invalid(spec.origin, ": 'graph' names a folder; write ", folder.parent_path().string());
  if (!Exists(folder)) {
    return Invalid(spec.origin, ": ", folder.string(),
                   " does not exist; name a folder that lockstep.from_torch wrote");
  }
  LS_TRY_ASSIGN(spec.graph_file, At(spec.origin, ReadGraphFile(folder)));
  return absl::OkStatus();
}

absl::Status ChooseImported(const GraphUse& use, const KeptGraph& kept, JobFile& file) {
  const Job& job = file.job;
  const bool needs_first_weights = job.frozen_source.empty() && job.model.weights.empty();
  if (!kept.import_record.empty() && !needs_first_weights) {
    JobFile as_kept = file;
    TakeKeptGraph(kept, as_kept);
    bool suits = !use.trains || !use.checkpoint.empty();
    if (!suits) {
      LS_TRY_ASSIGN(suits, ImportSuitsData(as_kept));
    }
    if (suits) {
      file = std::move(as_kept);
      return absl::OkStatus();
    }
  }
  return ImportPretrained(use.trains, file);
}

}  // namespace

absl::Status ChooseGraph(const JobOptions& options, const GraphUse& use, JobFile& file) {
  const ModelSpec& spec = file.job.model;
  const bool is_imported = IsImported(spec);
  if (!is_imported && spec.graph.empty()) return absl::OkStatus();
  LS_TRY_ASSIGN(const KeptGraph kept, FindKeptGraph(options, use, file.job));
  const bool resumes = file.job.data.resumes || !use.checkpoint.empty();
  if (resumes && !kept.graph) {
    return Invalid(spec.origin, ": cannot resume, as the run has no ", run_file::kGraph,
                   "; restore it, or start a new run with --overwrite or another --output");
  }
  LS_TRY(is_imported ? ChooseImported(use, kept, file) : ChooseExported(options, use, kept, file));
  if (kept.graph && kept.graph->checksum != spec.graph_file->checksum) {
    const std::string other = absl::StrCat(
        is_imported ? DescribeFolder(spec.pretrained) + " now gives" : spec.graph + " holds",
        " another graph than ", kept.run.string(), " was trained with");
    if (resumes) {
      return Invalid(
          spec.origin, ": cannot resume: ", other, "; ",
          is_imported ? "undo the change" : ResumeCommand(kept.run) + " goes on with the run's own",
          ", or start a new run with --overwrite or another --output");
    }
    file.notes_on_graph.push_back(other);
  }
  return TakeGraphDefaults(file);
}

}  // namespace lockstep
