#ifndef LOCKSTEP_BACKENDS_CPU_CPU_BACKEND_H_
#define LOCKSTEP_BACKENDS_CPU_CPU_BACKEND_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Adds the device "cpu" and its kernel for every built-in op.
void RegisterCpuBackend(Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_BACKENDS_CPU_CPU_BACKEND_H_
