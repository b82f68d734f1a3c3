#ifndef LOCKSTEP_CORE_MODEL_PATTERNS_H_
#define LOCKSTEP_CORE_MODEL_PATTERNS_H_

#include <string>
#include <string_view>

#include "core/base/status.h"
#include "core/model/model_spec.h"

namespace lockstep {

bool Matches(const Patterns& patterns, const std::string& name);

// Fails on a pattern that matches none of `names`. `key` is what the user calls the patterns.
absl::Status CheckAllMatch(const Patterns& patterns, std::string_view key, const Strings& names);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_PATTERNS_H_
