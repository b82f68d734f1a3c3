#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_TEAM_CUH_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_TEAM_CUH_

#include <cstdint>
#include <cstring>

#include "backends/cuda/kernels/launch.h"

namespace lockstep::cuda {

// The shared memory whose size a launch gives.
__device__ inline char* DynamicSharedMemory() {
#ifdef __CUDACC__
  extern __shared__ __align__(16) char bytes[];
  return bytes;
#else
  return doubles::dynamic_shared_memory;
#endif
}

// The threads of one block, in whole warps. All must make the same calls. Reductions combine in an
// order that the team's size fixes, so their bits repeat.
struct Team {
  __device__ bool leads() const { return threadIdx.x == 0; }
  __device__ int rank() const { return static_cast<int>(threadIdx.x); }
  __device__ int size() const { return static_cast<int>(blockDim.x); }

  template <typename Visit>
  __device__ void ForEach(int64_t count, Visit visit) const {
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) visit(i);
  }

  // Combines one value from each thread, and gives each the result. The call is also a barrier for
  // the team's earlier work.
  template <typename T, typename Combine>
  __device__ T Reduce(T own, Combine combine) const {
    // The array is not of type T, because shared memory cannot have a constructor.
    __shared__ uint64_t words[kMostWarps * ((sizeof(T) + 7) / 8)];
    T* const cells = reinterpret_cast<T*>(words);
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned warps = blockDim.x / kWarpSize;
#pragma unroll
    for (unsigned half = kWarpSize / 2; half > 0; half /= 2)
      own = combine(own, Shuffle(own, lane ^ half));
    __syncthreads();  // The last call read the same cells.
    if (lane == 0) cells[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    own = cells[lane < warps ? lane : 0];
#pragma unroll 1
    for (unsigned step = 1; step < warps; step *= 2) {
      const T other = Shuffle(own, lane ^ step);
      if (lane + step < warps) own = combine(own, other);
    }
    return Shuffle(own, 0);
  }

  template <typename T, typename Term, typename Combine>
  __device__ T Reduce(int64_t count, T neutral, Term term, Combine combine) const {
    T own = neutral;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) own = combine(own, term(i));
    return Reduce(own, combine);
  }

  template <typename T>
  __device__ T Sum(T own) const {
    return Reduce(own, [](const T& a, const T& b) { return a + b; });
  }

  template <typename Term>
  __device__ auto Sum(int64_t count, Term term) const {
    using T = decltype(term(count));
    return Reduce(count, T(), term, [](const T& a, const T& b) { return a + b; });
  }

 private:
  static constexpr int kMostWarps = 32;

  // Returns the value that a lane of this warp has.
  template <typename T>
  __device__ static T Shuffle(T value, unsigned lane) {
    static_assert(sizeof(T) % 4 == 0);
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32_t& word : words) word = __shfl_sync(UINT32_MAX, word, lane);
    memcpy(static_cast<void*>(&value), words, sizeof(T));
    return value;
  }
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_TEAM_CUH_
