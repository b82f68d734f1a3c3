// Whatever a run has written is verified before a command uses it. A damaged file is replaced by a
// whole copy from the run's checkpoints, if there is one, and is kept as NAME.damaged.

#ifndef LOCKSTEP_LAUNCHER_RUN_VERIFY_H_
#define LOCKSTEP_LAUNCHER_RUN_VERIFY_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "core/state/output_folder.h"
#include "core/train/job_plan.h"

namespace lockstep {

// Gives the text of a run's job.yaml, whose first line holds a checksum of the rest.
std::string FormatRunJob(std::string_view job_text);
// Whether that file begins as FormatRunJob's text does.
bool IsOurJobFile(const std::filesystem::path& path);

// The name under which a checkpoint holds a copy of one of the run's JSON files.
std::string NameOfCopy(std::string_view file);

// Users may edit a run's job.yaml, so only what no editor would leave counts as damage. With
// `uses_weights`, it warns of any other change, and refuses one in what the weights compute.
absl::Status VerifyJobFile(const std::filesystem::path& path, bool uses_weights);

// Verifies the weights, the export and the data record that `job` takes from an earlier run.
absl::Status VerifyInputsFromRun(const Job& job);

// Restores the weights in a run's adapter folder if their header is damaged, since reading a job
// that names the folder comes before VerifyInputsFromRun. That reader reports what is left.
void RestoreUnreadableAdapter(const std::filesystem::path& folder);

// Verifies what --resume builds on. A final model that a checkpoint can make again is set aside.
absl::Status VerifyRunToResume(const std::filesystem::path& run);

// Whether the result of a finished run names the plan's frozen file, and that is missing or
// damaged.
bool LacksFrozenFile(const JobPlan& plan, const std::filesystem::path& run);
// Writes that file again. The folder must be locked.
absl::Status RestoreFrozenFile(const JobPlan& plan, const OutputFolder& run);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_VERIFY_H_
