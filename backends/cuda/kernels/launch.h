// The two ways in which our own kernels run. A kernel is a body: a plain struct of addresses and
// sizes with a call operator. Host code fills one in and launches it; only kernels.cu, which lists
// every body, goes through nvcc.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace lockstep::cuda {

// Calls body(i) for each i below `count`, in no order.
template <typename Body>
cudaError_t LaunchEach(cudaStream_t stream, int64_t count, const Body& body);

// Calls body(i, team) for each i below `count`, on all threads of a Team (team.cuh) that suits
// `width` elements.
template <typename Body>
cudaError_t LaunchTeams(cudaStream_t stream, int64_t count, int64_t width, const Body& body);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_H_
