// The real cuDNN, given a GPU's description and no GPU, makes our plans at the shapes of real
// models. It checks the graphs, picks engines and compiles kernels, but runs nothing.

#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "backends/cuda/ops/cudnn_library.h"

extern "C" int CountLoadedKernels();  // In driver.cc.

namespace lockstep::cuda {
namespace {

using Math = CudnnConvolution::Math;
using enum CudnnConvolution::Role;
using testing::HasSubstr;

struct Card {
  const char* name;
  int sm, multiprocessors, shared_bytes, threads;
};

constexpr Card kA100 = {"NVIDIA A100-SXM4-80GB", 80, 108, 166912, 2048};
constexpr Card kRtx4090 = {"NVIDIA GeForce RTX 4090", 89, 128, 101376, 1536};
constexpr Card kH100 = {"NVIDIA H100 80GB HBM3", 90, 132, 232448, 2048};
constexpr Card kB200 = {"NVIDIA B200", 100, 148, 232448, 2048};
constexpr Card kRtx5090 = {"NVIDIA GeForce RTX 5090", 120, 170, 101376, 1536};

// The memory's size and the clocks are an H100's.
absl::StatusOr<std::unique_ptr<Cudnn::Plan>> PlanOn(const Card& card, const CudnnProblem& problem) {
  const std::string description = absl::StrFormat(
      R"({"deviceName": "%s", "deviceVer": %d0, "multiProcessorCount": %d,
          "maxSharedMemoryPerBlockOptin": %d, "maxThreadsPerSM": %d, "warpSize": 32,
          "maxSharedMemoryPerBlock": 49152, "oversizedSharedMemoryPerBlock": 0,
          "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536, "maxCtasPerSM": 32,
          "maxThreadsPerBlock": 1024, "regsPerBlock": 65536, "totalGlobalMem": 85017493504,
          "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "l2CacheSize": 52428800,
          "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
          "supportCoopLaunch": 1, "pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0,
          "driverVer": %d})",
      card.name, card.sm, card.multiprocessors, card.shared_bytes, card.threads, CUDART_VERSION);
  const auto cudnn = Cudnn::ForDescribedGpu(description, card.sm);
  return cudnn.ok() ? (*cudnn)->MakePlan(problem) : cudnn.status();
}

CudnnAttention Gpt2() {
  return {.samples = 32,
          .length = 1024,
          .heads = 12,
          .kv_heads = 12,
          .head_dim = 64,
          .q_stride = 2304,
          .kv_stride = 2304,
          .causal = true,
          .window = 1024,
          .scale = 0.125F,
          .dropout = 0.1F};
}

CudnnAttention Llama8B() {
  return {.samples = 8,
          .length = 8192,
          .heads = 32,
          .kv_heads = 8,
          .head_dim = 128,
          .q_stride = 4096,
          .kv_stride = 1024,
          .causal = true,
          .window = 8192,
          .scale = 1 / std::sqrt(128.0F)};
}

// The forward passes of ResNet-50's convolutions, for 256 images.
std::set<CudnnConvolution> ResNet50() {
  std::set<CudnnConvolution> all;
  const auto add = [&](int64_t size, int64_t in, int64_t out, int64_t kernel, int64_t stride) {
    all.insert({.result = kOutput,
                .shapes = {{{256, size, size, in},
                            {out, kernel, kernel, in},
                            {256, size / stride, size / stride, out}}},
                .pad_begin = {kernel / 2, kernel / 2},
                .pad_end = {kernel / 2, kernel / 2},
                .stride = {stride, stride},
                .dilation = {1, 1}});
  };
  add(224, 3, 64, 7, 2);
  for (int64_t width = 64, size = 56, in = 64; width <= 512; in = 4 * width, width *= 2) {
    const int64_t stride = width == 64 ? 1 : 2;
    add(size, in, width, 1, 1);
    add(size, width, width, 3, stride);
    add(size, in, 4 * width, 1, stride);
    size /= stride;
    add(size, width, 4 * width, 1, 1);
    add(size, 4 * width, width, 1, 1);
    add(size, width, width, 3, 1);
  }
  return all;
}

