#ifndef LOCKSTEP_BACKENDS_CPU_RECURRENT_H_
#define LOCKSTEP_BACKENDS_CPU_RECURRENT_H_

#include "core/plugin/registry.h"

namespace lockstep::cpu {

// RegisterLinear calls this, since these kernels are made of its products.
void RegisterRecurrent(Registry& registry);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_RECURRENT_H_
