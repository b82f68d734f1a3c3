// Runs each parser and checks what must hold for any bytes. The fuzzer runs these, and so do the
// ordinary tests, on seeded mutations.

#ifndef LOCKSTEP_TESTS_FUZZ_TARGETS_H_
#define LOCKSTEP_TESTS_FUZZ_TARGETS_H_

#include <map>

#include "core/base/attrs.h"
#include "core/base/status.h"

namespace lockstep::test {

struct FuzzTarget {
  // Gives the parser's verdict. Stops the process if a promise is broken.
  absl::Status (*parse)(std::string_view bytes);
  Strings samples;  // Valid files.
};

std::map<std::string, FuzzTarget> FuzzTargets();

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_FUZZ_TARGETS_H_
