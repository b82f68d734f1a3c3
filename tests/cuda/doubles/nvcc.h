// What nvcc would supply, so that our own kernels compile for the CPU as they are.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_NVCC_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_NVCC_H_

#include <cuda_runtime_api.h>

#include <atomic>
#include <bit>
#include <cstddef>
#include <map>
#include <mutex>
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
#define __syncwarp ::lockstep::doubles::WarpBarrier

template <typename T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
  return std::bit_cast<T>(lockstep::doubles::Shuffle(mask, std::bit_cast<uint32_t>(value), lane));
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned lanes) {
  return __shfl_sync(mask, value, lockstep::doubles::Lane() ^ lanes);
}
// NOLINTEND(bugprone-reserved-identifier)

inline constexpr const uint3& threadIdx = lockstep::doubles::place.thread;
inline constexpr const uint3& blockIdx = lockstep::doubles::place.block;
inline constexpr const dim3& blockDim = lockstep::doubles::place.block_size;
inline constexpr const dim3& gridDim = lockstep::doubles::place.grid_size;

namespace lockstep::doubles {

// The most that every GPU since sm_80 gives to one block.
inline constexpr size_t kMostSharedBytes = 99 << 10;

// Stands for the array that a kernel declares as `extern __shared__`.
alignas(16) inline char dynamic_shared_memory[kMostSharedBytes];

template <typename... Parameters>
std::atomic<size_t>& SharedLimit(void (*kernel)(Parameters...)) {
  static std::mutex mutex;
  static std::map<void (*)(Parameters...), std::atomic<size_t>> limits;
  const std::lock_guard lock(mutex);
  return limits.try_emplace(kernel, 48 << 10).first->second;
}

}  // namespace lockstep::doubles

// These are more specialized than the overloads in cuda_runtime.h, so they are chosen.
template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute name, int bytes) {
  if (name != cudaFuncAttributeMaxDynamicSharedMemorySize ||
      std::cmp_greater(bytes, lockstep::doubles::kMostSharedBytes)) {
    return cudaErrorInvalidValue;
  }
  lockstep::doubles::SharedLimit(kernel) = bytes;
  return cudaSuccess;
}

template <typename... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid_size, dim3 block_size,
                             void** arguments, size_t shared_bytes, cudaStream_t stream) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "A launch copies bytes.");
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "Not every GPU takes more.");
  if (shared_bytes > lockstep::doubles::SharedLimit(kernel))
    lockstep::doubles::Breach("a launch asks for more shared memory than its kernel may have");
  const auto copies = [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    return std::tuple<Parameters...>(*static_cast<Parameters*>(arguments[kIndices])...);
  }(std::index_sequence_for<Parameters...>());
  return lockstep::doubles::LaunchGrid(grid_size, block_size, stream,
                                       [=] { std::apply(kernel, copies); });
}

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_NVCC_H_