class RealCudnn : public testing::TestWithParam<Card> {
 protected:
  static void ExpectBothPasses(CudnnAttention a) {
    for (const bool is_gradient : {false, true}) {
      SCOPED_TRACE(is_gradient ? "gradient" : "forward");
      a.is_gradient = is_gradient;
      const int loaded = CountLoadedKernels();
      const auto plan = PlanOn(GetParam(), a);
      ASSERT_TRUE(plan.ok()) << plan.status();
      EXPECT_GT(CountLoadedKernels(), loaded) << "nothing was compiled";
      // There is room for a few float32 copies of q, but not for the scores.
      EXPECT_LT((*plan)->workspace_bytes(), 16 * a.samples * a.length * a.heads * a.head_dim);
    }
  }
};

TEST_P(RealCudnn, PlansGpt2sAttentionWithDropout) { ExpectBothPasses(Gpt2()); }

TEST_P(RealCudnn, PlansLlamasGroupedAttention) { ExpectBothPasses(Llama8B()); }

TEST_P(RealCudnn, PlansAttentionInAWindow) {
  CudnnAttention a = Llama8B();
  a.window = 4096;
  ExpectBothPasses(a);
}

TEST_P(RealCudnn, PlansAttentionInSegments) {
  for (CudnnAttention a : {Gpt2(), Llama8B()}) {
    a.segmented = true;
    ExpectBothPasses(a);
  }
}

TEST_P(RealCudnn, PlansResNet50sConvolutions) {
  ASSERT_EQ(ResNet50().size(), 23);
  const std::vector<std::pair<Math, bool>> modes = {
      {Math::kBf16, false}, {Math::kBf16, true}, {Math::kTf32, false}, {Math::kFp32, false}};
  for (CudnnConvolution c : ResNet50()) {
    for (const auto result : {kOutput, kInput, kFilters}) {
      std::map<Math, std::string> engines;
      for (const auto& mode : modes) {
        c.result = result;
        std::tie(c.math, c.deterministic) = mode;
        SCOPED_TRACE(testing::PrintToString(std::tuple(c.shapes, int{result}, mode)));
        const auto plan = PlanOn(GetParam(), c);
        ASSERT_TRUE(plan.ok()) << plan.status();
        engines.try_emplace(c.math, (*plan)->engine());
      }
      if (result == kInput && c.shapes[kInput][3] == 3) continue;  // Images need no gradient.
      // The last-resort engines have no knobs. Float32 rules out only those with tensor cores,
      // which cuDNN does not always choose for TF32 on a GeForce.
      EXPECT_THAT(engines[Math::kBf16], HasSubstr("_k"));
      if (result == kOutput && (GetParam().sm == 80 || GetParam().sm == 90)) {
        EXPECT_NE(engines[Math::kTf32], engines[Math::kFp32]);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, RealCudnn, testing::Values(kA100, kRtx4090, kH100, kRtx5090),
                         [](const auto& info) { return absl::StrFormat("sm_%d", info.param.sm); });

TEST(RealCudnnRefuses, WithItsReason) {
  const auto refusal = [](const Card& card, const CudnnProblem& problem) {
    const absl::Status status = PlanOn(card, problem).status();
    EXPECT_TRUE(absl::IsUnimplemented(status)) << status;
    return std::string(status.message());
  };
  CudnnAttention odd_heads = Gpt2();
  odd_heads.head_dim = 12;
  EXPECT_THAT(refusal(kH100, odd_heads), HasSubstr("multiple of 8"));
  // This passes the front end's own checks, so the library refuses it.
  CudnnConvolution c = *ResNet50().begin();
  ++c.shapes[kOutput][1];
  EXPECT_THAT(refusal(kH100, c), HasSubstr("CUDNN_STATUS_"));
  EXPECT_THAT(refusal(kB200, Gpt2()), HasSubstr("1/16"));
}

}  // namespace
}  // namespace lockstep::cuda
