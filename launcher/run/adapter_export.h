// A LoRA run's result in the form that PEFT loads.

#ifndef LOCKSTEP_LAUNCHER_RUN_ADAPTER_EXPORT_H_
#define LOCKSTEP_LAUNCHER_RUN_ADAPTER_EXPORT_H_

#include "core/train/job_plan.h"
#include "launcher/run/export_folder.h"

namespace lockstep {

// Gives the text of run_file::kBaseModel for a job that trains in `run`.
std::string FormatBaseModel(const Job& job, const std::filesystem::path& run);

// Verifies the run's `weights`, and gives PEFT's file of them. It keeps their metadata, so that
// they can be restored from it.
absl::StatusOr<WeightsFile> MapAsPeftWeights(const JobPlan& plan,
                                             const std::filesystem::path& weights);

// `folder` lies in the run's.
absl::Status WriteAdapterExport(const JobPlan& plan, const WeightsFile& peft_weights,
                                const ExportFolder& folder);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_ADAPTER_EXPORT_H_
