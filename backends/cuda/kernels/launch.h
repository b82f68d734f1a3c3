// The ways in which our own kernels run. A kernel is a body: a plain struct of addresses and sizes
// with a call operator. Host code fills one in and launches it; only the .cu files, which list
// every body, go through nvcc.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/base/arithmetic.h"

namespace lockstep::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kBlockSize = 256;

// Calls body(i) for each i below `count`, in no order.
template <typename Body>
cudaError_t LaunchEach(cudaStream_t stream, int64_t count, const Body& body);

// A body may ask for larger teams than this, which leaves each thread fewer registers.
template <typename Body>
inline constexpr int kLargestTeam = kBlockSize;

// Calls body(i, team) for each i below `count`, on all threads of a Team (team.cuh). A team has a
// thread for each of `width` items, if it may be that large.
template <typename Body>
cudaError_t LaunchTeams(cudaStream_t stream, int64_t count, int64_t width, const Body& body);

// The bodies of the launches below work on packs (pack.h), and are compiled for each Packing. The
// one for bf16, which needs fewer registers, is taken if the body has a reads_bf16() that is true.
template <int N, bool kAllBf16 = false>
struct Packing {
  static constexpr int kWidth = N;
  static constexpr bool kIsBf16 = kAllBf16;
};

// So many bf16 numbers make one 16-byte access.
inline constexpr int kWidest = 8;

// Returns the width of the packs for elements that come in runs of this length, such as rows.
constexpr int PackWidth(int64_t run) { return run % kWidest == 0 ? kWidest : 1; }

// Calls body(packing, at) for each pack of `count` elements, which come in runs of `run`.
template <typename Body>
cudaError_t LaunchPacks(cudaStream_t stream, int64_t count, int64_t run, const Body& body);

// Calls body(packing, i, team) for each i below `count`. A team suits the packs of `run` elements.
template <typename Body>
cudaError_t LaunchPackTeams(cudaStream_t stream, int64_t count, int64_t run, const Body& body);

// Cuts a matrix into tiles, each for one block. A tile is `lanes` packs wide.
struct Tiling {
  // For a large matrix, which is cut into enough parts to fill a GPU.
  static constexpr Tiling Of(int64_t rows, int64_t columns) {
    constexpr int64_t kBlocks = 1024;
    constexpr int64_t kLeastRowsOfThread = 8;
    Tiling tiling = {rows, columns, PackWidth(columns)};
    tiling.lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(std::min<int64_t>(columns / tiling.width, kWarpSize)));
    tiling.parts = std::clamp<int64_t>(rows * tiling.lanes / (kBlockSize * kLeastRowsOfThread), 1,
                                       DivideRoundingUp(kBlocks, tiling.tiles_in_part()));
    return tiling;
  }
  // For a small matrix, whose columns are each to be summed by one block.
  static constexpr Tiling Whole(int64_t rows, int64_t columns) { return {rows, columns, 1, 8}; }

  constexpr int64_t tiles_in_part() const {
    return DivideRoundingUp(columns, int64_t{lanes} * width);
  }

  int64_t rows;
  int64_t columns;
  int width;
  int lanes = 1;
  int64_t parts = 1;  // Into which the rows are cut.
};

// Calls body(packing, strip) for each Strip (strip.cuh) of a matrix.
template <typename Body>
cudaError_t LaunchStrips(cudaStream_t stream, const Tiling& tiling, const Body& body);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_
