// Losses, parameter groups, the weights' average and early stopping, through the public API.

#include <cmath>

#include "lockstep/training.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class RecipeOnThreads : public InTempFolder {
 protected:
  RecipeOnThreads() {
    auto random = SeededRandom();
    for (const char* split : {"train", "eval"}) {
      WriteNpy(absl::StrCat(split, "-x.npy"), Array::Normal({24, 4}, random));
      WriteNpy(absl::StrCat(split, "-y.npy"), Array::Below({24}, 3, random));
    }
    job_.data = {.train = {"npy", "train-x.npy", "train-y.npy"},
                 .eval = DataSource{"npy", "eval-x.npy", "eval-y.npy"}};
    job_.model.layers = {{"linear", {{"out_features", 16}}, "stem"},
                         {"batch_norm1d", {}, "norm"},
                         {"tanh"},
                         {"linear", {{"out_features", 3}}, "head"}};
    job_.loss = {"cross_entropy"};
    job_.optimizer = {"sgd", {{"lr", 0.5}}};
    job_.train = {.batch_size = 12, .micro_batch_size = 4, .steps = 1, .reproducible = true};
    options_.ranks.device = DeviceUnderTest();
  }

  TrainedModel Train(const Job& job, int ranks = 1) {
    NoteRanks(options_.ranks.count = ranks);
    return Must(TrainOnThreads(Builtins(), job, options_));
  }
  Arrays Weights(const Job& job, int ranks = 1) { return ParseArrays(Train(job, ranks).weights); }
  absl::Status Attempt() const { return TrainOnThreads(Builtins(), job_, options_).status(); }

  Job job_;
  TrainOptions options_;
};

// In one step, a tensor changes as it would if the whole model had its settings.
TEST_F(RecipeOnThreads, EachGroupHasItsOwnRateAndDecayUnderTheSchedule) {
  job_.schedule.warmup_steps = 4;
  job_.no_decay = {{"head.bias"}};
  Job plain = job_;
  Arrays expected = Weights(plain);
  plain.optimizer.attrs = {{"lr", 0.125}};
  for (const auto& [name, array] : Weights(plain)) {
    if (name.starts_with("stem")) expected[name] = array;
  }
  plain.optimizer.attrs = {{"lr", 0.5}, {"weight_decay", 2.0}};
  expected["head.weight"] = Weights(plain).at("head.weight");
  job_.parameter_groups = {{{{"stem.*"}}, 0.125}, {{{"head.*"}}, std::nullopt, 2}};
  EXPECT_TRUE(Close(Weights(job_, 3), expected, 0));
}

TEST_F(RecipeOnThreads, GroupsThatOverlapOrDoNothingAreRefused) {
  job_.parameter_groups = {{{{"stem.*"}}, 0.1}, {{{"*.bias"}}, 0.2}};
  EXPECT_TRUE(FailsWith(Attempt(), {"'stem.bias'", "groups.0", "groups.1"}));
  job_.parameter_groups = {{{{"backbone.*"}}, 0.1}};
  EXPECT_TRUE(FailsWith(Attempt(), {"backbone.*"}));
  job_.parameter_groups = {{{{"stem.*"}}}};
  EXPECT_TRUE(FailsWith(Attempt(), {"changes nothing"}));
  job_.parameter_groups = {{{{"stem.*"}}, 0.01}};
  job_.schedule = {.decay = Schedule::Decay::kCosine, .min_lr = 0.1};
  EXPECT_TRUE(FailsWith(Attempt(), {"min_lr is above a group's lr of 0.01"}));
  job_.model.freeze = {{"stem.*"}};
  EXPECT_TRUE(FailsWith(Attempt(), {"only frozen tensors"}));
}

TEST_F(RecipeOnThreads, ATiedTensorIsInAGroupByEitherOfItsNames) {
  job_.model.layers = {{"linear", {{"out_features", 4}}, "stem"},
                       {"linear", {{"out_features", 4}, {"tie_to", "stem"}}, "head"}};
  const Arrays plain = Weights(job_);
  job_.parameter_groups = {{{{"stem.weight"}}, 0.01}};
  const Arrays slowed = Weights(job_);
  EXPECT_FALSE(Close(slowed, plain, 1e-4));
  job_.parameter_groups = {{{{"head.weight"}}, 0.01}};
  EXPECT_TRUE(Close(Weights(job_), slowed, 0));
  job_.parameter_groups.push_back({{{"stem.weight"}}, 0.02});
  EXPECT_TRUE(FailsWith(Attempt(), {"groups.0", "groups.1"}));
}

