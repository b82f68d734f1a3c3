// The same bits on any number of ranks.

#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

using Reproducible = ReproducibleJob;

// A batch has 6 micro-batches, and the short one 2.
TEST_F(Reproducible, FilesAndFiguresAreIdenticalOnAnyRanksAndCommunicator) {
  for (const int ranks : {1, 2, 3, 4, 5, 8}) {
    for (const std::string communicator : {"host", "tcp"}) {
      SCOPED_TRACE(absl::StrCat(ranks, " ", communicator));
      Train(ranks, "--set cluster.communicator=" + communicator);
      ExpectUnbroken("");
    }
  }
  const Floats norms = Field("step", "grad_norm");
  EXPECT_GT(std::ranges::max(norms), 1) << "nothing was clipped";
  for (const int ranks : {1, 3, 8}) {
    const Json figures = Json::parse(Lockstep(absl::StrCat("eval run --json -n ", ranks)).out);
    EXPECT_EQ(figures.at("loss"), Field("eval", "loss").back());
  }
}

TEST_F(Reproducible, AlsoWhenTheGradientTakesSeveralWindows) {
  const std::string wide = "--set model.layers.6.out_features=30001 --set train.steps=3";
  for (const int ranks : {2, 3}) {
    Train(ranks, wide);
    ExpectUnbroken(wide);
  }
}

TEST_F(Reproducible, WithoutItTheSameJobDoesDependOnTheRanks) {
  const std::string off = "--set train.reproducible=false";
  EXPECT_FALSE(Close(Train(1, off), Train(3, off), 0));
}

TEST_F(Reproducible, NeedsAMicroBatchSizeAndKeepsToOneThread) {
  const Result result = Lockstep("train job.yaml --set train.micro_batch_size=null");
  EXPECT_EQ(result.code, 2);
  EXPECT_TRUE(Mentions(result.err, {"job.yaml:16", "needs micro_batch_size"}));
  EXPECT_THAT(Lockstep("check job.yaml -n 1").out, HasSubstr("1 thread each"));
}

}  // namespace
}  // namespace lockstep::test
