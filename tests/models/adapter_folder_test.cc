// PEFT's folder, in and out, and the job's keys for LoRA.

#include "tests/models/adapters.h"
#include "tests/support/changes.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

// llama is bfloat16, llama_layer adapts one layer, and gpt2 is float16 with rsLoRA, a regular
// expression and the tied head.
class PeftFolder : public Adapters, public testing::WithParamInterface<std::string> {};
INSTANTIATE_TEST_SUITE_P(Each, PeftFolder, testing::Values("llama", "llama_layer", "gpt2"),
                         [](const auto& info) { return info.param; });

TEST_P(PeftFolder, GivesPeftsLogitsAndLossesAndComesBackInItsForm) {
  Arrays expected = UseAdapter(GetParam());
  EXPECT_TRUE(Close(LogitsWith({}), expected["logits"], 1e-5));
  EXPECT_FALSE(Close(LogitsWith({"model.adapter=null"}), expected["logits"], 1e-2));
  Train(2);
  EXPECT_THAT(Field("step", "loss"), Pointwise(DoubleNear(1e-4), expected["losses"].values));
  EXPECT_FALSE(fs::exists("run/huggingface"));

  Arrays theirs = ParseArrays(ReadText("peft/adapter_model.safetensors"));
  theirs.erase("base_model.model.lm_head.base_layer.weight");
  const Arrays ours = ParseArrays(ReadText("run/adapter/adapter_model.safetensors"));
  EXPECT_TRUE(Close(ours, theirs, 0.05));
  EXPECT_FALSE(Close(ours, theirs, 1e-5));
  const Json config = Json::parse(ReadText("run/adapter/adapter_config.json"));
  const Json source = Json::parse(ReadText("peft/adapter_config.json"));
  for (const char* key : {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "bias"})
    EXPECT_EQ(config.at(key), source.at(key)) << key;
  EXPECT_EQ(config.at("fan_in_fan_out"), GetParam() == "gpt2");
  EXPECT_EQ(config.at("base_model_name_or_path"), fs::absolute("source").string());
  EXPECT_TRUE(Close(LogitsWith({"model.adapter=run/adapter"}),
                    LogitsWith({"model.weights=run/model.safetensors"}), 0));
}

TEST_F(Adapters, NameTheBaseThatTheirRunBeganFrom) {
  UseAdapter("llama");
  Train(1);
  fs::copy("source", "other");
  Succeed(
      "train job.yaml --output run --resume -n 1 --set model.pretrained=other --set train.steps=4");
  Succeed("train run --output next -n 1");
  fs::remove_all("run");
  Succeed("train next --resume -n 1 --set train.steps=5");
  EXPECT_EQ(Json::parse(ReadText("next/adapter/adapter_config.json")).at("base_model_name_or_path"),
            fs::absolute("source").string());
}

TEST_F(Adapters, AModelsOwnLayersMayHaveTheirNames) {
  auto random = SeededRandom();
  WriteJob(Array::Normal({8, 4}, random), Array::Below({8}, 3, random), R"(
model:
  layers:
    - {type: linear, name: fc.lora_A, out_features: 2, bias: false}
    - {type: linear, name: fc.lora_B, out_features: 3, bias: false}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 8, steps: 1}
)");
  Train(1);
  EXPECT_THAT(Succeed("eval run -n 1"), HasSubstr("loss"));
}

TEST_F(Adapters, TheJobRecordsPeftsDefaults) {
  Use("llama");
  const Array plain = Logits(Must(Load()).job, Array::Filled({2, 5}, 7));
  const JobFile file = Must(Load({"model.lora={}"}));
  EXPECT_TRUE(Mentions(FormatYaml(file.resolved), {"r: 8", "lora_alpha: 8.0", "lora_dropout: 0.0",
                                                   "use_rslora: false", "q_proj", "v_proj"}));
  EXPECT_TRUE(Close(Logits(file.job, Array::Filled({2, 5}, 7)), plain, 1e-6));
  for (const auto& [setting, words] :
       std::map<std::string, Strings>{{"model.lora=true", {"{r: 16}"}},
                                      {"model.lora.r=0", {"'r' must be"}},
                                      {"model.lora.alpha=2", {"unknown key 'alpha' in model.lora"}},
                                      {"model.lora.bias=all", {"'bias' must be"}},
                                      {"model.lora.target_modules=[]", {"is empty"}}}) {
    EXPECT_TRUE(FailsWith(Load({setting}).status(), words)) << setting;
  }
}

