// Our own attention kernels. They take every op in every precision, draw the CPU's dropout masks,
// and repeat their bits.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_TILED_ATTENTION_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_TILED_ATTENTION_H_

#include "backends/cuda/ops/kernel.h"
#include "ops/attention_geometry.h"

namespace lockstep::cuda {

KernelOrError PrepareTiledAttention(const KernelSetup& setup, const Attention& a);
KernelOrError PrepareTiledAttentionGradient(const KernelSetup& setup, const Attention& a);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_TILED_ATTENTION_H_
