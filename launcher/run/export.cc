#include "launcher/run/export.h"

#include <iostream>

#include "core/state/seal.h"
#include "launcher/job_file/graph_model.h"
#include "launcher/run/adapter_export.h"
#include "launcher/run/ending.h"
#include "launcher/run/model_export.h"
#include "launcher/run/result.h"
#include "launcher/run/state_dict.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool HasPublishedForm(const JobPlan& plan) {
  return FamilyToExport(plan.model().graph.registry(), plan.job().model) != nullptr;
}

ExportFolder::Warn WarningsOf(const OutputFolder& run) {
  return [&run](const std::string& text) { std::cerr << run.Show("Warning: " + text + "\n"); };
}

// Looks at what only `lockstep export` writes.
void WarnOfOlderExports(const JobPlan& plan, const OutputFolder& run) {
  const auto warn_if_older = [&](const char* name, const fs::path& weights) {
    if (!IsOlderThanModel(run.path(), weights)) return;
    WarningsOf(run)(absl::StrCat((run.path() / name).string(),
                                 " still has the weights from before the run went on"));
  };
  const fs::path folder = run.path() / run_file::kExport;
  if ((plan.job().model.lora || !HasPublishedForm(plan)) && IsOurExport(folder, kModelExport))
    warn_if_older(run_file::kExport, folder / run_file::kModel);
  if (IsOurStateDict(run.path() / run_file::kStateDict))
    warn_if_older(run_file::kStateDict, run.path() / run_file::kStateDict);
}

// These two give what to tell the user.
absl::StatusOr<std::string> ExportWholeModel(const JobPlan& plan, const fs::path& weights,
                                             const OutputFolder& run) {
  LS_TRY_ASSIGN(const WeightsFile file, WeightsFile::Map(weights));
  LS_TRY(At(weights.string(), file.Verify()));
  ModelExport model = {plan.job(), plan.model(), plan.data().record, DType::kF32,
                       /*is_copy_of_result=*/true};
  model.job.data.record = run.path() / run_file::kData;
  LS_TRY_ASSIGN(const ExportFolder folder,
                ExportFolder::Open(run.path() / run_file::kExport, kModelExport, WarningsOf(run)));
  LS_TRY(model.WriteTo(folder, [&](const fs::path& path) { return WriteWeightsFile(path, file); }));
  return model.Announce(run.name() / run_file::kExport);
}

absl::StatusOr<std::string> ExportAdapter(const JobPlan& plan, const fs::path& weights,
                                          const OutputFolder& run) {
  LS_TRY_ASSIGN(const WeightsFile file, MapAsPeftWeights(plan, weights));
  LS_TRY_ASSIGN(const ExportFolder folder, ExportFolder::Open(run.path() / run_file::kAdapter,
                                                              kAdapterExport, WarningsOf(run)));
  LS_TRY(WriteAdapterExport(plan, file, folder));
  const std::string command = CommandOnFolder("export", run.name(), "");
  if (!Exists(run.path() / run_file::kCheckpoints / FrozenFileName(plan.frozen().seal()))) {
    folder.Warning(absl::StrCat("the run lacks its frozen weights, which could no longer be read; ",
                                "restore the files that it started from, and run ",
                                ResumeCommand(run.name())));
  }
  return absl::StrCat(
      "Saved ", (run.name() / run_file::kAdapter).string(), " for PEFT",
      HasPublishedForm(plan) ? "; " + command + " merges it into a whole model" : "");
}

}  // namespace

absl::Status ExportResult(const JobPlan& plan, const OutputFolder& run) {
  const bool is_lora = plan.job().model.lora.has_value();
  WarnOfOlderExports(plan, run);
  // That export needs PyTorch, which a run does without.
  if (IsImported(plan.job().model))
    std::cerr << CommandOnFolder("export", run.name(), "") << " writes it as a published model\n";
  if (!is_lora && !HasPublishedForm(plan)) return absl::OkStatus();
  const fs::path weights = ResultOf(run.path());
  const absl::StatusOr<std::string> saved =
      (is_lora ? ExportAdapter : ExportWholeModel)(plan, weights, run);
  const std::string target = run.name() / (is_lora ? run_file::kAdapter : run_file::kExport);
  LS_TRY(At(target + " was not written", run.Show(saved.status())));
  std::cerr << "Exported " << run.Show(DescribeWeights({.weights = weights}, "")) << "\n";
  std::cout << *saved << "\n";
  return absl::OkStatus();
}

bool NeedsExport(const JobPlan& plan, const fs::path& run) {
  const bool is_lora = plan.job().model.lora.has_value();
  const fs::path result = ResultOf(run);
  if (!(is_lora || HasPublishedForm(plan)) || !Exists(result)) return false;
  const fs::path path = is_lora ? run / run_file::kAdapter / peft_file::kWeights
                                : run / run_file::kExport / run_file::kModel;
  const absl::StatusOr<WeightsFile> copy = WeightsFile::Map(path);
  if (!copy.ok() || !copy->Verify().ok() || !VerifyExport(path.parent_path()).ok()) return true;
  // What the user has exported there stays, until the run has a newer result.
  if (!is_lora && IsCustomExport(path.parent_path())) return IsOlderThanModel(run, path);
  const auto wanted = is_lora ? MapAsPeftWeights(plan, result) : WeightsFile::Map(result);
  if (!wanted.ok() || wanted->metadata != copy->metadata) return true;
  // Equal seals mean equal tensors, but a run of format version 1 has no seals.
  return !wanted->metadata.contains(kWeightsSeal) &&
         SealSources(wanted->tensors) != SealSources(copy->tensors);
}

}  // namespace lockstep
