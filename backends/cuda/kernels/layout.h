// Bodies that move elements, or change their type.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LAYOUT_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LAYOUT_H_

#include <cuda_bf16.h>

#include "backends/cuda/kernels/math.h"

namespace lockstep::cuda {

using BFloat16 = __nv_bfloat16;

template <typename From, typename To>
struct Cast {
  __device__ void operator()(int64_t i) const { target[i] = static_cast<To>(source[i]); }

  const From* source;
  To* target;
};

// [N, rows, columns] -> [N, columns, rows], with a cast of each element.
template <typename From, typename To>
struct Transpose {
  __device__ void operator()(int64_t i) const {
    int64_t from = i;
    if (rows > 1) {
      const int64_t line = i / rows;
      from = (line / columns * rows + i % rows) * columns + line % columns;
    }
    target[i] = static_cast<To>(source[from]);
  }

  const From* source;
  To* target;
  int64_t rows;
  int64_t columns;
};

// Copies a block that is `width` wide between two matrices.
struct CopyColumns {
  __device__ void operator()(int64_t i) const {
    target[i / width * target_width + i % width] = source[i / width * source_width + i % width];
  }

  const float* source;
  float* target;
  int64_t width;
  int64_t source_width;
  int64_t target_width;
};

// Adds the bias and applies ReLU after a product, where cuBLASLt or cuDNN does not do that itself.
template <typename From>
struct Epilogue {
  __device__ void operator()(int64_t i) const {
    const float value = static_cast<float>(product[i]) + (bias != nullptr ? bias[i % columns] : 0);
    out[i] = applies_relu ? Relu(value) : value;
  }

  const From* product;
  const float* bias;  // May be null.
  float* out;
  int64_t columns;
  bool applies_relu;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LAYOUT_H_
