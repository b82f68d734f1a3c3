#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_VALUE_SCHEMA_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_VALUE_SCHEMA_H_

#include "core/base/params.h"
#include "nlohmann/json.hpp"

namespace lockstep {

// Returns the JSON Schema of the values that ReadValue accepts for `param`, which exclude null. The
// schema's `type` is always a list.
nlohmann::json ValueSchema(const Param& param);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_VALUE_SCHEMA_H_
