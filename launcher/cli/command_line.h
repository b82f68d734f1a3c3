#ifndef LOCKSTEP_LAUNCHER_CLI_COMMAND_LINE_H_
#define LOCKSTEP_LAUNCHER_CLI_COMMAND_LINE_H_

#include "launcher/commands/commands.h"

namespace lockstep {

// Parses the program's arguments, and runs the command that they name.
ExitCode RunCommandLine(int argc, char** argv);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLI_COMMAND_LINE_H_
