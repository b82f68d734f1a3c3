// What a job needs to know about a run that was made before it.

#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_EARLIER_RUN_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_EARLIER_RUN_H_

#include <filesystem>
#include <optional>

#include "core/data/data_record.h"
#include "launcher/job_file/changes.h"
#include "launcher/job_file/job_file.h"

namespace lockstep {

// Returns the first sign that the run in `folder` was trained by another job than `file`: a
// difference in the model, the loss or the training data. --set may name other data.
absl::StatusOr<std::optional<Change>> FindOtherTask(const Registry& registry,
                                                    const std::filesystem::path& folder,
                                                    const JobFile& file);

// For the record at `path`, which has no history, works one out from the job of its run. It
// changes nothing unless that job's data still has the fingerprints that the run saved.
void RecoverHistory(const std::filesystem::path& path, DataRecord& record);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_EARLIER_RUN_H_