TEST_F(Adapters, OptionsThatChangeTheComputationAreRefused) {
  for (const Json& change : Json::parse(R"([
           {"peft_type": "IA3"}, {"use_dora": true}, {"bias": "all"}, {"lora_bias": true},
           {"rank_pattern": {"q_proj": 3}}, {"alpha_pattern": {"q_proj": 1}},
           {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"},
           {"layer_replication": [[0, 1]]}, {"trainable_token_indices": [0]},
           {"target_parameters": ["a"]}, {"alora_invocation_tokens": [1]}, {"use_qalora": true},
           {"velora_config": {}}, {"from_the_future": 0}, {"r": 2.5}])")) {
    UseAdapter("llama");
    EditAdapterConfig(change);
    EXPECT_TRUE(FailsWith(Load().status(), {"adapter_config.json", change.begin().key()}))
        << change;
  }
  for (const Json& change : Json::parse(R"([
           {"exclude_modules": ["up_proj"]}, {"exclude_modules": ".*mlp.*"},
           {"layers_to_transform": [0]}, {"layers_pattern": "h"}, {"target_modules": "v_proj"}])")) {
    UseAdapter("llama_layer");
    EditAdapterConfig(change);
    EXPECT_TRUE(FailsWith(Load().status(), {"leaves out model.layers.1."})) << change;
  }
  EditAdapterConfig({{"target_modules", "(v_proj"}});
  EXPECT_TRUE(FailsWith(Load().status(), {"regular expression"}));
  EditAdapterConfig({{"target_modules", {1, 2}}});
  EXPECT_TRUE(FailsWith(Load().status(), {"list of strings"}));
}

TEST_F(Adapters, AHandWrittenConfigIsEnough) {
  const Array expected = UseAdapter("llama")["logits"];
  WriteText("peft/adapter_config.json",
            R"({"peft_type": "LORA", "r": 3, "lora_alpha": 5, "target_modules": "all-linear"})");
  EXPECT_TRUE(Close(LogitsWith({}), expected, 1e-5));
}

TEST_F(Adapters, LoraMustAgreeWithTheFolder) {
  const Array expected = UseAdapter("llama")["logits"];
  EXPECT_TRUE(
      Close(LogitsWith({"model.lora={r: 3, lora_dropout: 0.1, target_modules: all-linear}"}),
            expected, 1e-5));
  EXPECT_TRUE(FailsWith(Load({"model.lora={r: 4, lora_alpha: 6}"}).status(),
                        {"r is 4 here but 3 there", "lora_alpha is 6 here but 5.0 there"}));
  const std::string check = "check job.yaml --set model.lora.target_modules=";
  ExpectRefusal(check + "q_proj", {"trained adapters for", "mlp.down_proj", "leaves out"});
  ExpectRefusal(check + "[all-linear,lm_head]", {"no adapters for lm_head"});
}

TEST_F(Adapters, WrongFilesAndPlacesAreNamedWithTheFix) {
  UseAdapter("gpt2");
  const std::string check = "check job.yaml --set model.";
  ExpectRefusal(check + "pretrained=peft", {"only an adapter", "fixtures/gpt2"});
  ExpectRefusal(check + "pretrained=null", {"only an adapter", "set 'pretrained'"});
  ExpectRefusal(check + "weights=peft/adapter_model.safetensors", {"model.adapter"});
  ExpectRefusal(check + "adapter=source", {"no adapter_config.json"});
  ExpectRefusal(check + "config.vocab_size=40", {"LoRA freezes", "37 tokens"});

  const std::string path = "peft/adapter_model.safetensors";
  const Arrays whole = ParseArrays(ReadText(path));
  const auto refuse = [&](const std::function<void(Arrays&)>& change, const Strings& words) {
    Arrays tensors = whole;
    change(tensors);
    WriteWeights(path, tensors);
    ExpectRefusal("check job.yaml", words);
  };
  const std::string head = "base_model.model.lm_head.";
  refuse([&](Arrays& all) { all.at(head + "base_layer.weight").values[3] += 1; },
         {"replaces the base model's", "merge_and_unload"});
  refuse([&](Arrays& all) { all.erase(head + "lora_B.weight"); }, {"lacks lm_head.lora_B"});
  refuse([&](Arrays& all) { all.at(head + "lora_A.weight").values[0] = NAN; }, {path, "NaN"});
  refuse([&](Arrays& all) { all[head + "lora_magnitude_vector"] = Array::Filled({37}, 1); },
         {"lora_magnitude_vector"});
  WriteText(path, "version https://git-lfs");
  ExpectRefusal("check job.yaml", {path, "git lfs pull"});
  fs::rename(path, "peft/adapter_model.bin");
  ExpectRefusal("check job.yaml", {"pickle", "safe_serialization=True"});
}

