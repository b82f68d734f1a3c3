#ifndef LOCKSTEP_LAUNCHER_COMMANDS_WITHOUT_FOLDER_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_WITHOUT_FOLDER_H_

#include <functional>
#include <string>

#include "launcher/preflight/preflight.h"
#include "launcher/supervisor/supervisor.h"

namespace lockstep {

// Waits for the job's other machines, if it has any, and fits `checked` to them.
template <typename Checked>
absl::StatusOr<std::unique_ptr<Machine>> JoinWithoutFolder(const Registry& registry,
                                                           const JoinRequest& join_request,
                                                           Checked& checked) {
  LS_TRY_ASSIGN(auto machine,
                Machine::Join(checked.placement, join_request, checked.file.join_timeout));
  LS_TRY(AdoptAgreement(registry, machine->assignment().agreement, checked));
  return machine;
}

// Supervises a job that saves nothing, and passes on its records. Faults that it survives are
// printed as warnings. It fails if the job did not finish.
absl::Status RunWithoutFolder(const WorkerSpec& spec, Machine& machine,
                              const std::function<void(const Record&)>& on_record);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_WITHOUT_FOLDER_H_
