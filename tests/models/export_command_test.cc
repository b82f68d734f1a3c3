// `lockstep export`, and the merging of adapters.

#include "core/state/merged_weights.h"
#include "core/state/weights.h"
#include "core/state/weights_file.h"
#include "tests/models/adapters.h"
#include "tests/support/changes.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class ExportCommand : public Adapters {
 protected:
  Array LogitsOfFolder(const std::string& folder) const {
    return LogitsWith({"model.adapter=null", "model.pretrained=" + folder});
  }
  static Json ConfigIn(const std::string& folder) {
    return Json::parse(ReadText(folder + "/config.json"));
  }
};

TEST_F(ExportCommand, AMergedAdapterGivesPeftsLogits) {
  for (const std::string name : {"llama", "llama_layer", "gpt2"}) {
    const Array expected = UseAdapter(name)["logits"];
    const Result result = Lockstep("export job.yaml --output out/merged");
    ASSERT_EQ(result.code, 0) << result.err;
    EXPECT_THAT(result.err, HasSubstr("with the adapter in"));
    EXPECT_TRUE(Close(LogitsOfFolder("out/merged"), expected, 1e-5)) << name;
    EXPECT_EQ(ConfigIn("out/merged").at("tie_word_embeddings"), false);
  }
  EXPECT_EQ(
      ParseArrays(ReadText("out/merged/model.safetensors")).at("transformer.wte.weight").values,
      ParseArrays(ReadText("source/model.safetensors")).at("transformer.wte.weight").values);
  ExpectRefusal("export job.yaml", {"--output"});
}

// The widest weights take two pieces, which meet in the middle of a row and of a panel.
TEST_F(ExportCommand, MergingAgreesWithPlainLoopsAtOddSizes) {
  const ModelSpec spec = {
      .lora = LoraSpec{.r = 5, .lora_alpha = 7, .target_modules = {"all-linear", "lm_head"}},
      .family = "gpt2",
      .config = {
          {"vocab_size", 2101}, {"n_embd", 131}, {"n_head", 1}, {"n_layer", 1}, {"n_inner", 2011}}};
  const Model model = Must(BuildForward(Builtins(), spec, {1, 1}, {}));
  auto random = SeededRandom();
  Arrays given;
  for (const Variable& variable : model.variables)
    given[variable.name] = Array::Normal(variable.spec.shape, random);
  WriteWeights("w.safetensors", given);
  Must(SealIntoFile("merged.safetensors",
                    MergeAdapters(model, 1.4, Must(WeightsFile::Map("w.safetensors")).tensors)));
  EXPECT_OK(Must(WeightsFile::Map("merged.safetensors")).Verify());

  Arrays expected = given;
  expected["lm_head.weight"] = given.at("transformer.wte.weight");
  for (const std::string& module : model.adapted) {
    const Array a = expected.extract(module + ".lora_A.weight").mapped();
    const Array b = expected.extract(module + ".lora_B.weight").mapped();
    const int64_t ins = a.shape[1];
    const int64_t outs = b.shape[0];
    double* weight = expected.at(module + ".weight").values.data();
    const bool is_head = module == "lm_head";
    for (int64_t out = 0; out < outs; ++out) {
      for (int64_t in = 0; in < ins; ++in) {
        for (int64_t k = 0; k < 5; ++k) {
          weight[is_head ? out * ins + in : in * outs + out] +=
              1.4 * b.values[out * 5 + k] * a.values[k * ins + in];
        }
      }
    }
  }
  EXPECT_TRUE(Close(ParseArrays(ReadText("merged.safetensors")), expected, 1e-5));
}

