// `lockstep --version` with the stand-ins for NVIDIA's libraries.

#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

using testing::ContainsRegex;
using GpuVersion = Scenario;

TEST_F(GpuVersion, GivesTheLibrariesAndWhetherThereAreGpus) {
  SetVariable("CUDA_VISIBLE_DEVICES", std::nullopt);
  const std::string seen = Lockstep("--version").out;
  EXPECT_THAT(seen, ContainsRegex("cuda +ok +2 GPUs, driver [^\n]*CUDA 1[^\n]*cuDNN 9"));
  EXPECT_THAT(seen, ContainsRegex("nccl +ok +NCCL 2"));

  SetVariable("CUDA_VISIBLE_DEVICES", "");
  EXPECT_THAT(Lockstep("--version").out,
              ContainsRegex(
                  "cuda +unavailable +CUDA_VISIBLE_DEVICES hides every GPU .CUDA 1[^\n]*cuDNN 9"));
}

}  // namespace
}  // namespace lockstep::test
