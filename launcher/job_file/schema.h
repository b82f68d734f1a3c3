#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_SCHEMA_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_SCHEMA_H_

#include <string>

#include "core/base/attrs.h"
#include "core/plugin/registry.h"

namespace lockstep {

// The devices and communicators that a job may name. The registry alone would lack those of plugins
// that are loaded on demand.
struct BackEndChoices {
  Strings devices;
  Strings communicators;
};

// Returns a JSON Schema, draft 7, for the job files that ReadJobFile accepts with this registry.
std::string JobSchema(const Registry& registry, const BackEndChoices& choices);

// Returns the keys that hold values, as --set writes them: "train.epochs". The keys of layers are
// left out.
Strings DottedKeys(const Registry& registry);

// Returns the dotted keys that end with `name`, such as "train.epochs" for "epochs".
Strings KeysNamed(const Registry& registry, std::string_view name);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_SCHEMA_H_
