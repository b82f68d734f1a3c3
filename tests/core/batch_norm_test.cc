// Which samples batch norm takes together. tests/ops compares its kernels for one rank with
// float64.

#include <limits>
#include <numeric>

#include "core/base/fault.h"
#include "tests/core/training.h"

namespace lockstep::test {
namespace {

class BatchNorm : public Training {
 protected:
  // The first norm needs no gradient of its input, and the last two have no bias or no state.
  BatchNorm() {
    job_.model.layers = {{"batch_norm2d"},
                         {"conv2d", {{"out_channels", 70}, {"kernel_size", 3}, {"bias", false}}},
                         {"batch_norm2d", {{"affine", false}}},
                         {"tanh"},
                         {"flatten"},
                         {"linear", {{"out_features", 7}, {"bias", false}}},
                         {"batch_norm1d", {{"track_running_stats", false}}},
                         {"linear", {{"out_features", 5}}}};
    job_.train = {.batch_size = 9, .steps = 4};  // The third batch has 5 samples.
  }

  static void ExpectAlike(const Trained& actual, const Trained& expected) {
    for (size_t i = 0; i < expected.steps.size(); ++i)
      EXPECT_NEAR(actual.steps[i].loss, expected.steps[i].loss, 2e-5) << "step " << i + 1;
    EXPECT_NEAR(actual.eval.loss, expected.eval.loss, 2e-5);
    EXPECT_TRUE(Close(actual.weights, expected.weights, 2e-5));
  }

  // Trains a lone batch norm for one step towards `inputs_` itself, and gives the mean squared
  // error.
  double LossOfOneNorm(int ranks) {
    job_.data.train.targets = job_.data.eval->targets = "x.npy";
    job_.data.shuffle = false;
    job_.model.layers = {{"batch_norm2d"}};
    job_.loss = {"mse"};
    job_.train.batch_size = 23;
    job_.train.steps = 1;
    return Train({ranks}).steps[0].loss;
  }

