// `lockstep check` on a folder that lockstep.from_torch wrote, with no job.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_GRAPH_CHECK_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_GRAPH_CHECK_H_

#include <string>

#include "launcher/commands/commands.h"

namespace lockstep {

// A run folder is not one, although it may hold a graph.
bool IsGraphFolder(const std::string& path);

ExitCode CheckGraphFolder(Registry& registry, const JobOptions& job, const CheckFlags& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_GRAPH_CHECK_H_