TEST_F(Adapters, TheRunsFolderHoldsItsBestWeightsAndEachRestoresTheOther) {
  UseAdapter("llama");
  Train(1,
        "--set checkpoint.best.metric=loss --set optimizer.maximize=true "
        "--set train.eval_every_steps=1 --set checkpoint.keep=1");
  const std::string exported = "run/adapter/adapter_model.safetensors";
  const Array best = LogitsWith({"model.weights=run/best.safetensors"});
  EXPECT_TRUE(Close(LogitsWith({"model.adapter=run/adapter"}), best, 0));
  EXPECT_FALSE(Close(LogitsWith({"model.weights=run/model.safetensors"}), best, 1e-5));
  for (const auto& [file, command] : std::map<std::string, std::string>{
           {"run/best.safetensors", "eval run -n 1"},
           {exported, "check job.yaml --set model.adapter=run/adapter"}}) {
    const std::string whole = FlipLastByte(file);
    Succeed(command);
    EXPECT_TRUE(ReadText(file) == whole) << file;
    WriteText(file, whole.substr(0, 20));
    Succeed(command);
    EXPECT_TRUE(ReadText(file) == whole) << file;
  }
}

TEST_F(Adapters, AResumeMendsTheFolderAndNothingOfTheUsersIsLost) {
  UseAdapter("llama");
  EXPECT_THAT(Succeed("train job.yaml --output run -n 1"), HasSubstr("`lockstep export run`"));
  const auto whole = FolderContents("run/adapter");
  fs::remove_all("run/adapter");
  Succeed("train run --resume");
  EXPECT_TRUE(FolderContents("run/adapter") == whole);
  EXPECT_EQ(Succeed("train run --resume"), "");

  WriteText("run/adapter/adapter_config.json", ReadText("peft/adapter_config.json"));
  const std::string own = " --set model.adapter=run/adapter";
  ExpectRefusal("check job.yaml" + own, {"adapter_config.json has changed"});
  WriteText("run/adapter/adapter_model.safetensors", ReadText("peft/adapter_model.safetensors"));
  Succeed("train run --resume");
  for (const std::string name : {"adapter_config.json", "adapter_model.safetensors"}) {
    EXPECT_TRUE(ReadText("run/adapter/" + name) == whole.at("run/adapter/" + name));
    EXPECT_TRUE(ReadText("run/adapter/" + name + ".damaged") == ReadText("peft/" + name));
  }

  ExpectRefusal("train job.yaml --output run --overwrite" + own, {"which this run would remove"});
  Train(1, "--set model.adapter=null");
  EXPECT_EQ(FolderContents("run/adapter").size(), 2);
  for (const fs::path& file : fs::directory_iterator("run/checkpoints"))
    EXPECT_THAT(file.string(), Not(HasSubstr("frozen")));

  fs::copy("peft", "run/adapter");
  const auto mine = FolderContents("run/adapter");
  const Result result = Lockstep("train job.yaml --output run --overwrite -n 1");
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.err, HasSubstr("a model that no run wrote"));
  EXPECT_TRUE(FolderContents("run/adapter") == mine);
}

TEST_F(Adapters, ThoseThatFreezeMatchesAreStillExported) {
  UseAdapter("llama");
  Train(1, "--set model.freeze=[model.layers.0.*]");
  EXPECT_EQ(ParseArrays(ReadText("run/model.safetensors")).size(), 14);
  EXPECT_TRUE(Close(LogitsWith({"model.adapter=run/adapter"}),
                    LogitsWith({"model.weights=run/model.safetensors"}), 0));
}

}  // namespace
}  // namespace lockstep::test
