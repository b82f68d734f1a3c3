// Whether a job fits, and what to change if it does not.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_MEMORY_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_MEMORY_H_

#include "core/device/device.h"
#include "core/train/job_plan.h"

namespace lockstep {

// Against the machine's memory and the devices' own.
absl::Status CheckMemory(const JobPlan& plan, const Inventory& inventory, int local_ranks);

// Returns the fewest ranks with which the job can go on after a loss. That is 1, unless the
// survivors must each compute a larger share at once.
int FewestRanksThatFit(const JobPlan& plan, const Inventory& inventory, int local_ranks);

// Returns advice for a machine that has run out of memory, although the job seemed to fit.
std::string HowToNeedLessMemory(const JobPlan& plan);

// Adds advice to a lack of device memory. Other errors pass.
absl::Status AdviseOnMemory(const JobPlan& plan, const absl::Status& error);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_MEMORY_H_
