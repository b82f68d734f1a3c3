// The ways in which our own kernels run. A kernel is a body: a plain struct of addresses and sizes
// with a call operator. Host code fills one in and launches it; only the .cu files, which list
// every body, go through nvcc.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace lockstep::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kBlockSize = 256;

// Calls body(i) for each i below `count`, in no order.
template <typename Body>
cudaError_t LaunchEach(cudaStream_t stream, int64_t count, const Body& body);

// The number of elements in a Pack (pack.h).
template <int N>
struct Width {};

// So many bf16 numbers make one 16-byte access.
inline constexpr int kWidest = 8;

// Returns the width of the packs for elements that come in runs of this length, such as rows.
constexpr int PackWidth(int64_t run) { return run % kWidest == 0 ? kWidest : 1; }

// Calls body(Width<N>, at) for each pack of `count` elements, which come in runs of `run`.
template <typename Body>
cudaError_t LaunchPacks(cudaStream_t stream, int64_t count, int64_t run, const Body& body);

// A body may ask for larger teams than this, which leaves each thread fewer registers.
template <typename Body>
inline constexpr int kLargestTeam = kBlockSize;

// Calls body(i, team) for each i below `count`, on all threads of a Team (team.cuh). A team has a
// thread for each of `width` items, if it may be that large.
template <typename Body>
cudaError_t LaunchTeams(cudaStream_t stream, int64_t count, int64_t width, const Body& body);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_
