#ifndef LOCKSTEP_LAUNCHER_PROFILE_TRACE_H_
#define LOCKSTEP_LAUNCHER_PROFILE_TRACE_H_

#include <string>

#include "launcher/profile/rank_profile.h"

namespace lockstep {

// Returns the profile in the Trace Event Format, which Perfetto opens. Each rank is a process.
std::string FormatTrace(const Profile& profile);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROFILE_TRACE_H_