TEST_F(ExportCommand, ARunNeedsNothingButItsFolder) {
  UseAdapter("llama");
  WriteText("source/tokenizer.json", "the tokenizer");
  WriteText("source/chat_template.jinja", "the template");
  WriteText("source/generation_config.json", R"({"top_p": 0.5})");
  Train(1, "--set checkpoint.every_steps=1");
  const std::string early = "run/checkpoints/step-00000001/model.safetensors";
  const Array last = LogitsWith({"model.weights=run/model.safetensors"});
  const Array first = LogitsWith({"model.weights=" + early});
  for (const char* input : {"source", "peft", "x.npy", "y.npy"}) fs::remove_all(input);
  SetVariable("LOCKSTEP_PYTHON", "/nonexistent");

  const Result result = Lockstep("export run");
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_THAT(result.err, HasSubstr("the run's last weights"));
  EXPECT_THAT(result.out,
              HasSubstr("run/huggingface for from_pretrained, with the adapter merged"));
  EXPECT_TRUE(Close(LogitsOfFolder("run/huggingface"), last, 1e-5));
  EXPECT_EQ(ReadText("run/huggingface/tokenizer.json"), "the tokenizer");
  EXPECT_EQ(ReadText("run/huggingface/chat_template.jinja"), "the template");
  EXPECT_EQ(Json::parse(ReadText("run/huggingface/generation_config.json"))["top_p"], 0.5);

  Succeed("export run --output early --weights " + early);
  EXPECT_TRUE(Close(LogitsOfFolder("early"), first, 1e-5));
  EXPECT_FALSE(Close(first, last, 1e-4));
  Succeed("export run --output half --dtype bf16");
  for (const auto& [name, source] : Must(WeightsFile::Map("half/model.safetensors")).tensors)
    EXPECT_EQ(source.spec.dtype, DType::kBF16) << name;
  EXPECT_THAT(ConfigIn("half").dump(), HasSubstr(R"(dtype":"bfloat16")"));
  EXPECT_TRUE(Close(ParseArrays(ReadText("half/model.safetensors")),
                    ParseArrays(ReadText("run/huggingface/model.safetensors")), 0x1p-8));
}

TEST_F(ExportCommand, OfAWholeModelItIsTheRunsOwnExport) {
  for (const char* name : {"gpt2", "resnet18"}) {
    Use(name);
    Train(1);
    const auto own = FolderContents("run/huggingface");
    fs::remove_all("run/huggingface");
    fs::remove("x.npy");
    Succeed("export run");
    EXPECT_TRUE(FolderContents("run/huggingface") == own) << name;
    Succeed("export run --output copy");
    EXPECT_TRUE(ReadText("copy/model.safetensors") == ReadText("run/model.safetensors")) << name;
  }
  EXPECT_FALSE(fs::exists("copy/generation_config.json"));
  WriteClassifier(8);
  Train(1);
  EXPECT_THAT(Succeed("export run"), HasSubstr("state_dict.safetensors for load_state_dict"));
}

TEST_F(ExportCommand, ACustomOneLeavesTheRunsEndTokensAlone) {
  Use("gpt2");
  WriteText("source/generation_config.json", R"({"eos_token_id": [2, 7]})");
  Train(1);
  Succeed("export run --set model.config.eos_token_id=5");
  Succeed("export run");
  EXPECT_EQ(Json::parse(ReadText("run/huggingface/generation_config.json"))["eos_token_id"],
            Json({2, 7}));
}

TEST_F(ExportCommand, ACustomOneStaysUntilTheRunGoesOnAndRestoresNothing) {
  Use("gpt2");
  Train(1, "--set checkpoint.best.metric=loss");
  Succeed("export run --dtype bf16");
  const std::string exported = "run/huggingface/model.safetensors";
  const std::string half = ReadText(exported);
  Succeed("train run --resume");
  EXPECT_TRUE(ReadText(exported) == half);
  WriteText(exported, half.substr(0, 20));
  ExpectRefusal("check job.yaml --set model.pretrained=run/huggingface", {"is damaged"});
  WriteText(exported, half);
  Succeed("train run --resume -n 1 --set train.steps=4");
  EXPECT_TRUE(ReadText(exported) == ReadText("run/best.safetensors"));
  EXPECT_THAT(ConfigIn("run/huggingface").dump(), Not(HasSubstr("bfloat16")));
}

TEST_F(ExportCommand, ItDestroysNothingThatItDidNotWrite) {
  UseAdapter("llama");
  WriteText("source/tokenizer.json", "the tokenizer");
  Train(1);
  fs::copy("source", "other");
  fs::create_directory("mine");
  WriteText("mine/tokenizer.json", "my own");
  const auto before = FolderContents(".");
  for (const auto& [folder, words] :
       std::map<std::string, std::string>{{"source", "the job reads"},
                                          {"other", "no run wrote"},
                                          {"mine", "tokenizer.json"},
                                          {"run", "run's own files"},
                                          {"run/adapter", "holds an adapter"},
                                          {"run/checkpoints/step-00000003", "run's own files"},
                                          {"x.npy", "cannot create"}}) {
    ExpectRefusal("export run --output " + folder, {words});
  }
  for (const auto& [path, contents] : before) {
    if (fs::is_regular_file(path)) {
      EXPECT_TRUE(ReadText(path) == contents) << path;
    }
  }

  Succeed("export run");
  for (const std::string text : {"one", "two"}) {
    WriteText("run/huggingface/model.safetensors", text);
    WriteText("run/huggingface/tokenizer.json", text);
    fs::remove("run/huggingface/.lockstep-checksums");
    Succeed("export run");
  }
  for (const std::string name : {"model.safetensors", "tokenizer.json"}) {
    EXPECT_EQ(ReadText("run/huggingface/" + name + ".damaged"), "one");
    EXPECT_EQ(ReadText("run/huggingface/" + name + ".2.damaged"), "two");
  }
  EXPECT_THAT(Lockstep("train run --resume -n 1 --set train.steps=4").err,
              HasSubstr("huggingface still has the weights from before"));
}

}  // namespace
}  // namespace lockstep::test
