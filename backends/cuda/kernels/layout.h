// Bodies that move elements, or change their type.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LAYOUT_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LAYOUT_H_

#include "backends/cuda/kernels/pack.h"

namespace lockstep::cuda {

struct Cast {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    Store(target, at, *Fetched<P>(source, at));
  }

  ConstFloatPtr source;
  FloatPtr target;
};

// [N, rows, columns] -> [N, columns, rows].
struct Transpose {
  __device__ void operator()(int64_t i) const {
    int64_t from = i;
    if (rows > 1) {
      const int64_t line = i / rows;
      from = (line / columns * rows + i % rows) * columns + line % columns;
    }
    Store(target, i, source.Get(from));
  }

  ConstFloatPtr source;
  FloatPtr target;
  int64_t rows;
  int64_t columns;
};

// Copies a block that is `width` wide between two matrices.
struct CopyColumns {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    Store(target, at / width * target_width + at % width,
          *Fetched<P>(source, at / width * source_width + at % width));
  }

  ConstFloatPtr source;
  FloatPtr target;
  int64_t width;
  int64_t source_width;
  int64_t target_width;
};

// Adds the bias and applies ReLU after a product, where cuBLASLt or cuDNN does not do that itself.
struct Epilogue {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    constexpr int N = P::kWidth;
    if (at % columns >= columns - padding) return;
    const Fetched<P> values(product, at);
    const Pack<N> sum = LoadOr<N>(0, bias, at % columns) + *values;
    Store(out, at, PackOf<N>([&](int lane) { return applies_relu ? Relu(sum[lane]) : sum[lane]; }));
  }

  ConstFloatPtr product;
  const float* bias;  // May be null.
  FloatPtr out;
  int64_t columns;
  bool applies_relu;
  int64_t padding = 0;  // The last so many columns are left alone.
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LAYOUT_H_
