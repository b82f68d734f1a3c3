#ifndef LOCKSTEP_BACKENDS_CPU_GENERAL_H_
#define LOCKSTEP_BACKENDS_CPU_GENERAL_H_

#include "core/plugin/registry.h"

namespace lockstep::cpu {

// Registers the kernels of ops/general.
void RegisterGeneral(Registry& registry);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_GENERAL_H_
