// Arguments that several commands take.

#ifndef LOCKSTEP_LAUNCHER_CLI_FLAGS_H_
#define LOCKSTEP_LAUNCHER_CLI_FLAGS_H_

#include <string>

#include "launcher/cli/command_table.h"

namespace lockstep {

// Adds a flag whose value may not be empty. `value_name` stands for it in --help.
CLI::Option* AddText(Command& command, const std::string& flag, const std::string& value_name,
                     std::string& value, const std::string& purpose);
// Adds such a flag for a path, in which a leading ~ is expanded.
CLI::Option* AddPath(Command& command, const std::string& flag, const std::string& value_name,
                     std::string& path, const std::string& purpose);
// Each use of the flag adds one value.
CLI::Option* AddRepeatable(Command& command, const std::string& flag, const std::string& value_name,
                           Strings& values, const std::string& purpose);

// Adds JOB, and the flags of AddRankFlags.
JobOptions& AddJobOnRanks(Command& command);
// Adds -n, --device and --set.
JobOptions& AddRankFlags(Command& command);
// Adds RUN_DIR, --weights and --set.
JobOptions& AddStoredModel(Command& command);
// Adds those and --device, for running a finished model in this process.
JobOptions& AddFinishedModel(Command& command);

// Adds --drill and the flags that decide the job's placement, for a command that starts workers.
void AddLaunchFlags(Command& command, JobOptions& job);
// Adds the flags for the token and for TLS.
void AddAccessFlags(Command& command, ClusterFlags& flags);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLI_FLAGS_H_
