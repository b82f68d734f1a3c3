#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_STRIP_CUH_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_STRIP_CUH_

#include "backends/cuda/kernels/pack.h"

namespace lockstep::cuda {

// One thread's share of a tile: a pack of columns, in some of the tile's rows. What belongs to
// those columns can thus stay in registers. All threads of the block must make the same calls.
template <int N>
class Strip {
 public:
  __device__ Strip(const Tiling& tiling, int64_t tile)
      : tiling_(tiling),
        part_(tile / tiling.tiles_in_part()),
        first_(tile % tiling.tiles_in_part() * tiling.lanes * N),
        column_(first_ + int64_t{threadIdx.x % tiling.lanes} * N) {}

  __device__ int64_t part() const { return part_; }
  // A thread beyond the last column has column 0, and no rows.
  __device__ int64_t column() const { return column_ < tiling_.columns ? column_ : 0; }

  // Calls visit(fetch(at), at) for the pack in each row. It fetches one row ahead.
  template <typename Fetch, typename Visit>
  __device__ void ForEachRow(Fetch fetch, Visit visit) const {
    const int64_t step = tiling_.parts * depth() * tiling_.columns;
    const int64_t end = tiling_.rows * tiling_.columns;
    int64_t at = (part_ * depth() + threadIdx.x / tiling_.lanes) * tiling_.columns + column_;
    if (column_ >= tiling_.columns || at >= end) return;
    auto ahead = fetch(at);
#pragma unroll 1
    for (; at < end; at += step) {
      const auto fetched = ahead;
      if (at + step < end) ahead = fetch(at + step);
      visit(fetched, at);
    }
  }

  // Adds up the tile's strips, and has one thread call take(column, sum) for each column.
  template <typename T, typename Take>
  __device__ void Sum(const Pack<N, T>& own, Take take) const {
    __shared__ uint64_t words[kBlockSize * N * sizeof(T) / 8];
    T* const cells = reinterpret_cast<T*>(words);
    __syncthreads();  // The last call read the same cells.
    ForLanes<N>([&](int lane) { cells[threadIdx.x * N + lane] = own[lane]; });
    __syncthreads();
    const unsigned width = tiling_.lanes * N;
    if (threadIdx.x >= width || first_ + threadIdx.x >= tiling_.columns) return;
    T sum = cells[threadIdx.x];
    for (unsigned at = threadIdx.x + width; at < kBlockSize * N; at += width) sum = sum + cells[at];
    take(first_ + threadIdx.x, sum);
  }

 private:
  __device__ int64_t depth() const { return kBlockSize / tiling_.lanes; }

  const Tiling& tiling_;
  int64_t part_;
  int64_t first_;  // The tile's first column.
  int64_t column_;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_STRIP_CUH_
