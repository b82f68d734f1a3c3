// cuDNN's fused attention.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_ATTENTION_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_ATTENTION_H_

#include "backends/cuda/ops/kernel.h"
#include "ops/attention_geometry.h"

namespace lockstep::cuda {

// If cuDNN cannot do the op, both return UNIMPLEMENTED with the reason. With dropout, either both
// do or neither does, since cuDNN's masks are not those of our own kernel.
KernelOrError PrepareCudnnAttention(const KernelSetup& setup, const Attention& a);
KernelOrError PrepareCudnnAttentionGradient(const KernelSetup& setup, const Attention& a);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_ATTENTION_H_
