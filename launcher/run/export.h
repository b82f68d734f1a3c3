#ifndef LOCKSTEP_LAUNCHER_RUN_EXPORT_H_
#define LOCKSTEP_LAUNCHER_RUN_EXPORT_H_

#include <filesystem>
#include <string_view>

#include "core/state/output_folder.h"
#include "core/train/job_plan.h"

namespace lockstep {

// For a model of a published family, writes the run's `huggingface` folder from the weights that
// are its result.
absl::Status ExportModel(const JobPlan& plan, const OutputFolder& run);
// Whether the run's export is missing, damaged or from other weights.
bool NeedsExport(const JobPlan& plan, const std::filesystem::path& run);
// Refuses an export, wherever it now is, in which a file beside the weights has changed. Any other
// folder passes. If `only` names a file, no other counts.
absl::Status VerifyExport(const std::filesystem::path& folder, std::string_view only = "");
// Removes only what ExportModel writes.
absl::Status RemoveExport(const std::filesystem::path& folder);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_EXPORT_H_
