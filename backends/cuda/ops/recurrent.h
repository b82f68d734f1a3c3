#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_RECURRENT_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_RECURRENT_H_

#include "core/plugin/registry.h"

namespace lockstep::cuda {

// RegisterLinear calls this, since these kernels are made of its products.
void RegisterRecurrent(Registry& registry);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_RECURRENT_H_
