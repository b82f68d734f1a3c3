#ifndef LOCKSTEP_LAUNCHER_SYSTEM_TIME_SCALE_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_TIME_SCALE_H_

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/time/time.h"

namespace lockstep {

// Multiplies a fixed wait by LOCKSTEP_TIME_SCALE, which tests set so as not to sleep through it. A
// value that is not a positive number is ignored.
inline absl::Duration Scaled(absl::Duration wait) {
  const char* text = std::getenv("LOCKSTEP_TIME_SCALE");
  double scale = 0;
  return text != nullptr && absl::SimpleAtod(text, &scale) && scale > 0 ? scale * wait : wait;
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_TIME_SCALE_H_
