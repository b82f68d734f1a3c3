// Frozen weights on machines that each have a run folder of their own.

#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class FrozenOnMachines : public Hosts {
 protected:
  static constexpr const char* kJob =
      " --set model.freeze=[conv.*] --set checkpoint.best.metric=loss";

  void SetUp() override {
    Build(Network::kLoopback);
    ResumeToEnd(1, absl::StrCat(kJob, " --set train.steps=10"));
  }
};

TEST_F(FrozenOnMachines, OnesWithoutACheckpointTakeTheFirstWeightsAndSaveAllThatTheyNeed) {
  RunAll(absl::StrCat("train job.yaml --resume --set train.steps=12", kJob));
  EXPECT_TRUE(ReadText("run-b/best.safetensors") == ReadText("run/best.safetensors"));
  const std::string resume = absl::StrCat("train job.yaml --resume -n 1", kJob, " --output ");
  for (const char* folder : {"run", "run-b"}) {
    const Result result = Lockstep(resume + folder);
    EXPECT_THAT(result.err, HasSubstr("Resuming after step 12"));
    EXPECT_THAT(result.err, Not(HasSubstr("missing or damaged")));
  }
  EXPECT_TRUE(ReadText("run-b/model.safetensors") == ReadText("run/model.safetensors"));
  ASSERT_EQ(Lockstep(resume + "oracle").code, 0);
  EXPECT_TRUE(ReadText("oracle/model.safetensors") == ReadText("run/model.safetensors"));
}

TEST_F(FrozenOnMachines, EachSavesALoraRunsBaseOnceAndItsAdapter) {
  std::filesystem::remove_all("run");
  const std::string job = " --set model.lora.r=2 --set checkpoint.best.metric=loss";
  ResumeToEnd(1, job + " --set train.steps=10");
  RunAll("train job.yaml --resume --set train.steps=12" + job);
  for (const std::string file :
       {"model.safetensors", "best.safetensors", "adapter/adapter_model.safetensors"}) {
    EXPECT_TRUE(ReadText("run-b/" + file) == ReadText("run/" + file)) << file;
    EXPECT_EQ(ParseArrays(ReadText("run-b/" + file)).size(), 2) << file;
  }
  EXPECT_THAT(Lockstep("eval run-b -n 1").out, HasSubstr("loss"));
  ExpectUnbroken(job + " --set train.steps=12");
}

TEST_F(FrozenOnMachines, OneWhoseFirstWeightsAreOthersIsRefused) {
  const std::string train = absl::StrCat("train job.yaml --resume --nodes 2 --set seed=9", kJob);
  const auto first = Start("a", train);
  const Result second = Start("b", train)->Wait();
  const std::string said = second.err + first->ErrorsSoFar();
  EXPECT_EQ(second.code, 2) << said;
  EXPECT_THAT(said, HasSubstr("the hash of the frozen weights"));
}

}  // namespace
}  // namespace lockstep::test
