#ifndef LOCKSTEP_LAUNCHER_RUN_DATA_RECORD_H_
#define LOCKSTEP_LAUNCHER_RUN_DATA_RECORD_H_

#include <filesystem>

#include "core/train/job_plan.h"

namespace lockstep {

// Writes run_file::kData: what `predict` needs to know of the training data.
absl::Status WriteDataRecord(const JobPlan& plan, const std::filesystem::path& folder);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_DATA_RECORD_H_
