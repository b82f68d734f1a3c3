#ifndef LOCKSTEP_LOCKSTEP_BUILTINS_H_
#define LOCKSTEP_LOCKSTEP_BUILTINS_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Every op, device and communicator that is part of the program.
Registry BuiltinRegistry();

}  // namespace lockstep

#endif  // LOCKSTEP_LOCKSTEP_BUILTINS_H_
