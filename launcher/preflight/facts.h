// What the machines of a job must have alike. Paths are not among it, but the files' contents are.

#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_FACTS_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_FACTS_H_

#include <map>
#include <string>

#include "core/cluster/machine.h"
#include "launcher/preflight/preflight.h"

namespace lockstep {

// A machine that resumes a run offers a summary of its data record, which the others follow if that
// machine leads. Gives an empty string if there is none or it is too large. The records must then
// be equal.
std::string RecordToOffer(const JobPlan& plan);

// `command` describes whatever else the machines were asked to do. A job on one machine has no
// facts, as there is nothing to compare them with.
JoinRequest JoinRequestOf(const CheckedSetup& setup, const std::string& command);

// `as_written` is the job before a resume has filled anything in.
JoinRequest JoinRequestOf(const Registry& registry, const CheckedJob& checked,
                          const YamlNode& as_written,
                          const std::map<std::string, std::string>& fingerprints);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_FACTS_H_
