// A program's data files may change under it too.

#include "lockstep/training.h"
#include "tests/support/changes.h"

namespace lockstep::test {
namespace {

using LibraryFiles = InTempFolder;

TEST_F(LibraryFiles, AShortenedFileEndsTrainingWithAnErrorAndACheckpoint) {
  auto random = SeededRandom();
  WriteNpy("x.npy", Array::Normal({500, 8}, random));
  WriteNpy("y.npy", Array::Below({500}, 3, random));
  Job job;
  job.data = {.train = {"npy", "x.npy", "y.npy"}};
  job.model.layers = {{"linear", {{"out_features", 3}}, "head"}};
  job.loss = {"cross_entropy"};
  job.optimizer = {"adamw", {{"lr", 0.05}}};
  job.train = {.batch_size = 8, .micro_batch_size = 2, .steps = 20, .reproducible = true};
  TrainOptions options = {.ranks = {.count = 2}};
  const std::string calm = Must(TrainOnThreads(Builtins(), job, options)).weights;

  const std::string first = ReadText("x.npy");
  Ints steps;
  options.output = "run";
  options.on_step = [&](const StepReport& report) {
    steps.push_back(report.step);
    if (report.step == 5) Truncate("x.npy", 0);
  };
  EXPECT_TRUE(FailsWith(TrainOnThreads(Builtins(), job, options).status(), {"x.npy has changed"}));
  WriteText("x.npy", first);
  options.resume = true;
  EXPECT_TRUE(Must(TrainOnThreads(Builtins(), job, options)).weights == calm);
  EXPECT_EQ(steps.size(), 20);  // No step was lost.
}

}  // namespace
}  // namespace lockstep::test