  // The same in float64, if each run of `group` samples is normalized together.
  double ExpectedLoss(size_t group) const {
    std::map<std::pair<size_t, size_t>, Floats> parts;
    for (size_t i = 0; i < inputs_.values.size(); ++i)
      parts[{i / 72 / group, i / 36 % 2}].push_back(inputs_.values[i]);
    double squares = 0;
    for (const auto& [key, x] : parts) {
      const double mean = std::reduce(x.begin(), x.end()) / std::ssize(x);
      double variance = 0;
      for (const double value : x) variance += (value - mean) * (value - mean) / std::ssize(x);
      for (const double value : x)
        squares += std::pow((value - mean) / std::sqrt(variance + 1e-5) - value, 2);
    }
    return squares / std::ssize(inputs_.values);
  }
};

TEST_F(BatchNorm, TakesTheWholeBatchOnAnyNumberOfRanks) {
  for (const int ranks : {1, 2, 8}) EXPECT_NEAR(LossOfOneNorm(ranks), ExpectedLoss(23), 1e-7);
}

TEST_F(BatchNorm, TakesRunsOfAGivenMicroBatchSizeOnAnyNumberOfRanks) {
  for (const int size : {3, 20, 30}) {
    job_.train.micro_batch_size = size;
    for (const int ranks : {1, 2, 5}) EXPECT_NEAR(LossOfOneNorm(ranks), ExpectedLoss(size), 1e-7);
  }
}

TEST_F(BatchNorm, IgnoresTheAutomaticMicroBatchSizeOfARun) {
  job_.train.auto_micro_batch_size = 3;
  for (const int ranks : {1, 2}) EXPECT_NEAR(LossOfOneNorm(ranks), ExpectedLoss(23), 1e-7);
}

TEST_F(BatchNorm, UnevenAndEmptySharesTrainAndEvaluateAsOneRank) {
  const Trained alone = Train();
  EXPECT_GT(Distance(alone.weights, alone.initial), 0.05);
  for (const Cluster& cluster :
       std::vector<Cluster>{{2}, {3, "tcp", 1, {.overlaps = true}}, {8}, {.ranks = 2, .open = [] {
                                                                            return OpenCpu(3);
                                                                          }}}) {
    SCOPED_TRACE(cluster.ranks);
    ExpectAlike(Train(cluster), alone);
  }
}

TEST_F(BatchNorm, AnyScheduleOfTheStreamsGivesTheSameBits) {
  const Trained inline_run = Train({6});
  auto random = SeededRandom();
  for (const char* communicator : {"sim_peer", "host"}) {
    const Trained late = Train({.ranks = 6, .communicator = communicator, .sim_seed = random()});
    EXPECT_TRUE(Close(late.weights, inline_run.weights, 0)) << communicator;
  }
}

TEST_F(BatchNorm, ExchangesAllocateNothing) { EXPECT_EQ(Train({6}).allocations, 0); }

// Only the exchanges of the widest norm have this size. All ranks get the same wrong sum, so
// comparing replicas would not find it.
TEST_F(BatchNorm, AWrongExchangeStopsTheStep) {
  constexpr size_t kBytes = (1 + 2 * 70 + 4) * sizeof(double);
  const std::vector<std::function<void(std::span<double>)>> faults = {
      [](std::span<double> sums) { std::ranges::fill(sums, 0); },
      [](std::span<double> sums) { sums[9] += 1e-6; },
      [](std::span<double> sums) { std::swap(sums[80], sums[81]); },
      [](std::span<double> sums) { sums[3] = std::numeric_limits<double>::quiet_NaN(); }};
  for (const auto& fault : faults) {
    const auto spoil = [&](std::string_view, int, std::span<char> data) {
      if (data.size() == kBytes) fault({reinterpret_cast<double*>(data.data()), kBytes / 8});
    };
    const Trained run = Attempt({.ranks = 2, .spoil = spoil});
    // The first rank to notice may abort the other.
    EXPECT_THAT(FaultKindOf(run.status), testing::AnyOf(fault::kBadReduction, ""));
    EXPECT_FALSE(run.status.ok());
  }
}

TEST_F(BatchNorm, AnOverflowOnOneRankIsNoFaultOfTheLinks) {
  inputs_.values[0] = 3e38;
  WriteNpy("x.npy", inputs_);
  job_.train.batch_size = 23;
  job_.model.layers.insert(job_.model.layers.begin(), {"mul", {}, "square", {"input", "input"}});
  EXPECT_EQ(FaultKindOf(Attempt({3}).status), fault::kNonFinite);
}

TEST_F(Training, AVersion1RunIsToldOfItsGroupsAndRefusedIfItsRanksLeaveLoneSamples) {
  job_.model.layers.push_back({"batch_norm1d"});
  job_.train.micro_batch_size = 5;
  job_.train.groups_follow_ranks = true;
  InputFiles files;
  EXPECT_TRUE(FailsWith(JobPlan::Create(Builtins(), job_, {10}, files).status(),
                        {"10 of every 10", "use fewer ranks"}));
  EXPECT_THAT(Must(JobPlan::Create(Builtins(), job_, {2}, files))->model().notes,
              ElementsAre(testing::HasSubstr("the same number of ranks")));
}

TEST_F(Training, RunningStatisticsComeFromTheWholeBatchOnceAStep) {
  job_.model.layers.insert(job_.model.layers.begin(), {"batch_norm2d", {{"momentum", 0.25}}, "bn"});
  job_.train = {.batch_size = 23, .micro_batch_size = 3, .steps = 1};
  const Arrays weights = Train({3}).weights;
  EXPECT_THAT(weights.at("bn.num_batches_tracked").values, ElementsAre(1));
  for (size_t channel = 0; channel < 2; ++channel) {
    Floats x;
    for (size_t i = 0; i < inputs_.values.size(); ++i) {
      if (i / 36 % 2 == channel) x.push_back(inputs_.values[i]);
    }
    const double mean = std::reduce(x.begin(), x.end()) / std::ssize(x);
    double variance = 0;
    for (const double value : x) variance += (value - mean) * (value - mean) / (std::ssize(x) - 1);
    EXPECT_NEAR(weights.at("bn.running_mean").values[channel], 0.25 * mean, 1e-6);
    EXPECT_NEAR(weights.at("bn.running_var").values[channel], 0.75 + 0.25 * variance, 1e-6);
  }
  job_.model.freeze = {{"bn.*"}};
  const Trained frozen = Train({2});
  for (const char* name : {"bn.running_mean", "bn.running_var", "bn.num_batches_tracked"}) {
    EXPECT_EQ(frozen.weights.at(name).values, frozen.initial.at(name).values);
  }
}

}  // namespace
}  // namespace lockstep::test
