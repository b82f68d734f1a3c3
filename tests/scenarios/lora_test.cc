// What a LoRA run stores, and how it goes on from that.

#include <csignal>

#include "tests/support/changes.h"
#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class LoraRun : public ReproducibleJob {
 protected:
  LoraRun() {
    auto random = SeededRandom();
    WriteJob(Array::Normal({40, 8}, random), Array::Below({40}, 3, random), R"(
model:
  layers:
    - {type: linear, name: stem, out_features: 301}
    - {type: tanh}
    - {type: linear, name: base, out_features: 301}
    - {type: tanh}
    - {type: linear, name: head, out_features: 3}
  weights: base.safetensors
  lora: {r: 2, lora_alpha: 6, lora_dropout: 0.2, target_modules: [base, head]}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.01}
train: {batch_size: 8, micro_batch_size: 2, steps: 12, reproducible: true}
checkpoint: {every_steps: 4, best: {metric: loss}}
)");
    for (const auto& [name, shape] : std::map<std::string, Shape>{
             {"stem", {301, 8}}, {"base", {301, 301}}, {"head", {3, 301}}}) {
      base_[name + ".weight"] = Array::Normal(shape, random);
      base_[name + ".bias"] = Array::Normal({shape[0]}, random);
      for (double& value : base_[name + ".weight"].values) value /= 32;
    }
    WriteWeights("base.safetensors", base_);
    Backdate("base.safetensors");
  }

  // The files that are larger than an adapter with its optimizer's state could be.
  static Strings LargeFiles(const std::string& folder) {
    Strings paths;
    for (const auto& [path, contents] : FolderContents(folder)) {
      if (contents.size() > 100'000 && path.ends_with(".safetensors")) paths.push_back(path);
    }
    return paths;
  }

  double LossOf(const std::string& arguments) const {
    const Result result = Lockstep("eval -n 1 --json " + arguments);
    if (result.code != 0) throw std::runtime_error(result.err);
    return Json::parse(result.out).at("loss");
  }

  Arrays base_;
};

TEST_F(LoraRun, ShardsChangeNoBit) {
  const std::string job = "--set train.precision=bf16";
  ResumeToEnd(3, job + " --set train.shard=true --set train.steps=5");
  ResumeToEnd(4, job + " --set train.shard=true");
  ASSERT_EQ(Lockstep("train job.yaml -n 1 --output alone " + job).code, 0);
  EXPECT_TRUE(ReadText("run/model.safetensors") == ReadText("alone/model.safetensors"));
}

TEST_F(LoraRun, HoldsTheBaseOnceAndNeedsNothingElse) {
  Train(2);
  ASSERT_THAT(LargeFiles("run"), ElementsAre(HasSubstr("run/checkpoints/frozen-")));
  EXPECT_TRUE(Close(ParseArrays(ReadText(LargeFiles("run").front())), base_, 0));
  using testing::Key;
  for (const std::string file : {"model", "best", "checkpoints/step-00000008/model"}) {
    EXPECT_THAT(ParseArrays(ReadText("run/" + file + ".safetensors")),
                ElementsAre(Key("base.lora_A.weight"), Key("base.lora_B.weight"),
                            Key("head.lora_A.weight"), Key("head.lora_B.weight")));
  }
  const std::vector<double> losses = Field("eval", "loss");
  EXPECT_LT(losses.back(), losses.front());
  fs::remove("base.safetensors");
  fs::rename("run", "moved");
  for (const char* step : {"4", "8"})
    fs::remove_all(absl::StrCat("moved/checkpoints/step-0000000", step));
  fs::remove_all("moved/checkpoints/step-00000012");
  EXPECT_NEAR(LossOf("moved"), std::ranges::min(losses), 1e-6);
  EXPECT_EQ(CountOf("\n", Lockstep("predict moved --inputs x.npy").out), 41);
}

TEST_F(LoraRun, AKilledRankAResumeAndOtherRankCountsChangeNothing) {
  for (const std::string precision : {"fp32", "bf16"}) {
    fs::remove_all("run");
    const std::string job = "--set train.precision=" + precision;
    Process launcher(Resume(3, job + " --set train.steps=1e9"));
    AwaitGroup(0, 3);
    const int64_t generation = Events("membership").back().at("generation");
    kill(WorkerPids()[0], SIGKILL);
    AwaitGroup(generation, 3);
    StopAndExpectUnbroken(launcher, job);
    EXPECT_EQ(LargeFiles("run").size(), 1);
  }
}

