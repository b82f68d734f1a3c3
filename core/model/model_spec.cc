#include "core/model/model_spec.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "core/base/text.h"

namespace lockstep {
namespace {

bool GlobMatches(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

}  // namespace

bool Matches(const Patterns& patterns, const std::string& name) {
  return std::ranges::any_of(patterns.globs,
                             [&](const std::string& glob) { return GlobMatches(glob, name); });
}

absl::Status CheckAllMatch(const Patterns& patterns, std::string_view key, const Strings& names) {
  for (const std::string& glob : patterns.globs) {
    const auto any_match = [&](const std::string& pattern) {
      return std::ranges::any_of(names, [&](const auto& n) { return GlobMatches(pattern, n); });
    };
    if (any_match(glob)) continue;
    std::string advice = Suggest(glob, names);
    for (const std::string& wider : {glob + ".*", "*." + glob}) {
      if (any_match(wider)) advice = absl::StrCat("did you mean \"", wider, "\"?");
    }
    return At(patterns.origin,
              Invalid("the ", key, " pattern '", glob, "' matches no whole tensor name; ", advice));
  }
  return absl::OkStatus();
}

double LoraSpec::scaling() const {
  const auto rank = static_cast<double>(r);
  return lora_alpha / (use_rslora ? std::sqrt(rank) : rank);
}

bool LoraSpec::Targets(std::string_view module) const {
  return std::ranges::any_of(target_modules, [&](const std::string& target) {
    if (target == kAllLinear) return module != "lm_head";
    return module == target || module.ends_with("." + target);
  });
}

}  // namespace lockstep
