#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_ELEMENTWISE_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_ELEMENTWISE_H_

#include "backends/cuda/kernels/pack.h"

namespace lockstep::cuda {

enum class Formula {
  kNone,
  kAdd,
  kMul,
  kRelu,
  kReluGrad,
  kGelu,
  kGeluGrad,
  kGeluTanh,
  kGeluTanhGrad,
  kSilu,
  kSiluGrad,
  kTanh,
  kTanhGrad,
  kSigmoid,
  kSigmoidGrad
};

template <int N>
LOCKSTEP_MATH Pack<N> Apply(Formula formula, const Pack<N>& a, const Pack<N>& b) {
  switch (formula) {
    case Formula::kNone:
      break;
    case Formula::kAdd:
      return a + b;
    case Formula::kMul:
      return a * b;
    case Formula::kRelu:
      return PackOf<N>([&](int lane) { return Relu(a[lane]); });
    case Formula::kReluGrad:
      return PackOf<N>([&](int lane) { return ReluGrad(a[lane], b[lane]); });
    case Formula::kGelu:
      return PackOf<N>([&](int lane) { return Gelu(a[lane]); });
    case Formula::kGeluGrad:
      return PackOf<N>([&](int lane) { return GeluGrad(a[lane], b[lane]); });
    case Formula::kGeluTanh:
      return PackOf<N>([&](int lane) { return GeluTanh(a[lane]); });
    case Formula::kGeluTanhGrad:
      return PackOf<N>([&](int lane) { return GeluTanhGrad(a[lane], b[lane]); });
    case Formula::kSilu:
      return PackOf<N>([&](int lane) { return Silu(a[lane]); });
    case Formula::kSiluGrad:
      return PackOf<N>([&](int lane) { return SiluGrad(a[lane], b[lane]); });
    case Formula::kTanh:
      return PackOf<N>([&](int lane) { return Tanh(a[lane]); });
    case Formula::kTanhGrad:
      return PackOf<N>([&](int lane) { return TanhGrad(a[lane], b[lane]); });
    case Formula::kSigmoid:
      return PackOf<N>([&](int lane) { return Sigmoid(a[lane]); });
    case Formula::kSigmoidGrad:
      return PackOf<N>([&](int lane) { return SigmoidGrad(a[lane], b[lane]); });
  }
  return a;
}

// Stores second(first(a, b), c). An operand that its formula does not take is null.
//
// This and Stored are also the sources of kernels that go on to use the values: those call Fetch,
// and later Finish.
struct Elementwise {
  template <typename P>
  struct Operands {
    Fetched<P> a, b, c;
  };

  template <typename P>
  __device__ void operator()(P packing, int64_t at) const {
    Finish(Fetch(packing, at), at);
  }

  bool reads_bf16() const { return AllBf16(a, b, c); }

  template <typename P>
  __device__ Operands<P> Fetch(P, int64_t at) const {
    return {{a, at}, {b, at}, {c, at}};
  }

  template <typename P>
  __device__ Pack<P::kWidth> Finish(const Operands<P>& operands, int64_t at) const {
    const auto between = Apply(first, *operands.a, *operands.b);
    return Store(out, at, Apply(second, between, *operands.c));
  }

  Formula first;
  Formula second;
  ConstFloatPtr a, b, c;
  FloatPtr out;
};

struct Stored {
  bool reads_bf16() const { return AllBf16(out); }

  template <typename P>
  __device__ Fetched<P> Fetch(P, int64_t at) const {
    return {out, at};
  }

  template <typename P>
  __device__ Pack<P::kWidth> Finish(const Fetched<P>& values, int64_t) const {
    return *values;
  }

  ConstFloatPtr out;
};

struct Affine {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    const auto values = *Fetched<P>(x, at);
    Store(y, at, PackOf<P::kWidth>([&](int lane) { return values[lane] * factor + offset; }));
  }

  ConstFloatPtr x;
  FloatPtr y;
  float factor;
  float offset;
};

struct AddDoubles {
  __device__ void operator()(int64_t i) const { out[i] = a[i] + b[i]; }

  const double* a;
  const double* b;
  double* out;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_ELEMENTWISE_H_
