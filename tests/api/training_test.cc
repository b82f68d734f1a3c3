// Training through the public API, and the example plugin, against the real program.

#include "lockstep/training.h"

#include <cmath>

#include "core/state/checkpoint_directory.h"
#include "core/state/output_folder.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Library : public Scenario {
 protected:
  static constexpr int64_t kSamples = 23;

  // The same job twice: as job.yaml with files, and as `job_` with arrays.
  Library() {
    auto random = SeededRandom();
    const Array inputs = Array::Normal({kSamples, 4}, random);
    const Array targets = Array::Below({kSamples}, 3, random);
    WriteJob(inputs, targets, R"(
seed: 5
model:
  layers:
    - {type: linear, name: hidden, out_features: 6}
    - {type: dropout, p: 0.2}
    - {type: linear, name: head, out_features: 3}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.05}
train: {batch_size: 10, micro_batch_size: 2, epochs: 2, reproducible: true}
cluster: {threads: 1}
)");
    inputs_.assign(inputs.values.begin(), inputs.values.end());
    targets_.assign(targets.values.begin(), targets.values.end());
    options_.arrays = {{"x", ViewOf(inputs_, {kSamples, 4})}, {"y", ViewOf(targets_, {kSamples})}};
    job_.seed = 5;
    job_.data = {.train = {"npy", "x", "y"}, .eval = DataSource{"npy", "x", "y"}};
    job_.model.layers = {{"linear", {{"out_features", 6}}, "hidden"},
                         {"dropout", {{"p", 0.2}}},
                         {"linear", {{"out_features", 3}}, "head"}};
    job_.loss = {"cross_entropy"};
    job_.optimizer = {"adamw", {{"lr", 0.05}}};
    job_.train = {.batch_size = 10, .micro_batch_size = 2, .epochs = 2, .reproducible = true};
    job_.checks.replicas_every_steps = 2;
  }

  absl::Status Attempt(const Job& job) const {
    return TrainOnThreads(Builtins(), job, options_).status();
  }

  std::vector<float> inputs_;
  std::vector<int32_t> targets_;
  Job job_;
  TrainOptions options_ = {.ranks = {.count = 3}};
};

TEST_F(Library, ThreadsGiveTheBitsThatTheProgramGives) {
  std::vector<double> losses;
  std::vector<double> eval_losses;
  options_.on_step = [&](const StepReport& step) { losses.push_back(step.loss); };
  options_.on_eval = [&](const EvalReport& eval) { eval_losses.push_back(eval.loss); };
  const TrainedModel model = Must(TrainOnThreads(Builtins(), job_, options_));

  EXPECT_TRUE(Close(ParseArrays(model.weights), Train(2), 0));
  EXPECT_THAT(losses, Pointwise(DoubleNear(1e-6), Field("step", "loss")));
  EXPECT_THAT(eval_losses, Pointwise(DoubleNear(1e-6), Field("eval", "loss")));
  ASSERT_EQ(eval_losses.size(), 2);
  EXPECT_EQ(model.eval.value().loss, eval_losses.back());
}

TEST_F(Library, AJobThatDoesNotFitRecomputesUnlessThatIsTurnedOff) {
  const TrainedModel roomy = Must(TrainOnThreads(Builtins(), job_, options_));
  EXPECT_THAT(roomy.notes, ElementsAre());
  LimitMemory(1 << 20);
  const TrainedModel tight = Must(TrainOnThreads(Builtins(), job_, options_));
  EXPECT_THAT(tight.notes, ElementsAre(HasSubstr("recomputes activations")));
  EXPECT_TRUE(tight.weights == roomy.weights);
  job_.train.recompute = false;
  EXPECT_THAT(Must(TrainOnThreads(Builtins(), job_, options_)).notes, ElementsAre());
}

TEST_F(Library, ShardsChangeNoBitAndAreSaved) {
  const TrainedModel whole = Must(TrainOnThreads(Builtins(), job_, options_));
  job_.train.shard = true;
  EXPECT_TRUE(Must(TrainOnThreads(Builtins(), job_, options_)).weights == whole.weights);
  options_.output = "sharded";
  EXPECT_TRUE(Must(TrainOnThreads(Builtins(), job_, options_)).weights == whole.weights);
  EXPECT_THAT(FolderContents("sharded"),
              testing::Contains(testing::Key(HasSubstr("optimizer-00002-of-00003"))));
}

TEST_F(Library, WrongJobsAreRefused) {
  using Change = std::function<void(Job&)>;
  for (const auto& [change, message] : std::vector<std::pair<Change, std::string>>{
           {[](Job& job) { job = {}; }, "unknown format"},
           {[](Job& job) { job.model.layers = {}; }, "no parameters"},
           {[](Job& job) { job.model.layers[0].type = "liner"; }, "did you mean 'linear'"},
           {[](Job& job) { job.data.train.inputs = "z"; }, "z does not exist"},
           {[](Job& job) { job.train.eval_every_steps = 0; }, "train.eval_every_steps"},
           {[](Job& job) { job.train.epochs = -1; }, "train.epochs"},
           {[](Job& job) { job.train.precision = Precision::kTf32; }, "has no tf32"},
           {[](Job& job) { job.checkpoint.every_steps = 1; }, "checkpoints need a folder"}}) {
    Job job = job_;
    change(job);
    EXPECT_TRUE(FailsWith(Attempt(job), {message}));
  }
}

