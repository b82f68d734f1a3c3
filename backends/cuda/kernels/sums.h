// A long sum takes two kernel launches. The first sums parts, and the second sums their results.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_SUMS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_SUMS_H_

#include <array>

#include "backends/cuda/kernels/elementwise.h"
#include "ops/sums.h"

namespace lockstep::cuda {

// Sums the columns of a source (elementwise.h), into [parts, columns].
template <typename Source>
struct ColumnParts {
  template <typename P, typename Strip>
  __device__ void operator()(P packing, const Strip& strip) const {
    Pack<P::kWidth> sum = {};
    strip.ForEachRow([&](int64_t at) { return source.Fetch(packing, at); },
                     [&](const auto& in, int64_t at) { sum = sum + source.Finish(in, at); });
    strip.Sum(sum, [&](int64_t c, float total) { parts[strip.part() * columns + c] = total; });
  }

  bool reads_bf16() const { return source.reads_bf16(); }

  Source source;
  int64_t columns;
  float* parts;
};

// Sums [parts, up to three kinds, columns]. A kind keeps only the first `kept` of its columns.
struct FinishColumns {
  template <typename P, typename Strip>
  __device__ void operator()(P, const Strip& strip) const {
    Pack<P::kWidth, double> sum = {};
    strip.ForEachRow([&](int64_t at) { return parts[at]; },
                     [&](float part, int64_t) { sum[0] += part; });
    strip.Sum(sum, [&](int64_t c, double total) {
      float* const own = c < columns ? sums[0] : c < 2 * columns ? sums[1] : sums[2];
      if (c % columns < kept) own[c % columns] = static_cast<float>(total);
    });
  }

  const float* parts;
  int64_t columns;
  int64_t kept;
  std::array<float*, 3> sums;
};

inline constexpr int64_t kPartsPerPiece = 32;

template <typename T>
struct ProjectParts {
  template <typename Team>
  __device__ void operator()(int64_t part, const Team& team) const {
    const int64_t* piece = bounds + 2 * (part / kPartsPerPiece);
    const int64_t size = piece[1] - piece[0];
    const int64_t begin = size * (part % kPartsPerPiece) / kPartsPerPiece;
    const int64_t end = size * (part % kPartsPerPiece + 1) / kPartsPerPiece;
    const Pair sums = team.Sum(end - begin, [&](int64_t i) {
      const double value = x[piece[0] + begin + i];
      return Pair{uses_signs ? value * ProjectionSign(begin + i) : 0,
                  squares ? value * value : fabs(value)};
    });
    if (team.leads()) parts[part] = sums;
  }

  const T* x;
  const int64_t* bounds;
  Pair* parts;
  bool uses_signs;
  bool squares;
};

// Sums each run of `count` parts.
template <typename T>
struct SumParts {
  template <typename Team>
  __device__ void operator()(int64_t run, const Team& team) const {
    const T sum = team.Sum(count, [&](int64_t i) { return parts[run * count + i]; });
    if (team.leads()) sums[run] = sum;
  }

  const T* parts;
  int64_t count;
  T* sums;
};

// Sums the terms of the checksum in core/device/checksum.h, in `count` parts.
struct ChecksumParts {
  template <typename Team>
  __device__ void operator()(int64_t part, const Team& team) const {
    const int64_t words = (bytes + 3) / 4;
    const int64_t begin = words * part / count;
    const uint64_t sum = team.Sum(words * (part + 1) / count - begin, [&](int64_t i) {
      return WordAt(begin + i) * static_cast<uint64_t>(2 * (begin + i) + 1);
    });
    if (team.leads()) parts[part] = sum;
  }

  __device__ uint32_t WordAt(int64_t index) const {
    if (reinterpret_cast<uintptr_t>(data) % 4 == 0 && 4 * index + 4 <= bytes) {
      return reinterpret_cast<const uint32_t*>(data)[index];
    }
    uint32_t word = 0;
    for (int64_t b = 0; b < 4 && 4 * index + b < bytes; ++b)
      word |= uint32_t{data[4 * index + b]} << 8 * b;
    return word;
  }

  const uint8_t* data;
  int64_t bytes;
  int64_t count;
  uint64_t* parts;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_SUMS_H_
