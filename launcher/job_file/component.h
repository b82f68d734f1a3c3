// What the readers of several sections share.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_COMPONENT_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_COMPONENT_H_

#include <algorithm>
#include <optional>

#include "core/model/model_spec.h"
#include "core/plugin/registry.h"
#include "launcher/job_file/section.h"

namespace lockstep {

inline std::optional<int64_t> OptionalInt(const Attrs& attrs, std::string_view name) {
  return attrs.Has(name) ? std::optional(attrs.GetInt(name)) : std::nullopt;
}

inline Strings OptionalStrings(const Attrs& attrs, std::string_view name) {
  return attrs.Has(name) ? attrs.GetStrings(name) : Strings();
}

// Sets `value` from the setting `name`, if present. The setting's words must be in the enum's
// order.
template <typename Enum>
void TakeWord(const Keys& keys, const Attrs& attrs, std::string_view name, Enum& value) {
  if (!attrs.Has(name)) return;
  const Strings& words = keys.ParamOf(name).words;
  value = static_cast<Enum>(std::ranges::find(words, attrs.GetString(name)) - words.begin());
}

// Returns the registry's entry that a map's `type` names.
template <typename Def>
absl::StatusOr<const Def*> FindType(const Registry& registry, const Section& section) {
  LS_TRY_ASSIGN(const std::string type, section.Peek(TypeParam()));
  return At(section.OriginOf("type"), registry.Find<Def>(type));
}

// Makes a Component from a map's `type` and those settings in `all` that are the type's `own`.
inline Component ComponentOf(const Section& section, const Params& own, const Attrs& all) {
  Component component = {.type = all.GetString("type"), .origin = section.origin()};
  for (const Param& param : own) {
    if (all.Has(param.name)) component.attrs.Set(param.name, all.Get(param.name));
  }
  return component;
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_COMPONENT_H_
