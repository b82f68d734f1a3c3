// Attention in tiles, after FlashAttention-2, with no [L, L] tensor and no atomics. It has three
// *passes*. In each, a block of threads *owns* some positions of one head, *streams* the positions
// that those see through shared memory, and sums its results in registers:
//
//   Pass                 Owns    Streams   Results
//   kForward             q       k, v      y, and the statistics
//   kQueryGradient       q, dy   k, v      dq
//   kKeyValueGradient    k, v    q, dy     dk, dv, over all query heads of the group
//
// Both gradient passes compute the weights. In return, each result is one sum in a fixed order,
// which depends on nothing outside its sample.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_H_

#include <array>

#include "backends/cuda/kernels/launch.h"
#include "core/device/precision.h"
#include "core/tensor/float_ptr.h"
#include "ops/attention_geometry.h"

namespace lockstep::cuda {

enum class Pass { kForward, kQueryGradient, kKeyValueGradient };

// What the gradient needs to know of a query's whole row of weights.
struct alignas(8) QueryNote {
  float statistic;  // As a logarithm to base 2.
  float mean;       // The softmax-weighted mean of the weights' gradients, which equals dy . y.
};

// A tensor [N, L, heads * head_dim], whose positions are `stride` elements apart.
template <typename Pointer>
struct HeadRows {
  Pointer data;
  int stride = 0;
};

struct PassArgs {
  Attention a;
  std::array<HeadRows<ConstFloatPtr>, 2> own, streamed;
  std::array<HeadRows<FloatPtr>, 2> results;
  float* statistics = nullptr;              // The forward pass writes them.
  const QueryNote* notes = nullptr;         // The others read these, which have the same layout.
  const int32_t* segment_firsts = nullptr;  // These two come from LaunchFindSegments.
  const int32_t* segment_lasts = nullptr;
  const DrawPosition* position = nullptr;  // Only for dropout.
  const float* bias = nullptr;
  const float* biased_statistics = nullptr;  // From these, the gradient reads the peaks.
};

// The operands are bf16 with Precision::kBf16, and otherwise float32.
cudaError_t LaunchPass(cudaStream_t stream, Pass pass, Precision precision, const PassArgs& args);

// LaunchPass calls this for attention with a bias, which has its own machine code.
cudaError_t LaunchBiasedPass(cudaStream_t stream, Pass pass, Precision precision,
                             const PassArgs& args);

// Finds the first and the last position of each position's segment. All three arrays are [N, L].
cudaError_t LaunchFindSegments(cudaStream_t stream, const Attention& a, const int32_t* ids,
                               int32_t* firsts, int32_t* lasts);

cudaError_t LaunchNoteQueries(cudaStream_t stream, const Attention& a, ConstFloatPtr dy,
                              ConstFloatPtr y, const float* statistics, QueryNote* notes);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_H_
