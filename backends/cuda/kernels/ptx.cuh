// Single instructions of sm_80 and later, as the PTX manual defines them. Where the kernels are
// compiled for the CPU, tests/cuda/doubles/ptx.h has the same functions.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_PTX_CUH_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_PTX_CUH_
#ifdef __CUDACC__

#include <array>
#include <cstdint>

#include "backends/cuda/kernels/launch.h"

namespace lockstep::cuda::ptx {

__device__ inline uint32_t SharedAddress(const void* address) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(address));
}

// Starts a copy from global to shared memory. Unless `reads` is set, it writes zeros instead.
template <int kBytes>
__device__ void StartCopy(void* to, const void* from, bool reads) {
  const int bytes_read = reads ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                 "l"(from), "r"(bytes_read));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(SharedAddress(to)),
                 "l"(from), "n"(kBytes), "r"(bytes_read));
  }
}

// Waits for this thread's copies. Other threads see them after the next barrier.
__device__ inline void FinishCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four matrices of 8 rows of 16 bytes from shared memory, one into each word. row(8 m + r) is
// the address of row r of matrix m. Lane 4 r + i gets word i of each row r. Transposing takes the
// matrices' elements to have 2 bytes.
template <bool kTransposed, typename Row>
__device__ std::array<uint32_t, 4> LoadMatrices(Row row) {
  const uint32_t address = SharedAddress(row(static_cast<int>(threadIdx.x % kWarpSize)));
  std::array<uint32_t, 4> words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
  return words;
}

// c [16, 8] += a [16, 16] b [16, 8]. Each lane holds a fragment of each matrix.
__device__ inline void MultiplyBf16(const std::array<uint32_t, 4>& a, uint32_t b0, uint32_t b1,
                                    std::array<float, 4>& c) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// c [16, 8] += a [16, 8] b [8, 8]. The operands are float32, of which the low 13 bits are ignored.
__device__ inline void MultiplyTf32(const std::array<uint32_t, 4>& a, uint32_t b0, uint32_t b1,
                                    std::array<float, 4>& c) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Is within 2 units in the last place, and gives 0 in place of a subnormal number.
__device__ inline float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace lockstep::cuda::ptx

#endif  // __CUDACC__
#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_PTX_CUH_
