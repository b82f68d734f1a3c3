// The machine code of attention with a bias. Loading the bias takes registers, so some tilings are
// smaller than those of attention.cu.

#include "backends/cuda/kernels/attention_passes.cuh"

namespace lockstep::cuda {

cudaError_t LaunchBiasedPass(cudaStream_t stream, Pass pass, Precision precision,
                             const PassArgs& args) {
  // clang-format off
  constexpr PassLaunches kLaunches = {
      LaunchOneOf<Fp32Format,  64, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 16, 2}, true>,
      LaunchOneOf<Fp32Format, 128, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 16, 2}, TileSizes{4, 16, 16, 2}, true>,
      LaunchOneOf<Tf32Format,  64, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 32, 2}, true>,
      LaunchOneOf<Tf32Format, 128, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 16, 2}, TileSizes{4, 16, 16, 2}, true>,
      LaunchOneOf<Bf16Format,  64, TileSizes{4, 16, 64, 2}, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 32, 2}, true>,
      LaunchOneOf<Bf16Format, 128, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 16, 2}, true>};
  // clang-format on
  return LaunchFrom<true>(kLaunches, stream, pass, precision, args);
}

}  // namespace lockstep::cuda
