// A thread works on a pack of neighbouring elements, so that it reads and writes 16 bytes at once.
// Where sizes do not allow that, packs have one element. A wide pack starts at a multiple of its
// width.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_PACK_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_PACK_H_

#include <cstring>

#include "backends/cuda/kernels/math.h"

namespace lockstep::cuda {

template <int N, typename T = float>
struct Pack {
  __device__ T& operator[](int lane) { return lanes[lane]; }
  __device__ const T& operator[](int lane) const { return lanes[lane]; }

  alignas(N == 1 ? alignof(T) : 16) T lanes[N];
};

// Calls visit(lane), with a lane that is a constant, so that packs can stay in registers.
template <int N, typename Visit>
LOCKSTEP_MATH void ForLanes(Visit visit) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int lane = 0; lane < N; ++lane) visit(lane);
}

// Returns the pack of value(lane).
template <int N, typename Value>
LOCKSTEP_MATH auto PackOf(Value value) {
  Pack<N, decltype(value(0))> pack;
  ForLanes<N>([&](int lane) { pack[lane] = value(lane); });
  return pack;
}

template <int N>
LOCKSTEP_MATH Pack<N> operator+(const Pack<N>& a, const Pack<N>& b) {
  return PackOf<N>([&](int lane) { return a[lane] + b[lane]; });
}
template <int N>
LOCKSTEP_MATH Pack<N> operator-(const Pack<N>& a, const Pack<N>& b) {
  return PackOf<N>([&](int lane) { return a[lane] - b[lane]; });
}
template <int N>
LOCKSTEP_MATH Pack<N> operator*(const Pack<N>& a, const Pack<N>& b) {
  return PackOf<N>([&](int lane) { return a[lane] * b[lane]; });
}
template <int N>
LOCKSTEP_MATH Pack<N> operator*(const Pack<N>& a, float factor) {
  return PackOf<N>([&](int lane) { return a[lane] * factor; });
}

template <int N>
LOCKSTEP_MATH float SumLanes(const Pack<N>& pack) {
  float sum = 0;
  ForLanes<N>([&](int lane) { sum += pack[lane]; });
  return sum;
}

template <typename To, typename From>
LOCKSTEP_MATH To BitsAs(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Widens one of the two bf16 numbers in a word.
LOCKSTEP_MATH float HalfOf(uint32_t pair, int half) {
  return BitsAs<float>(half == 0 ? pair << 16 : pair & 0xFFFF0000U);
}

// The elements of an array that is never bf16.
template <int N, typename T>
LOCKSTEP_MATH const Pack<N, T>& PackAt(const T* array, int64_t at) {
  return *reinterpret_cast<const Pack<N, T>*>(array + at);
}

// Left to itself, the compiler splits some of these into four stores.
template <int N, typename T>
LOCKSTEP_MATH void StorePack(void* address, const Pack<N, T>& pack) {
#ifdef __CUDA_ARCH__
  if constexpr (N > 1) {
    const auto quads = BitsAs<Pack<sizeof(pack) / 16, uint4>>(pack);
    ForLanes<sizeof(pack) / 16>([&](int i) { __stwb(static_cast<uint4*>(address) + i, quads[i]); });
    return;
  }
#endif
  *static_cast<Pack<N, T>*>(address) = pack;
}

// Whether each source is bf16 or null.
template <typename... Sources>
constexpr bool AllBf16(Sources... sources) {
  return ((!sources || sources.is_bf16()) && ...);
}

// A pack whose load has been issued. A thread waits only when it reads the values, so it should
// fetch all its operands first. A null source gives zeros.
template <typename P>
class Fetched {
 public:
  Fetched() = default;
  __device__ Fetched(ConstFloatPtr source, int64_t at) : is_bf16_(source.is_bf16()) {
    const char* const start = static_cast<const char*>(source.data()) + at * (is_bf16() ? 2 : 4);
    if constexpr (P::kWidth == 1) {
      if (source)
        words_[0][0] = is_bf16() ? As<BFloat16>(start)->bits : BitsAs<uint32_t>(*As<float>(start));
    } else {
      if (source) words_[0] = As<Words>(start)[0];
      if (source && !is_bf16()) words_[1] = As<Words>(start)[1];
    }
  }

  __device__ Pack<P::kWidth> operator*() const {
    return PackOf<P::kWidth>([&](int lane) {
      return is_bf16() ? HalfOf(words_[0][lane / 2], lane % 2)
                       : BitsAs<float>(words_[lane / 4][lane % 4]);
    });
  }

 private:
  using Words = Pack<4, uint32_t>;

  template <typename T>
  __device__ static const T* As(const void* address) {
    return static_cast<const T*>(address);
  }
  __device__ bool is_bf16() const { return P::kIsBf16 || is_bf16_; }

  Words words_[2] = {};
  bool is_bf16_ = false;
};

template <int N>
LOCKSTEP_MATH Pack<N> Load(ConstFloatPtr source, int64_t at) {
  return *Fetched<Packing<N>>(source, at);
}

// Gives `absent` in each lane if the source is null.
template <int N>
LOCKSTEP_MATH Pack<N> LoadOr(float absent, const float* source, int64_t at) {
  if (source == nullptr) return PackOf<N>([&](int) { return absent; });
  return PackAt<N>(source, at);
}

// Rounds two numbers to bf16. The first is in the low half.
LOCKSTEP_MATH uint32_t RoundPair(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return BFloat16::From(low).bits | uint32_t{BFloat16::From(high).bits} << 16;
#endif
}

// Returns the values as they were stored, which may be rounded.
template <int N>
LOCKSTEP_MATH Pack<N> Store(FloatPtr target, int64_t at, const Pack<N>& values) {
  if (!target.is_bf16()) {
    StorePack(target.f32() + at, values);
    return values;
  }
  const auto pairs = PackOf<(N + 1) / 2>(
      [&](int pair) { return RoundPair(values[2 * pair], values[(2 * pair + 1) % N]); });
  if constexpr (N == 1) {
    target.bf16()[at] = {static_cast<uint16_t>(pairs[0])};
  } else {
    StorePack(target.bf16() + at, pairs);
  }
  return PackOf<N>([&](int lane) { return HalfOf(pairs[lane / 2], lane % 2); });
}

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_PACK_H_
