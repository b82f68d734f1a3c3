#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_TEAM_CUH_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_TEAM_CUH_

#include <cstdint>

namespace lockstep::cuda {

inline constexpr int kMaxTeamSize = 256;

// The threads of one block, whose number is a power of two. All must make the same calls.
// Reductions combine in an order that the team's size fixes, so their bits repeat.
struct Team {
  __device__ bool leads() const { return threadIdx.x == 0; }

  template <typename Visit>
  __device__ void ForEach(int64_t count, Visit visit) const {
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) visit(i);
  }

  // Every thread gets the result. The call is also a barrier for the team's earlier work.
  template <typename T, typename Term, typename Combine>
  __device__ T Reduce(int64_t count, T neutral, Term term, Combine combine) const {
    // The array is not of type T, because shared memory cannot have a constructor.
    __shared__ uint64_t words[kMaxTeamSize * ((sizeof(T) + 7) / 8)];
    T* const cells = reinterpret_cast<T*>(words);
    T own = neutral;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) own = combine(own, term(i));
    cells[threadIdx.x] = own;
    __syncthreads();
    for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
      if (threadIdx.x < half)
        cells[threadIdx.x] = combine(cells[threadIdx.x], cells[threadIdx.x + half]);
      __syncthreads();
    }
    const T result = cells[0];
    __syncthreads();  // The next call writes the same cells.
    return result;
  }

  template <typename Term>
  __device__ auto Sum(int64_t count, Term term) const {
    using T = decltype(term(count));
    return Reduce(count, T(), term, [](const T& a, const T& b) { return a + b; });
  }
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_TEAM_CUH_
