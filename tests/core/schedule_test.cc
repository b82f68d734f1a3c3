#include "core/train/schedule.h"

#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

std::vector<double> Rates(const Schedule& schedule, int steps) {
  std::vector<double> rates;
  for (int step = 1; step <= steps; ++step) rates.push_back(schedule.RateAt(step, 8, steps));
  return rates;
}

TEST(Schedule, WarmsUpThenDecaysFromTheFullRate) {
  using enum Schedule::Decay;
  const auto near = [](const std::vector<double>& rates) {
    return Pointwise(DoubleNear(1e-12), rates);
  };
  EXPECT_THAT(Rates({kConstant, 2}, 4), near({4, 8, 8, 8}));
  EXPECT_THAT(Rates({kLinear, 2}, 6), near({4, 8, 8, 6, 4, 2}));
  EXPECT_THAT(Rates({kLinear, 0, 2, 3}, 5), near({8, 6, 4, 2, 2}));
  EXPECT_THAT(Rates({kCosine, 1, 4}, 4), near({8, 8, 7, 5}));
  EXPECT_THAT(Rates({kCosine, 4}, 2), near({2, 4}));
  EXPECT_THAT(
      Rates({.decay = kStep, .warmup_steps = 1, .min_lr = 3, .step_size = 2, .gamma = 0.5}, 6),
      near({8, 8, 8, 4, 4, 3}));
}

TEST(Schedule, AWarmUpRatioIsRoundedUpAndFollowsTheSchedulesSpan) {
  EXPECT_THAT(Rates({.warmup_ratio = 0.3}, 4), ElementsAre(4, 8, 8, 8));
  EXPECT_THAT(Rates({.total_steps = 8, .warmup_ratio = 0.5}, 4), ElementsAre(2, 4, 6, 8));
  EXPECT_THAT(Rates({.warmup_ratio = 0}, 2), ElementsAre(8, 8));
}

TEST(Schedule, IsIdleFromTheFirstStepWhoseRateIsLostInFloat32) {
  using enum Schedule::Decay;
  constexpr int kSteps = 40;
  for (const Schedule& schedule :
       std::vector<Schedule>{{kConstant, 2},
                             {kLinear},
                             {kLinear, 3, 0, 10},
                             {kLinear, 0, 1, 10},
                             {kCosine, 0, 0, 39},
                             {kCosine, 12, 0, 5},
                             {.decay = kStep, .warmup_steps = 2, .step_size = 3},
                             {.decay = kStep, .step_size = 2, .gamma = 0},
                             {.decay = kStep, .gamma = 0.9},
                             {.decay = kStep, .gamma = 1}}) {
    const std::vector<double> rates = Rates(schedule, kSteps);
    const auto idle = std::ranges::find_if(rates, [](double rate) { return rate < 8 * 0x1p-23; });
    EXPECT_EQ(schedule.FirstIdleStep(kSteps).value_or(kSteps + 1), idle - rates.begin() + 1);
  }
}

}  // namespace
}  // namespace lockstep::test
