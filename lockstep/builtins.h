#ifndef LOCKSTEP_LOCKSTEP_BUILTINS_H_
#define LOCKSTEP_LOCKSTEP_BUILTINS_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Returns a registry with every built-in op, layer, model, device and communicator.
Registry BuiltinRegistry();

}  // namespace lockstep

#endif  // LOCKSTEP_LOCKSTEP_BUILTINS_H_