TEST_F(Library, WrongValuesAreRefused) {
  targets_[7] = 3;
  EXPECT_TRUE(FailsWith(Attempt(job_), {"y", "sample 7"}));
  targets_[7] = 0;
  inputs_[8] = NAN;
  EXPECT_TRUE(FailsWith(Attempt(job_), {"x", "sample 2"}));
}

class LibraryCheckpoints : public Library {
 protected:
  LibraryCheckpoints() {
    options_.output = "out";
    job_.checkpoint = {.every_steps = 1, .keep = 2};
  }

  // Ends the run with an error from the caller's own code, once that step is committed.
  void FailAfter(int64_t step) {
    TrainOptions options = options_;
    options.on_step = [step](const StepReport& report) {
      if (report.step == step) throw std::runtime_error("the caller gave up");
    };
    EXPECT_TRUE(FailsWith(TrainOnThreads(Builtins(), job_, options).status(), {"gave up"}));
  }

  // Gives the weights, and the steps that were made.
  std::pair<TrainedModel, std::vector<int64_t>> Resume(int ranks) const {
    std::vector<int64_t> steps;
    TrainOptions options = options_;
    options.ranks.count = ranks;
    options.resume = true;
    options.on_step = [&](const StepReport& report) { steps.push_back(report.step); };
    TrainedModel model = Must(TrainOnThreads(Builtins(), job_, options));
    return {std::move(model), steps};
  }

  static std::vector<int64_t> SavedSteps() {
    return CheckpointDirectory("out/checkpoints").Steps();
  }
};

TEST_F(LibraryCheckpoints, AResumedRunGivesTheBitsThatTheProgramGives) {
  FailAfter(2);
  EXPECT_THAT(SavedSteps(), ElementsAre(1));
  options_.resume = true;
  FailAfter(5);
  EXPECT_THAT(SavedSteps(), ElementsAre(4, 3));

  const auto [model, steps] = Resume(2);
  EXPECT_THAT(steps, ElementsAre(5, 6));
  EXPECT_THAT(model.notes, testing::IsEmpty());
  EXPECT_TRUE(Close(ParseArrays(model.weights), Train(1), 0));
  EXPECT_THAT(SavedSteps(), testing::ElementsAre(6, 5));

  const auto [again, no_steps] = Resume(1);
  EXPECT_THAT(no_steps, testing::IsEmpty());
  EXPECT_EQ(again.weights, model.weights);
}

TEST_F(LibraryCheckpoints, AResumeKeepsTheMicroBatchSizeAndNamesWhatChanged) {
  job_.train = {.batch_size = 9, .epochs = 1};
  Must(Attempt(job_));
  job_.train.epochs = 2;
  job_.optimizer.attrs.Set("lr", 0.01);
  // Another size of micro-batch would be named too.
  EXPECT_THAT(Resume(1).first.notes, ElementsAre("changed since the run was saved: optimizer"));
}

TEST_F(LibraryCheckpoints, ADamagedCheckpointIsSetAside) {
  const TrainedModel whole = Must(TrainOnThreads(Builtins(), job_, options_));
  std::filesystem::resize_file("out/checkpoints/step-00000006/model.safetensors", 10);
  const auto [model, steps] = Resume(3);
  EXPECT_THAT(steps, testing::ElementsAre(6));
  EXPECT_EQ(model.weights, whole.weights);
  EXPECT_THAT(model.notes, testing::Contains(testing::HasSubstr("step-00000006 is damaged")));
}

TEST_F(LibraryCheckpoints, ARunIsNotExtendedAtARateOfZero) {
  job_.schedule = {.decay = Schedule::Decay::kCosine, .total_steps = 6};
  Must(Attempt(job_));
  options_.resume = true;
  job_.train.epochs = 3;
  EXPECT_TRUE(FailsWith(Attempt(job_), {"steps 7 to 9 would learn nothing", "total_steps to 9"}));
  job_.schedule.total_steps = 9;
  EXPECT_OK(Attempt(job_));
}

TEST_F(LibraryCheckpoints, AResumeCannotBringALossThatTheModelCannotSuit) {
  for (int32_t& target : targets_) target %= 2;
  job_.model.layers = {{"linear", {{"out_features", 1}}}, {"sigmoid"}};
  job_.loss = {"mse"};
  Must(Attempt(job_));
  options_.resume = true;
  job_.train.epochs = 3;
  job_.loss = {"bce_with_logits"};
  EXPECT_TRUE(FailsWith(Attempt(job_), {"(sigmoid)", "takes logits"}));
}