TEST_F(LoraRun, TheBaseIsSavedWithTheFirstWeightsThatNameIt) {
  Process launcher(Resume(1, "--set train.steps=1e9 --set checkpoint.every_steps=null"));
  WaitUntil([] { return fs::exists("run/best.safetensors"); });
  kill(launcher.pid(), SIGKILL);
  launcher.Wait();
  EXPECT_THAT(CheckpointNames(), ElementsAre(testing::StartsWith("frozen-")));
  const double untrained = LossOf("job.yaml --weights base.safetensors");
  fs::remove("base.safetensors");
  EXPECT_NE(LossOf("run --weights run/best.safetensors"), untrained);
}

TEST_F(LoraRun, ANewRunGoesOnFromTheAdaptersAndNeverLosesOrChangesThem) {
  Train(1);
  fs::remove("base.safetensors");
  const std::string next =
      "train run --output next --overwrite -n 1 --set optimizer.lr=0 --set model.";
  const Result wider = Lockstep(next + "lora.target_modules=all-linear");
  ASSERT_EQ(wider.code, 0) << wider.err;
  EXPECT_THAT(wider.err, HasSubstr("no adapters for stem, so those are new"));
  Arrays weights = ParseArrays(ReadText("next/model.safetensors"));
  EXPECT_EQ(weights.erase("stem.lora_A.weight") + weights.erase("stem.lora_B.weight"), 2);
  EXPECT_TRUE(Close(weights, ParseArrays(ReadText("run/best.safetensors")), 0));
  EXPECT_EQ(LargeFiles("next").size(), 1);

  ExpectRefusal(next + "lora=null", {"holds LoRA adapters", "lockstep export"});
  ExpectRefusal(next + "lora.target_modules=head", {"trained adapters for base"});
  ExpectRefusal(next + "lora.r=3", {"have r 2"});
  ExpectRefusal(next + "lora.lora_alpha=8", {"scaling of 3", "gives 4"});
  ExpectRefusal("train run --resume --set model.lora.lora_alpha=8", {"the model has changed"});
}

TEST_F(LoraRun, ItResumesWithoutTheAdapterThatItStartedFrom) {
  Train(1);
  fs::rename("run/adapter", "peft");
  fs::remove_all("run");
  const std::string job = "--set model.adapter=peft";
  ResumeToEnd(1, job + " --set train.steps=4");
  const double loss = LossOf("run");
  EXPECT_NEAR(loss, std::ranges::min(Field("eval", "loss")), 1e-6);
  fs::rename("peft", "away");
  EXPECT_EQ(LossOf("run --weights run/best.safetensors"), loss);
  fs::remove(LargeFiles("run").front());
  ResumeToEnd(2, job + " --set train.steps=8");
  ResumeToEnd(2, "--set model.lora.target_modules=[head,base] --set model.adapter=away");
  fs::rename("away", "peft");
  ASSERT_EQ(Lockstep("train job.yaml --output whole -n 1 " + job).code, 0);
  EXPECT_TRUE(ReadText("run/model.safetensors") == ReadText("whole/model.safetensors"));
}

TEST_F(LoraRun, DamageIsFoundAndMended) {
  Train(1);
  const std::string last = "run --weights run/model.safetensors";
  const double loss = LossOf(last);
  const std::string model = FlipLastByte("run/model.safetensors");
  EXPECT_EQ(LossOf(last), loss);
  Truncate("run/model.safetensors", 20);
  EXPECT_EQ(LossOf(last), loss);
  EXPECT_TRUE(ReadText("run/model.safetensors") == model);

  const std::string frozen = LargeFiles("run").front();
  const std::string whole = FlipLastByte(frozen);
  ExpectRefusal("eval run", {"frozen-", "resume the run"});
  EXPECT_THAT(ResumeToEnd(1, ""), HasSubstr("has already finished"));
  EXPECT_TRUE(ReadText(frozen) == whole);
  fs::remove_all("run/checkpoints");
  ExpectRefusal("eval run", {"frozen-", "resume the run"});
  ResumeToEnd(1, "");
  EXPECT_EQ(LossOf(last), loss);
}

TEST_F(LoraRun, OverwritingKeepsABaseOnlyWhileWeightsNameIt) {
  Train(1);
  const double loss = LossOf("run");
  fs::copy("run/best.safetensors", "run/mine.safetensors");
  const std::string drawn = "--set model.weights=null";
  EXPECT_THAT(Lockstep("train job.yaml --output run --overwrite -n 1 " + drawn).err,
              HasSubstr("frozen weights are random"));
  EXPECT_EQ(LargeFiles("run").size(), 2);
  EXPECT_EQ(LossOf("run --weights run/mine.safetensors"), loss);
  fs::remove("run/mine.safetensors");
  Train(1, drawn);
  EXPECT_EQ(LargeFiles("run").size(), 1);
}

}  // namespace
}  // namespace lockstep::test
