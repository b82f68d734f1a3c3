// The kernels that run bodies, and the macros with which a .cu file compiles each body.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_CUH_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_CUH_

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/strip.cuh"
#include "backends/cuda/kernels/team.cuh"

namespace lockstep::cuda {

inline constexpr int64_t kMaxBlocks = 1 << 16;  // With more work, each block loops.

template <typename Body>
__global__ void __launch_bounds__(kBlockSize) RunEach(int64_t count, Body body) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) body(i);
}

// One large team fills a multiprocessor well enough, so the compiler need not spill to fit two.
template <typename Body>
__global__ void __launch_bounds__(kLargestTeam<Body>, kLargestTeam<Body> == kBlockSize ? 0 : 1)
    RunTeams(int64_t count, Body body) {
#pragma unroll 1
  for (int64_t i = blockIdx.x; i < count; i += gridDim.x) body(i, Team());
}

template <typename Body>
cudaError_t Launch(void (*kernel)(int64_t, Body), int64_t blocks, int64_t threads,
                   cudaStream_t stream, int64_t count, Body body) {
  if (count == 0) return cudaSuccess;
  std::array<void*, 2> arguments = {&count, &body};
  return cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(std::min(blocks, kMaxBlocks))),
                          dim3(static_cast<unsigned>(threads)), arguments.data(), 0, stream);
}

template <typename Body>
cudaError_t LaunchEach(cudaStream_t stream, int64_t count, const Body& body) {
  return Launch(RunEach<Body>, DivideRoundingUp(count, kBlockSize), kBlockSize, stream, count,
                body);
}

template <typename Body>
cudaError_t LaunchTeams(cudaStream_t stream, int64_t count, int64_t width, const Body& body) {
  const int64_t warps =
      DivideRoundingUp(std::clamp<int64_t>(width, 1, kLargestTeam<Body>), kWarpSize);
  return Launch(RunTeams<Body>, count, warps * kWarpSize, stream, count, body);
}

template <typename Body, typename Launcher>
cudaError_t WithPacking(int64_t run, const Body& body, Launcher launch) {
  if (PackWidth(run) == 1) return launch(Packing<1>());
  if constexpr (requires { body.reads_bf16(); }) {
    if (body.reads_bf16()) return launch(Packing<kWidest, true>());
  }
  return launch(Packing<kWidest>());
}

template <typename Body, typename P>
struct OnPacks {
  __device__ void operator()(int64_t i) const { body(P(), i * P::kWidth); }

  Body body;
};

template <typename Body>
cudaError_t LaunchPacks(cudaStream_t stream, int64_t count, int64_t run, const Body& body) {
  return WithPacking(run, body, [&]<typename P>(P) {
    return LaunchEach(stream, count / P::kWidth, OnPacks<Body, P>{body});
  });
}

template <typename Body, typename P>
struct OnPackTeams {
  __device__ void operator()(int64_t i, const Team& team) const { body(P(), i, team); }

  Body body;
};
template <typename Body, typename P>
inline constexpr int kLargestTeam<OnPackTeams<Body, P>> = kLargestTeam<Body>;

template <typename Body>
cudaError_t LaunchPackTeams(cudaStream_t stream, int64_t count, int64_t run, const Body& body) {
  return WithPacking(run, body, [&]<typename P>(P) {
    return LaunchTeams(stream, count, run / P::kWidth, OnPackTeams<Body, P>{body});
  });
}

template <typename Body, typename P>
struct OnStrips {
  __device__ void operator()(int64_t tile, const Team&) const {
    body(P(), Strip<P::kWidth>(tiling, tile));
  }

  Tiling tiling;
  Body body;
};

template <typename Body>
cudaError_t LaunchStrips(cudaStream_t stream, const Tiling& tiling, const Body& body) {
  return WithPacking(tiling.width, body, [&]<typename P>(P) {
    return LaunchTeams(stream, tiling.parts * tiling.tiles_in_part(), kBlockSize,
                       OnStrips<Body, P>{tiling, body});
  });
}

#define EACH(...) template cudaError_t LaunchEach(cudaStream_t, int64_t, const __VA_ARGS__&)
#define TEAMS(...) \
  template cudaError_t LaunchTeams(cudaStream_t, int64_t, int64_t, const __VA_ARGS__&)
#define PACKS(...) \
  template cudaError_t LaunchPacks(cudaStream_t, int64_t, int64_t, const __VA_ARGS__&)
#define PACK_TEAMS(...) \
  template cudaError_t LaunchPackTeams(cudaStream_t, int64_t, int64_t, const __VA_ARGS__&)
#define STRIPS(...) \
  template cudaError_t LaunchStrips(cudaStream_t, const Tiling&, const __VA_ARGS__&)

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LAUNCH_CUH_
