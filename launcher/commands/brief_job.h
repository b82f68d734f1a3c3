#ifndef LOCKSTEP_LAUNCHER_COMMANDS_BRIEF_JOB_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_BRIEF_JOB_H_

#include <functional>
#include <string>

#include "launcher/preflight/preflight.h"
#include "launcher/supervisor/supervisor.h"

namespace lockstep {

// Waits for the job's other machines, if it has any, and fits `checked` to them.
template <typename Checked>
absl::StatusOr<std::unique_ptr<Machine>> JoinBriefJob(const Registry& registry,
                                                      const Application& application,
                                                      Checked& checked) {
  LS_TRY_ASSIGN(auto machine,
                Machine::Join(checked.placement, application, checked.file.join_timeout));
  LS_TRY(AdoptTerms(registry, machine->seat().terms, checked));
  return machine;
}

// Supervises a job that saves nothing, and passes on its records. Faults that it survives are
// printed as warnings. An error if it did not finish.
absl::Status RunBriefJob(const Launch& launch, Machine& machine,
                         const std::function<void(const std::string&)>& on_record);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_BRIEF_JOB_H_
