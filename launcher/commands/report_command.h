#ifndef LOCKSTEP_LAUNCHER_COMMANDS_REPORT_COMMAND_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_REPORT_COMMAND_H_

#include <string>

#include "launcher/commands/commands.h"

namespace lockstep {

struct ReportOptions {
  Strings folders;     // At least one.
  std::string output;  // Empty: report.html in the first.
};

ExitCode ReportCommand(const ReportOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_REPORT_COMMAND_H_
