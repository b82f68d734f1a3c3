// --resume: what it carries over, what it allows and what it refuses.

#include "core/state/seal.h"
#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Resuming : public ReproducibleJob {
 protected:
  void ExpectRefused(const std::string& arguments, const Strings& parts) const {
    const auto before = FolderContents("run");
    const Result result = Process(Resume(2, arguments)).Wait();
    EXPECT_EQ(result.code, 2) << result.err;
    EXPECT_TRUE(Mentions(result.err, parts));
    EXPECT_TRUE(FolderContents("run") == before);
  }
};

TEST_F(Resuming, FromTheMiddleOfAnEpochEqualsAnUnbrokenRun) {
  EXPECT_TRUE(Mentions(ResumeToEnd(2, "--set train.steps=7"), {"Nothing to resume", "step 1"}));
  EXPECT_TRUE(Mentions(ResumeToEnd(2, ""), {"Resuming after step 7", "train.steps from 7 to 25"}));
  ExpectUnbroken("");
  EXPECT_EQ(Events("step").size(), 25);
  EXPECT_FALSE(fs::exists("run/model.previous.safetensors"));
}

TEST_F(Resuming, AlsoWithoutReproducibleMode) {
  const std::string plain = " --set train.reproducible=false --set train.micro_batch_size=null";
  const Arrays unbroken = Train(2, plain);
  Train(2, "--set train.steps=7" + plain);
  EXPECT_THAT(ResumeToEnd(2, plain), Not(HasSubstr("micro_batch_size")));
  EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")), unbroken, 0));
  ResumeToEnd(1, "--set train.steps=26" + plain);
  EXPECT_THAT(ReadText("run/job.yaml"), HasSubstr("auto_micro_batch_size: 12"));
}

TEST_F(Resuming, On4Then2Then3RanksEqualsAnUnbrokenRun) {
  ResumeToEnd(4, "--set train.steps=10");
  ResumeToEnd(2, "--set train.steps=13");
  ASSERT_EQ(Lockstep("train run --resume -n 3 --set train.epochs=3").code, 0);
  ExpectUnbroken("--set train.epochs=3");
}

TEST_F(Resuming, AFinishedRunIsLeftAsItIsEvenWithoutCheckpoints) {
  ResumeToEnd(1, "");
  for (int round = 0; round < 2; ++round) {
    const auto before = FolderContents("run");
    EXPECT_THAT(ResumeToEnd(2, ""), HasSubstr("already finished"));
    EXPECT_TRUE(FolderContents("run") == before);
    fs::remove_all("run/checkpoints");
  }
  ExpectRefused("--set train.steps=30", {"train.steps", "no checkpoint"});
}

TEST_F(Resuming, AFinishedRunWhoseLastCheckpointIsMissingIsStillFinished) {
  ResumeToEnd(1, "--set checkpoint.every_steps=20");
  fs::remove_all("run/checkpoints/step-00000025");
  EXPECT_THAT(ResumeToEnd(1, "--set optimizer.lr=1"), HasSubstr("already finished"));
  EXPECT_THAT(ResumeToEnd(1, "--set train.steps=20"), HasSubstr("Resuming after step 20"));
  ExpectUnbroken("--set train.steps=20");
  ExpectRefused("--set train.epochs=1 --set train.batch_size=215", {"already made 20 steps"});
}

TEST_F(Resuming, WritesTheModelAgainIfOnlyThatIsMissing) {
  ResumeToEnd(1, "");
  fs::remove("run/model.safetensors");
  ResumeToEnd(2, "");
  ExpectUnbroken("");
  EXPECT_THAT(CheckpointNames(), ElementsAre("step-00000025"));
}

TEST_F(Resuming, RefusesAChangedModelOrDataByName) {
  ResumeToEnd(1, "--set train.steps=7");
  ExpectRefused("--set model.layers.0.out_channels=6",
                {"the model has changed", "model.layers.0.out_channels from 5 to 6"});
  ExpectRefused("--set model.layers.2.type=tanh", {"model.layers.2.type from relu to tanh"});
  ExpectRefused("--set model.freeze=conv.*", {"model.freeze"});
  ExpectRefused("--set data.normalize.mean=1", {"the data has changed", "data.normalize"});
  ExpectRefused("--set optimizer.amsgrad=true", {"max_exp_avg_sq", "step-00000007"});
  ExpectRefused("--set train.steps=6", {"already made 7 steps"});
  ExpectRefused("--overwrite", {"--resume", "--overwrite"});
  std::string bytes = ReadText("x.npy");
  bytes[bytes.size() / 2 / 4 * 4] ^= 1;
  WriteText("other.npy", bytes);
  ExpectRefused("--set data.train.inputs=other.npy",
                {"data.train.inputs", "other.npy", "other values"});
  ExpectRefused("--set data.eval.inputs=other.npy", {"data.eval.inputs"});
}

TEST_F(Resuming, ListsOtherChangesAndNeedsNeitherTheOldPathsNorTheFirstWeights) {
  Train(1, "--set train.steps=1");
  fs::rename("run/model.safetensors", "first.safetensors");
  const std::string both = " --set model.weights=first.safetensors --set schedule.total_steps=null";
  Train(1, "--set train.steps=7" + both);
  fs::remove("first.safetensors");
  fs::rename("x.npy", "moved.npy");
  const std::string messages = ResumeToEnd(1,
                                           "--set data.train.inputs=moved.npy --set data.eval=null "
                                           "--set optimizer.lr=0.02 --set cluster.threads=2" +
                                               both);
  EXPECT_TRUE(Mentions(
      messages, {"optimizer.lr from 0.01 to 0.02", "moved.npy", "data.eval from",
                 "spans 25 steps rather than 7", "with 2 threads, so the last bits may differ"}));
}

TEST_F(Resuming, AnotherBatchSizeGoesOnAtTheSameSample) {
  ResumeToEnd(2, "--set train.steps=7");  // 161 of 215 samples.
  ResumeToEnd(3, "--set train.batch_size=50 --set train.steps=8");
  ResumeToEnd(2, "--set train.batch_size=100 --set train.epochs=2");
  const Floats samples = Field("step", "samples");
  EXPECT_THAT(Floats(samples.begin() + 7, samples.end()), ElementsAre(50, 4, 100, 100, 15));
  EXPECT_THAT(Field("eval", "step"), ElementsAre(7, 8, 9, 12));
}

TEST_F(Resuming, RefusesCheckpointsThatAreOnADiskThatIsGone) {
  fs::create_directory("run");
  fs::create_directory_symlink("unmounted", "run/checkpoints");
  EXPECT_THAT(Process(Resume(1, "")).Wait().err, HasSubstr("link to one that is gone"));
}

TEST_F(Resuming, RefusesANewerFormat) {
  ResumeToEnd(1, "--set train.steps=7 --set checkpoint.every_steps=5");
  const std::string manifest = "run/checkpoints/step-00000007/manifest.json";
  WriteText(manifest, SealJson(R"({"format": "lockstep-checkpoint", "version": 3})"));
  ExpectRefused("", {"step-00000007", "format version 3", "newer"});
}

}  // namespace
}  // namespace lockstep::test
