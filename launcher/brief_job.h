#ifndef LOCKSTEP_LAUNCHER_BRIEF_JOB_H_
#define LOCKSTEP_LAUNCHER_BRIEF_JOB_H_

#include <functional>
#include <string>

#include "launcher/supervisor.h"

namespace lockstep {

// Supervises a job that saves nothing, and passes on its records. Faults that it survives are
// printed as warnings. An error if it did not finish.
absl::Status RunBriefJob(const Launch& launch,
                         const std::function<void(const std::string&)>& on_record);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_BRIEF_JOB_H_
