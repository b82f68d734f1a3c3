// The commands. Results go to standard output; progress and messages go to standard error.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_H_

#include <iostream>
#include <string>

#include "launcher/preflight.h"

namespace lockstep {

enum class ExitCode { kDone = 0, kFailed = 1, kBadInput = 2, kStopped = 75 };

inline ExitCode Complain(ExitCode code, const absl::Status& error) {
  std::cerr << absl::StrCat("lockstep: ", error.message(), "\n");
  return code;
}

inline void PrintNotes(const Strings& notes) {
  for (const std::string& note : notes) std::cerr << "Note: " << note << "\n";
}

inline std::string WarningOf(const decision::Survived& fault) {
  return absl::StrCat("Warning: ", fault.failure.status.message(),
                      fault.replaced ? "; starting a replacement" : "");
}

struct TrainOptions {
  std::string output;
  bool overwrite = false;
  bool resume = false;
};

struct EvalOptions {
  bool json = false;
};

ExitCode TrainCommand(const Registry& registry, const JobOptions& job, const TrainOptions& options);
ExitCode CheckCommand(const Registry& registry, const JobOptions& job);
ExitCode EvalCommand(const Registry& registry, const JobOptions& job, const EvalOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_H_