TEST_F(LibraryCheckpoints, TheBestWeightsAreKept) {
  // At this rate the loss does not fall at every step.
  job_.optimizer = {"adamw", {{"lr", 1.0}}};
  job_.train.eval_every_steps = 1;
  job_.checkpoint.best = BestRule{"loss"};
  std::vector<double> losses;
  options_.on_eval = [&](const EvalReport& eval) { losses.push_back(eval.loss); };
  Must(Attempt(job_));

  job_.checkpoint = {};
  job_.train.epochs.reset();
  job_.train.steps = std::ranges::min_element(losses) - losses.begin() + 1;
  const TrainedModel best = Must(TrainOnThreads(Builtins(), job_, {.arrays = options_.arrays}));
  EXPECT_TRUE(Close(ParseArrays(Must(ReadFile("out/best.safetensors", 1 << 20))),
                    ParseArrays(best.weights), 0));
}

TEST_F(LibraryCheckpoints, NoRunIsOverwrittenOrMixedWithAnother) {
  Must(Attempt(job_));
  EXPECT_TRUE(FailsWith(Attempt(job_), {"already holds a run"}));
  options_.resume = true;

  Job other = job_;
  other.model.layers[1].attrs.Set("p", 0.3);
  EXPECT_TRUE(FailsWith(Attempt(other), {"cannot resume out", "the model"}));
  other = job_;
  other.train.epochs = 1;
  EXPECT_TRUE(FailsWith(Attempt(other), {"already made 6 steps"}));
  other = job_;
  other.optimizer = {"sgd", {{"momentum", 0.9}}};
  EXPECT_TRUE(FailsWith(Attempt(other), {"momentum_buffer"}));
  {
    OutputFolder other_job("out");
    Must(other_job.Lock());
    EXPECT_TRUE(FailsWith(Attempt(job_), {"another job is running"}));
  }
  inputs_[0] += 1;
  EXPECT_TRUE(FailsWith(Attempt(job_), {"inputs has changed"}));
  EXPECT_THAT(SavedSteps(), testing::ElementsAre(6, 5));
}

TEST_F(LibraryCheckpoints, ARunWhoseFolderIsReplacedGoesOnElsewhere) {
  job_.checkpoint.every_steps.reset();
  options_.on_step = [](const StepReport& report) {
    if (report.step != 2) return;
    std::filesystem::remove_all("out");
    std::filesystem::create_directory("out");
  };
  const TrainedModel model = Must(TrainOnThreads(Builtins(), job_, options_));
  EXPECT_TRUE(std::filesystem::is_empty("out"));
  ASSERT_THAT(model.notes, ElementsAre(HasSubstr("out has been deleted; the run is saved in")));
  const std::string& note = model.notes.front();
  options_.output = note.substr(note.find('/'), note.rfind(" instead") - note.find('/'));
  const auto [again, steps] = Resume(1);
  EXPECT_THAT(steps, testing::IsEmpty());
  EXPECT_EQ(again.weights, model.weights);
}

using ExamplePlugin = Scenario;

// A linear layer of one weight multiplies by beta, so built-in layers can compute the same.
TEST_F(ExamplePlugin, TrainsAsTheSameFunctionOfBuiltInLayersDoes) {
  auto random = SeededRandom();
  const Array inputs = Array::Normal({23, 4}, random);
  const Array targets = Array::Normal({23, 6}, random);
  Arrays start = {{"first.weight", Array::Normal({6, 4}, random)}};
  const auto train = [&](int ranks, const Shape& beta, const std::string& name,
                         const std::string& layers) {
    Arrays weights = start;
    weights[name] = Array::Filled(beta, 0.75);
    WriteWeights("start.safetensors", weights);
    WriteJob(inputs, targets,
             R"(
plugins: [swish.so]
loss: {type: mse}
optimizer: {type: sgd, lr: 0.2}
train: {batch_size: 10, micro_batch_size: 3, steps: 6}
model:
  weights: start.safetensors
  layers:
    - {type: linear, name: first, out_features: 6, bias: false})" +
                 layers);
    weights = Train(ranks);
    return std::pair(weights.at("first.weight"), weights.at(name).values.at(0));
  };
  std::filesystem::create_symlink(start_folder_ / "examples/swish.so", "swish.so");

  const auto [weight, beta] = train(2, {1}, "act.beta", R"(
    - {type: swish, name: act})");
  const auto [expected_weight, expected_beta] = train(1, {1, 1}, "act.weight", R"(
    - {type: reshape, name: x, shape: [6, 1]}
    - {type: linear, name: act, out_features: 1, bias: false}
    - {type: sigmoid, name: gate}
    - {type: mul, inputs: [x, gate]}
    - {type: flatten})");
  EXPECT_TRUE(Close(weight, expected_weight, 1e-5));
  EXPECT_NEAR(beta, expected_beta, 1e-5);
  EXPECT_GT(std::abs(beta - 0.75), 1e-4) << "beta has to be trained for this to test its gradient";
}

}  // namespace
}  // namespace lockstep::test
