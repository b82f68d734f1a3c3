#ifndef LOCKSTEP_LAUNCHER_RUN_STATUS_H_
#define LOCKSTEP_LAUNCHER_RUN_STATUS_H_

#include <filesystem>
#include <optional>
#include <string>

#include "launcher/run/run_folder.h"

namespace lockstep {

// What anyone who can read a run folder, on any machine, can know of its job.
struct RunStatus {
  static absl::StatusOr<RunStatus> Of(const std::filesystem::path& folder);

  bool is_running = false;
  // Present if the job is running, and this user on this machine can ask its coordinator.
  std::optional<RunFolder::Contact> contact;
  std::string summary;  // A sentence for the user.
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_STATUS_H_
