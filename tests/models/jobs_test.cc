// Whole jobs, from a user's files to what the trained model says.

#include <png.h>

#include <csignal>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tests/models/pretrained.h"
#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

// The GPT workload made tiny and given dropout, on the manual. Its epochs end in a short batch.
class TinyGpt : public ReproducibleJob {
 protected:
  TinyGpt() {
    WriteText("text.txt", ReadText(start_folder_ / "docs/dev/architecture.md").substr(0, 4000));
    WriteText("job.yaml",
              "extends: " + (start_folder_ / "configs/workloads/gpt.yaml").string() + R"(
data:
  train: {path: text.txt, sequence_length: 37}
  eval: {split: 0.1}
model:
  config: {n_embd: 18, n_layer: 2, n_head: 2, resid_pdrop: 0.1, embd_pdrop: 0.1, attn_pdrop: 0.1}
optimizer: {lr: 0.01}
train: {batch_size: 11, micro_batch_size: 2, steps: 25, reproducible: true}
)");
  }
};

TEST_F(TinyGpt, LearnsAndGivesTheSameBitsOnAnyNumberOfRanks) {
  for (const int ranks : {2, 3}) {
    Train(ranks);
    ExpectUnbroken("");
  }
  const std::vector<double> losses = Field("step", "loss");
  EXPECT_NEAR(losses.front(), std::log(256), 0.1);
  EXPECT_LT(losses.back(), 3.6);
}

TEST_F(TinyGpt, SoDoesALlama) {
  const std::string llama = "--set model=" + Json::parse(R"({"type": "llama", "config": {
      "vocab_size": 256, "hidden_size": 24, "intermediate_size": 35, "num_hidden_layers": 2,
      "num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}})")
                                                 .dump();
  Train(3, llama);
  ExpectUnbroken(llama);
}

TEST_F(TinyGpt, LosingARankAndResumingChangeNoBit) {
  Process launcher(Resume(3, "--set train.steps=1e9"));
  AwaitGroup(0, 3);
  kill(WorkerPids()[1], SIGKILL);
  AwaitGroup(1, 3);
  StopAndExpectUnbroken(launcher);
}

using Jobs = Pretrained;

TEST_F(Jobs, ATransformerOfLayersLearnsATextAndRecitesIt) {
  std::string text;
  for (int i = 0; i < 60; ++i) text += "the quick brown fox. ";
  WriteText("text.txt", text);
  WriteText("job.yaml",
            "extends: " + (start_folder_ / "configs/models/transformer.yaml").string() + R"(
data:
  train: {path: text.txt, sequence_length: 16}
model: {layers: {2: {count: 1}}}
train: {batch_size: 8, steps: 60}
)");
  Train(2);
  fs::remove("text.txt");
  EXPECT_EQ(Succeed("generate run --prompt qui --temperature 0 --max-new-tokens 34"),
            "quick brown fox. the quick brown fox.\n");
}

// The arrays are laid out as tools/tokens.py writes them: shifted, padded, and with prompts masked.
TEST_F(Jobs, ALlamaLearnsAChatsAnswersAndEndsThem) {
  constexpr double kEnd = 2;
  constexpr int64_t kLength = 9;
  using Ids = std::vector<double>;
  const std::vector<std::pair<Ids, Ids>> chats = {{{1, 10, 11, 4}, {20, 21, 22, kEnd}},
                                                  {{1, 10, 12, 13, 14, 4}, {23, kEnd}},
                                                  {{1, 15, 4}, {22, 21, 24, 25, 20, kEnd}}};
  Use("llama");
  Array inputs = Array::Filled({3, kLength}, kEnd);
  Array targets = Array::Filled({3, kLength}, -100);
  for (int64_t row = 0; row < 3; ++row) {
    const auto& [prompt, answer] = chats[row];
    std::ranges::copy(std::span(answer).first(answer.size() - 1),
                      std::ranges::copy(prompt, &inputs.at({row, 0})).out);
    std::ranges::copy(answer, &targets.at({row, std::ssize(prompt) - 1}));
  }
  WriteNpy("x.npy", inputs, DType::kI32);
  WriteNpy("y.npy", targets, DType::kI32);
  Train(2,
        "--set optimizer.type=adamw --set optimizer.lr=0.01 --set train.steps=80 "
        "--set train.micro_batch_size=1 --set train.eval_every_steps=80");
  EXPECT_THAT(Field("eval", "accuracy"), ElementsAre(1));
  for (const auto& [prompt, answer] : chats) {
    const std::string ids = absl::StrJoin(prompt, ",");
    EXPECT_EQ(Succeed("generate run --temperature 0 --prompt-ids " + ids),
              absl::StrCat(ids, ",", absl::StrJoin(answer, ","), "\n"));
  }
}

// Noise of any size, in which one of the three colours is the strongest.
void WriteTintedImage(const fs::path& path, size_t colour, std::mt19937_64& random) {
  png_image image = {.version = PNG_IMAGE_VERSION,
                     .width = static_cast<png_uint_32>(30 + random() % 40),
                     .height = static_cast<png_uint_32>(30 + random() % 40),
                     .format = PNG_FORMAT_RGB};
  std::vector<uint8_t> pixels(size_t{3} * image.width * image.height);
  for (size_t i = 0; i < pixels.size(); ++i)
    pixels[i] = random() % 60 + (i % 3 == colour ? 180 : 0);
  fs::create_directories(path.parent_path());
  ASSERT_TRUE(png_image_write_to_file(&image, path.c_str(), 0, pixels.data(), 0, nullptr));
}

TEST_F(Jobs, AResNetLearnsAnImageFolderAndItsBestWeightsPredict) {
  auto random = SeededRandom();
  Use("resnet18");
  const Strings classes = {"red", "green", "blue"};
  for (size_t colour = 0; colour < classes.size(); ++colour) {
    for (int i = 0; i < 20; ++i)
      WriteTintedImage(absl::StrCat("images/", classes[colour], "/", i, ".png"), colour, random);
    WriteTintedImage(absl::StrCat("new/", colour, ".png"), colour, random);
  }
  WriteText("job.yaml", R"(
data:
  train: {format: image_folder, path: images}
  eval: {split: 0.2}
  augment: {flip: true}
model: {pretrained: source}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.01}
schedule: {type: cosine}
train: {batch_size: 48, epochs: 60, eval_every_steps: 10}
checkpoint: {best: {metric: loss}}
)");
  const Result trained = Lockstep("train job.yaml --output run -n 2");
  ASSERT_EQ(trained.code, 0) << trained.err;
  EXPECT_THAT(trained.err, HasSubstr("has 5 classes and this job has 3"));
  const DataSpec data = Must(Load({}, "run/job.yaml")).job.data;
  EXPECT_THAT(data.image_size, ElementsAre(40, 40));
  EXPECT_THAT(data.image_statistics.value().mean, ElementsAre(0.5, 0.4, 0.3));

  fs::remove_all("source");
  const std::string best = " --set model.weights=run/best.safetensors";
  EXPECT_NEAR(Json::parse(Succeed("eval run -n 1 --json" + best))["loss"],
              std::ranges::min(Field("eval", "loss")), 1e-5);
  fs::remove_all("images");
  const Strings lines =
      absl::StrSplit(Succeed("predict run --inputs new" + best), '\n', absl::SkipEmpty());
  EXPECT_THAT(lines, ElementsAre(HasSubstr("id,prediction,probability,"), HasSubstr("0.png,red,"),
                                 HasSubstr("1.png,green,"), HasSubstr("2.png,blue,")));
}

}  // namespace
}  // namespace lockstep::test
