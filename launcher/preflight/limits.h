#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_LIMITS_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_LIMITS_H_

#include <string>
#include <vector>

namespace lockstep {

// A setting of this machine that distributed jobs run into.
struct Limit {
  std::string name;
  std::string value;
  std::string advice;  // Empty unless the limit is low enough to cause trouble.
};

std::vector<Limit> FindLimits(int ranks);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_LIMITS_H_
