// Our own kernels, compiled for the CPU: what nvcc would supply, and then their source as it is.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tests/cuda/doubles/blocks.h"
#include "tests/cuda/doubles/machine.h"

#pragma GCC diagnostic ignored "-Wunknown-pragmas"  // For `#pragma unroll`.

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)
#define __syncthreads ::lockstep::doubles::Barrier
// NOLINTEND(bugprone-reserved-identifier)

constexpr const uint3& threadIdx = lockstep::doubles::place.thread;
constexpr const uint3& blockIdx = lockstep::doubles::place.block;
constexpr const dim3& blockDim = lockstep::doubles::place.block_size;
constexpr const dim3& gridDim = lockstep::doubles::place.grid_size;

// More specialized than the overload in cuda_runtime.h, so it is chosen where both are seen.
template <typename... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid_size, dim3 block_size,
                             void** arguments, size_t shared_bytes, cudaStream_t stream) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "A launch copies bytes.");
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "Not every GPU takes more.");
  if (shared_bytes != 0) lockstep::doubles::Breach("the double has no dynamic shared memory");
  const auto copies = [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    return std::tuple<Parameters...>(*static_cast<Parameters*>(arguments[kIndices])...);
  }(std::index_sequence_for<Parameters...>());
  return lockstep::doubles::LaunchGrid(grid_size, block_size, stream,
                                       [=] { std::apply(kernel, copies); });
}

#include "backends/cuda/kernels/kernels.cu"  // NOLINT(bugprone-suspicious-include)
