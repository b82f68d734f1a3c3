// Products in float32 that read their weights once, where they lie. With few rows, the memory's
// bandwidth limits a product, so packing the weights would cost more than multiplying them.

#ifndef LOCKSTEP_BACKENDS_CPU_STREAMED_PRODUCT_H_
#define LOCKSTEP_BACKENDS_CPU_STREAMED_PRODUCT_H_

#include "backends/cpu/elementwise.h"
#include "backends/cpu/kernels.h"

namespace lockstep::cpu {

// y [rows, columns] += x [rows, depth] weights
struct StreamedProduct {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool is_transposed;  // True if the weights are [columns, depth].
  const float* x = nullptr;
  float* y = nullptr;
};

// Whether a matmul that does not round should be streamed. It must be if its weights are bf16.
bool IsStreamed(const KernelSetup& setup);

// `then` is the elementwise op that is fused with the product, if its `run` is set. The bits of the
// result do not depend on the number of threads.
KernelOrError PrepareStreamedMatmul(const KernelSetup& setup, bool has_bias, ElementwiseLoop then);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_STREAMED_PRODUCT_H_
