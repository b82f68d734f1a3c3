// What the readers of several sections share.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_COMPONENT_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_COMPONENT_H_

#include <optional>

#include "core/plugin/registry.h"
#include "core/train/job.h"
#include "launcher/job_file/section.h"

namespace lockstep {

inline std::optional<int64_t> OptionalInt(const Attrs& attrs, std::string_view name) {
  return attrs.Has(name) ? std::optional(attrs.GetInt(name)) : std::nullopt;
}

inline Strings OptionalStrings(const Attrs& attrs, std::string_view name) {
  return attrs.Has(name) ? attrs.GetStrings(name) : Strings();
}

// Reads a map whose `type` names a Def in the registry. Its keys are that Def's, which go to the
// result; `common`, which go to `all`; and `nested`, which are left to the caller.
template <typename Def>
absl::StatusOr<Component> ReadComponent(const Registry& registry, Section section,
                                        const Params& common, Attrs& all,
                                        const Strings& nested = {}) {
  Params params = {Required("type", ParamType::kString)};
  LS_TRY_ASSIGN(const std::string type, section.Peek(params.front()));
  LS_TRY_ASSIGN(const Def* def, At(section.OriginOf("type"), registry.Find<Def>(type)));
  params.insert(params.end(), common.begin(), common.end());
  params.insert(params.end(), def->params.begin(), def->params.end());
  LS_TRY_ASSIGN(all, section.Read({params, nested}));
  Component component = {.type = type, .origin = section.origin()};
  for (const Param& param : def->params) {
    if (all.Has(param.name)) component.attrs.Set(param.name, all.Get(param.name));
  }
  return component;
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_COMPONENT_H_
