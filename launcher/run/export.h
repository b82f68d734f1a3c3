#ifndef LOCKSTEP_LAUNCHER_RUN_EXPORT_H_
#define LOCKSTEP_LAUNCHER_RUN_EXPORT_H_

#include <filesystem>

#include "core/train/job_plan.h"

namespace lockstep {

// For a model of a published family, writes the run's `huggingface` folder from the weights that
// are its result.
absl::Status ExportModel(const JobPlan& plan, const std::filesystem::path& folder);
// Removes only what ExportModel writes.
absl::Status RemoveExport(const std::filesystem::path& folder);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_EXPORT_H_
