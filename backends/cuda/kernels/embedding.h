// The gradient uses no atomics, whose order would change its bits. Instead the positions are sorted
// by their ids, and the first position of each id adds up the rest.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_EMBEDDING_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_EMBEDDING_H_

#include "backends/cuda/kernels/pack.h"

namespace lockstep::cuda {

// An id can be out of range if a file changes during a job. It yields NaN, which stops the job.
struct LookUp {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    constexpr int N = P::kWidth;
    const int64_t id = ids[at / width];
    Store(out, at,
          id >= 0 && id < rows ? Load<N>(table, id * width + at % width)
                               : PackOf<N>([](int) { return NAN; }));
  }

  const int32_t* ids;
  ConstFloatPtr table;
  FloatPtr out;
  int64_t rows;
  int64_t width;
};

// Orders by id and then by position, so no two are equal.
struct alignas(8) Occurrence {
  __device__ bool operator<(const Occurrence& other) const {
    return id != other.id ? id < other.id : position < other.position;
  }

  int32_t id;
  uint32_t position;
};

// One pass of a merge sort, from sorted runs of `run` to runs kWays as long. Each occurrence finds
// its own place, by counting those that precede it in each of the runs.
struct MergeOccurrences {
  static constexpr int kWays = 8;

  __device__ void operator()(int64_t i) const {
    const Occurrence own = At(i);
    const int64_t first = i - i % (kWays * run);
    Pack<kWays, int64_t> before = {};
    for (int64_t step = run; step > 0; step /= 2) {
      ForLanes<kWays>([&](int way) {
        const int64_t last = first + way * run + before[way] + step - 1;
        const bool exists = before[way] + step <= run && last < count;
        if (At(exists ? last : i) < own) before[way] += step;
      });
    }
    int64_t place = first;
    ForLanes<kWays>([&](int way) { place += before[way]; });
    merged[place] = own;
  }

  __device__ Occurrence At(int64_t i) const {
    return run == 1 ? Occurrence{ids[i], static_cast<uint32_t>(i)} : runs[i];
  }

  const int32_t* ids;  // The first pass reads these, and later ones `runs`.
  const Occurrence* runs;
  Occurrence* merged;
  int64_t count;
  int64_t run;
};

// The sorted occurrences, and their gradients.
struct Occurrences {
  // A frequent id's rows are first summed in blocks of so many, to keep the threads' work even.
  static constexpr int64_t kBlock = 32;

  __device__ bool StartsFullBlock(int64_t i) const {
    return i % kBlock == 0 && i + kBlock <= count && sorted[i].id == sorted[i + kBlock - 1].id;
  }
  template <int N>
  __device__ Pack<N> Gradient(int64_t i, int64_t column) const {
    return Load<N>(dy, sorted[i].position * width + column);
  }

  const Occurrence* sorted;
  int64_t count;
  ConstFloatPtr dy;
  int64_t width;
  float* block_sums;  // [count / kBlock, width]
};

struct SumFullBlocks {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    constexpr int N = P::kWidth;
    const int64_t first = at / all.width * Occurrences::kBlock;
    if (!all.StartsFullBlock(first)) return;
    Pack<N> sum = {};
    for (int64_t i = first; i < first + Occurrences::kBlock; ++i)
      sum = sum + all.Gradient<N>(i, at % all.width);
    StorePack(all.block_sums + at, sum);
  }

  Occurrences all;
};

// The rows of ids that do not occur are left unchanged.
struct AddToRows {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    constexpr int N = P::kWidth;
    int64_t i = at / all.width;
    const int64_t column = at % all.width;
    const int64_t id = all.sorted[i].id;
    if ((i > 0 && all.sorted[i - 1].id == id) || id == padding || id < 0 || id >= rows) return;
    Pack<N> sum = {};
    while (i < all.count && all.sorted[i].id == id) {
      if (all.StartsFullBlock(i)) {
        sum = sum + PackAt<N>(all.block_sums, i / Occurrences::kBlock * all.width + column);
        i += Occurrences::kBlock;
      } else {
        sum = sum + all.Gradient<N>(i++, column);
      }
    }
    const int64_t element = id * all.width + column;
    Store(table, element, Load<N>(table, element) + sum);
  }

  Occurrences all;
  FloatPtr table;
  int64_t rows;
  int64_t padding;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_EMBEDDING_H_
