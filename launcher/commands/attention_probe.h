#ifndef LOCKSTEP_LAUNCHER_COMMANDS_ATTENTION_PROBE_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_ATTENTION_PROBE_H_

#include <string>

#include "core/plugin/registry.h"

namespace lockstep {

// Prepares a small bf16 attention on the first device of a kind, and says whether it got the fast
// kernel. On a GPU that takes all of cuDNN's parts and its compiler. The work is done in a forked
// process, so this one must have no other threads.
std::string ProbeAttention(const Registry& registry, const std::string& device_kind);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_ATTENTION_PROBE_H_
