// Shared by the files that declare the job file's keys.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_KEY_HELPERS_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_KEY_HELPERS_H_

#include "launcher/job_file/keys.h"

namespace lockstep {

using enum ParamType;
using Setting = Keys::Setting;

inline constexpr bool kRequired = true;

// A choice with no default.
inline Param Word(std::string name, Strings words) {
  return {.name = std::move(name), .type = kString, .words = std::move(words)};
}

inline Keys WithOwn(Keys keys, const Params& own) {
  for (const Param& param : own) keys.settings.push_back({param});
  return keys;
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_KEY_HELPERS_H_
