// What a newcomer gets wrong with the job that `init` writes.

#include "absl/strings/str_replace.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class FirstMistakes : public Scenario {
 protected:
  FirstMistakes() { CHECK_EQ(Lockstep("init").code, 0); }
};

TEST_F(FirstMistakes, ARunsOwnJobFileMeansThatRunEvenOnceEdited) {
  ASSERT_EQ(Lockstep("train job.yaml -n 1 --set train.epochs=1").code, 0);
  Train(1, "--set train.epochs=2");
  const auto other_run = FolderContents("runs/job");
  WriteText("run/job.yaml",
            absl::StrReplaceAll(ReadText("run/job.yaml"), {{"epochs: 2", "epochs: 3"}}));

  ExpectRefusal("train run/job.yaml", {"run already holds a run"});
  const Result result = Lockstep("train run/job.yaml -n 1 --resume");
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_THAT(result.err, HasSubstr("Resuming after step 30 from run/"));
  EXPECT_EQ(LastEvent().at("step"), 45);
  EXPECT_TRUE(FolderContents("runs/job") == other_run);

  WriteText("copy/job.yaml", ReadText("run/job.yaml"));
  ExpectRefusal("train copy/job.yaml", {"runs/job already holds a run"});
}

TEST_F(FirstMistakes, AnotherSplitIsNotBlamedOnTheFile) {
  Train(1, "--set train.epochs=1");
  const std::string resume = "train run --resume --set train.epochs=2 --set ";
  ExpectRefusal(resume + "seed=2", {"--set seed=2", "seed from 1 to 2 chooses other samples"});
  ExpectRefusal(resume + "data.eval.split=0.5", {"data.eval.split from 0.2 to 0.5 chooses"});
  ExpectRefusal(resume + "data.eval=null", {"changing data.eval from", "chooses other samples"});
  ExpectRefusal(resume + "data.train.max_samples=50", {"max_samples", "chooses other samples"});
}

TEST_F(FirstMistakes, SpareOutputsAreNoted) {
  EXPECT_THAT(Lockstep("check job.yaml").out, testing::Not(HasSubstr("Note:")));
  EXPECT_THAT(Lockstep("check job.yaml --set model.layers.2.out_features=10").out,
              HasSubstr("10 outputs but the data has 3 classes"));
}

TEST_F(FirstMistakes, ImagesWithTheirColoursLastAreRefusedUntilTheJobSaysSo) {
  const auto write = [&](const Shape& shape) {
    WriteJob({shape, std::vector<double>(NumElements(shape))}, {{2}, {0, 1}}, R"(
model:
  layers:
    - {type: conv2d, out_channels: 2, kernel_size: 3, padding: 1}
    - {type: global_avg_pool2d}
loss: {type: cross_entropy}
optimizer: {type: sgd}
train: {batch_size: 2, epochs: 1}
)");
  };
  write({2, 12, 10, 3});
  ExpectRefusal("check job.yaml", {"x.npy", "12 channels of 10 x 3", "data.train.channels_last"});
  EXPECT_THAT(Train(1, "--set data.train.channels_last=true")["0.weight"].shape,
              ElementsAre(2, 3, 3, 3));
  EXPECT_EQ(Lockstep("check job.yaml --set data.train.channels_last=false").code, 0);
  write({2, 3, 12, 10});
  EXPECT_EQ(Lockstep("check job.yaml").code, 0);
}

TEST_F(FirstMistakes, EachMessageGivesTheFix) {
  ExpectRefusal("check job.yaml --device gpu", {"write cuda or auto"});
  ExpectRefusal("check job.yaml --device cuda:0", {"CUDA_VISIBLE_DEVICES"});
  ExpectRefusal("check job.yaml --set lr=0.1", {"--set lr=0.1", "did you mean 'optimizer.lr'?"});
  ExpectRefusal("train job.yaml --batch-size 5", {"--set train.batch_size=VALUE"});
  ExpectRefusal("train job.yaml train.epochs=5", {"--set train.epochs=VALUE"});
  ExpectRefusal("train job.yaml -np 2", {"write -n"});
  ExpectRefusal("train job.yaml --resum", {"did you mean '--resume'?"});
  ExpectRefusal("check job.yaml --set model.layers.1.type=softmax", {"cross_entropy", "remove it"});
  ExpectRefusal("check job.yaml --set data.train.target=length", {"use mse"});
  EXPECT_EQ(Lockstep("help train").out, Lockstep("train --help").out);

  Train(1, "--set train.epochs=1");
  ExpectRefusal("eval run/model.safetensors", {"name the run folder"});
  ExpectRefusal("predict run --inputs sample-data/fruit.csv --output p.npy", {"name a .csv"});
  std::filesystem::remove("run/model.safetensors");
  const std::string advice = "--set model.weights=run/checkpoints/step-00000015/model.safetensors";
  ExpectRefusal("eval run", {"lockstep train run --resume", advice});
  EXPECT_EQ(Lockstep("eval run -n 1 " + advice).code, 0);

  WriteClassifier(2);
  WriteText("y.npy", NpyBytes("{'descr': '<U1', 'fortran_order': False, 'shape': (2,)}",
                              std::string(8, 'a')));
  ExpectRefusal("check job.yaml", {"y.npy", "np.unique"});
}

}  // namespace
}  // namespace lockstep::test