// Without weights, a head of this size goes in chunks.
TEST_F(RecipeOnThreads, AClassOfWeightZeroIsAsGoodAsIgnoredAlsoInALargeHead) {
  job_.model.layers.back().attrs = {{"out_features", 2048}};
  job_.loss.attrs = {{"ignore_index", 1}};
  const Arrays expected = Weights(job_);
  Floats weights(2048, 3);
  weights[1] = 0;
  job_.loss.attrs = {{"weight", weights}};
  EXPECT_TRUE(Close(Weights(job_, 3), expected, 1e-5));
}

TEST_F(RecipeOnThreads, AModelThatSquaresItsOutputNeedsNoTargetsToTrainAsMseDoes) {
  WriteNpy("zeros.npy", Array::Filled({24}, 0));
  job_.data = {.train = {"npy", "train-x.npy", "zeros.npy"}};
  job_.model.layers.back().attrs = {{"out_features", 1}};
  job_.loss = {"mse"};
  const Arrays expected = Weights(job_);
  job_.data.train.targets.clear();
  job_.data.eval = job_.data.train;
  job_.model.layers.push_back({"mul", {}, "square", {"head", "head"}});
  job_.loss = {"model"};
  const TrainedModel model = Train(job_, 3);
  EXPECT_TRUE(Close(ParseArrays(model.weights), expected, 1e-6));
  EXPECT_FALSE(model.eval.value().accuracy || model.eval.value().mae);
}

// The oracle averages the final weights of runs of 1 to 5 steps.
TEST_F(RecipeOnThreads, TheResultIsTheAverageOfEachStepsWeightsAndStatistics) {
  for (const bool has_lora : {false, true}) {
    if (has_lora) job_.model.lora = LoraSpec{.r = 2};
    const AverageSpec spec = {.decay = 0.3, .warms_up = has_lora};
    Job job = job_;
    Arrays average;
    for (int64_t step = 1; step <= 5; ++step) {
      job.train.steps = step;
      const double decay = spec.warms_up ? std::min(0.3, step / (step + 9.0)) : 0.3;
      for (const auto& [name, array] : Weights(job)) {
        Floats& values = average.try_emplace(name, array).first->second.values;
        const double kept = name.ends_with("num_batches_tracked") ? 0 : decay;
        for (size_t i = 0; i < values.size(); ++i)
          values[i] = std::lerp(array.values[i], values[i], kept);
      }
    }
    const double plain_loss = Train(job).eval.value().loss;
    job.train.ema = spec;
    const TrainedModel model = Train(job, 3);
    EXPECT_TRUE(Close(ParseArrays(model.weights), average, 1e-6));
    EXPECT_TRUE(model.weights == Train(job, 1).weights);
    EXPECT_TRUE(model.eval.value().is_of_average);
    EXPECT_NE(model.eval.value().loss, plain_loss);
  }
}

// The labels are random, so the evaluation's loss soon rises.
TEST_F(RecipeOnThreads, EarlyStoppingGivesTheBestWeightsAlsoAfterAResume) {
  job_.train.steps = 400;
  job_.train.early_stopping = EarlyStopping{.patience = 4};
  std::vector<EvalReport> evals;
  options_.on_eval = [&](const EvalReport& eval) { evals.push_back(eval); };
  const TrainedModel model = Train(job_, 3);
  options_.on_eval = nullptr;
  const auto best = std::ranges::min_element(evals, {}, &EvalReport::loss);
  ASSERT_EQ(evals.end() - best, 5);
  EXPECT_THAT(evals.back().early_stop,
              HasSubstr(absl::StrCat("of step ", best->step, " in 4 eval")));
  EXPECT_THAT(model.notes, testing::Contains(HasSubstr("stopped early")));
  Job shorter = job_;
  shorter.train.steps = best->step;
  shorter.train.early_stopping.reset();
  const Arrays expected = Weights(shorter);
  EXPECT_TRUE(Close(ParseArrays(model.weights), expected, 0));

  options_.output = "out";
  options_.resume = true;
  shorter = job_;
  shorter.train.steps = best->step + 4;
  EXPECT_EQ(Train(shorter).eval.value().early_stop, "");
  for (int again = 0; again < 2; ++again) {
    const TrainedModel resumed = Train(job_, 2);
    EXPECT_EQ(resumed.eval.value().step, evals.back().step);
    EXPECT_TRUE(Close(ParseArrays(resumed.weights), expected, 0));
  }
}

TEST_F(RecipeOnThreads, AnImprovementMustExceedMinDelta) {
  job_.data.eval = job_.data.train;
  job_.train.steps = 20;
  job_.train.early_stopping = EarlyStopping{.patience = 2, .min_delta = 10};
  EXPECT_EQ(Train(job_).eval.value().step, 6);
}

}  // namespace
}  // namespace lockstep::test
