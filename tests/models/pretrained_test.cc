// Reading Hugging Face folders, and writing them.

#include "tests/models/pretrained.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/model/model_family.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

// gpt2 is float32, the ResNets are float16, and the others are bfloat16. llama is in two shards.
class Family : public Pretrained, public testing::WithParamInterface<std::string> {};
INSTANTIATE_TEST_SUITE_P(Each, Family,
                         testing::Values("gpt2", "llama", "llama3", "mistral", "qwen2", "qwen3",
                                         "smollm3", "gemma3", "resnet18", "resnet50"),
                         [](const auto& info) { return info.param; });

TEST_P(Family, MatchesPyTorchInOutputsAndFineTuning) {
  Arrays expected = Use(GetParam());
  EXPECT_TRUE(Close(Logits(Must(Load()).job, expected["inputs"]), expected["logits"], 1e-5));
  Train(2, "--set train.reproducible=true");
  // Rounding can tip a ReLU, which has moved ResNet-50's third loss by 4e-4.
  const double tolerance = GetParam().starts_with("resnet") ? 2e-3 : 1e-4;
  EXPECT_THAT(Field("step", "loss"), Pointwise(DoubleNear(tolerance), expected["losses"].values));
}

TEST_P(Family, MatchesPyTorchInAGpusLowerPrecisions) {
  if (DeviceUnderTest() == "cpu") GTEST_SKIP() << "this needs a GPU";
  const std::vector<double> expected = Use(GetParam())["losses"].values;
  // Batch norm over so few values magnifies each rounding, and more so with depth.
  const double tolerance = GetParam() == "resnet50" ? 0.15 : GetParam() == "resnet18" ? 0.02 : 2e-3;
  for (const char* precision : {"tf32", "bf16"}) {
    Train(1, absl::StrCat("--set train.precision=", precision));
    EXPECT_THAT(Field("step", "loss"), Pointwise(DoubleNear(tolerance), expected)) << precision;
  }
}

TEST_F(Pretrained, TheExportHasTheSourcesNamesAndTokenizerAndIsItselfASource) {
  const Array inputs = Use("gpt2")["inputs"];
  WriteText("source/tokenizer.json", "the tokenizer");
  WriteText("source/README.md", "about the source");
  const Arrays weights = Train(1);
  EXPECT_TRUE(Close(weights, ParseArrays(ReadText("source/model.safetensors")), 0.1));
  EXPECT_TRUE(ReadText("run/huggingface/model.safetensors") == ReadText("run/model.safetensors"));
  EXPECT_EQ(ReadText("run/huggingface/tokenizer.json"), "the tokenizer");
  EXPECT_FALSE(fs::exists("run/huggingface/README.md"));
  const Json source = Json::parse(ReadText("source/config.json"));
  const Json exported = Json::parse(ReadText("run/huggingface/config.json"));
  for (const auto& [key, value] : exported.items())
    EXPECT_EQ(value, source.value(key, value)) << key;
  EXPECT_TRUE(Close(Logits(Must(Load({"model.pretrained=run/huggingface"})).job, inputs),
                    Logits(Must(Load({"model.weights=run/model.safetensors"})).job, inputs), 0));
}

TEST_F(Pretrained, OverwritingRemovesOnlyOurOwnExport) {
  Use("gpt2");
  Train(1);
  WriteText("run/huggingface/vocab.json", "mine");
  ExpectRefusal("train job.yaml --output run --overwrite --set model.pretrained=run/huggingface",
                {"which this run would remove"});
  WriteClassifier(8);
  Train(1);
  EXPECT_THAT(FolderContents("run/huggingface"),
              ElementsAre(testing::Key("run/huggingface/vocab.json")));

  WriteText("run/huggingface/config.json", "{}");
  Use("gpt2");
  const Result result = Lockstep("train job.yaml --output run --overwrite -n 1");
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.err, HasSubstr("a model that no run wrote"));
  EXPECT_EQ(ReadText("run/huggingface/config.json"), "{}");
}

TEST_F(Pretrained, ARunFolderNoLongerNeedsItsSource) {
  Use("llama");
  WriteText("source/tokenizer.json", "the tokenizer");
  WriteText("source/generation_config.json", R"({"top_p": 0.5})");
  Train(2, "--set train.reproducible=true");
  Succeed("train job.yaml --output whole -n 1 --set train.reproducible=true --set train.steps=5");
  fs::remove_all("source");
  EXPECT_THAT(Succeed("eval run -n 1"), HasSubstr("loss"));
  fs::remove_all("run/huggingface");
  const Result resumed = Lockstep("train run --resume -n 2 --set train.steps=5");
  ASSERT_EQ(resumed.code, 0) << resumed.err;
  EXPECT_EQ(Json::parse(ReadText("run/huggingface/generation_config.json"))["top_p"], 0.5);
  EXPECT_EQ(ReadText("run/huggingface/tokenizer.json"), "the tokenizer");
  EXPECT_TRUE(ReadText("run/huggingface/model.safetensors") == ReadText("whole/model.safetensors"));

  // A version 1 run has no copy of those settings.
  fs::remove("run/generation_config.json");
  fs::remove_all("run/huggingface");
  EXPECT_THAT(Lockstep("train run --resume -n 1 --set train.steps=5").err,
              HasSubstr("lacks any generation_config.json"));
}

TEST_F(Pretrained, ARunResumesFromASourceThatHasMovedAndMendsAStaleExport) {
  Use("gpt2");
  Train(1);
  fs::rename("source", "moved");
  const std::string resume =
      "train job.yaml --output run --resume -n 1 --set model.pretrained=moved --set train.steps=5";
  Succeed(resume);
  WriteText("run/huggingface/model.safetensors", "stale");
  Succeed(resume);
  EXPECT_TRUE(ReadText("run/huggingface/model.safetensors") == ReadText("run/model.safetensors"));
}

TEST_F(Pretrained, Gpt2FilesMayLackThePrefixAndHoldMasksAndTheTiedHead) {
  Arrays expected = Use("gpt2");
  Arrays old;
  for (const auto& [name, array] : ParseArrays(ReadText("source/model.safetensors"))) {
    old[absl::StrReplaceAll(name, {{"transformer.", ""}})] = array;
  }
  old["h.0.attn.bias"] = old["h.1.attn.masked_bias"] = Array::Filled({1}, 1);
  old["lm_head.weight"] = old["wte.weight"];
  WriteWeights("source/model.safetensors", old);
  EXPECT_TRUE(Close(Logits(Must(Load()).job, expected["inputs"]), expected["logits"], 1e-5));
  old["lm_head.weight"].values[5] += 1;
  WriteWeights("source/model.safetensors", old);
  ExpectRefusal("check job.yaml", {"'lm_head.weight' and 'transformer.wte.weight' differ"});
}

TEST_F(Pretrained, ANewClassCountReplacesOnlyTheHeadAndSaysSo) {
  Use("resnet18");
  const Result result = Lockstep(
      "train job.yaml --output run -n 1 --set model.config.num_classes=7 --set "
      "model.freeze=[conv1.*,bn1.*,layer*]");
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_TRUE(Mentions(result.err, {"has 5 classes and this job has 7", "'fc' is replaced"}));
  Arrays weights = ParseArrays(ReadText("run/model.safetensors"));
  EXPECT_THAT(weights["fc.weight"].shape, ElementsAre(7, 16));
  Arrays source = ParseArrays(ReadText("source/model.safetensors"));
  for (const char* name : {"fc.weight", "fc.bias"}) source[name] = weights[name];
  EXPECT_TRUE(Close(weights, source, 0));
  ExpectRefusal("eval job.yaml --set model.config.num_classes=7", {"train the model before"});
  EXPECT_THAT(Lockstep("train run --output again -n 1 --set model.config.num_classes=9").err,
              HasSubstr("has 7 classes and this job has 9"));
}

TEST_F(Pretrained, AnyOtherMismatchIsRefusedByName) {
  Use("llama");
  const std::string set = "check job.yaml --set model.config.";
  ExpectRefusal(set + "hidden_size=20",
                {"source", "'model.embed_tokens.weight' is bfloat16 [37, 16]"});
  ExpectRefusal(set + "num_hidden_layers=1", {"the model has no model.layers.1."});
  ExpectRefusal(set + "mlp_bias=true", {"it lacks model.layers.0.mlp.gate_proj.bias"});
  ExpectRefusal(set + "max_position_embeddings=8",
                {"11 positions", "max_position_embeddings is 8"});
  fs::remove("source/model-00002-of-00002.safetensors");
  ExpectRefusal("check job.yaml", {"model-00002-of-00002.safetensors does not exist"});
  WriteText("source/model.safetensors.index.json", R"({"weight_map": {"a": "../x.npy"}})");
  ExpectRefusal("check job.yaml", {"index.json", "names no file of this folder"});
  fs::rename("source/model.safetensors.index.json", "source/pytorch_model.bin");
  ExpectRefusal("check job.yaml", {"pytorch_model.bin is a pickle"});
  WriteText("source/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  ExpectRefusal("check job.yaml", {"git lfs pull"});
}

TEST_F(Pretrained, OptionsThatAreNotImplementedAreRefusedByName) {
  for (const auto& [model, changes, part] : std::vector<std::array<std::string, 3>>{
           {"llama", R"({"rope_scaling": {"type": "dynamic", "factor": 8}})", "'rope_type'"},
           {"llama", R"({"rope_parameters": {"rope_type": "longrope"}})", "'rope_type'"},
           {"llama", R"({"rope_parameters": {"partial_rotary_factor": 0.5}})",
            "'partial_rotary_factor'"},
           {"qwen3", R"({"is_causal": false})", "'is_causal'"},
           {"qwen3", R"({"rope_parameters": {"mscale": 0.7}})", "'mscale'"},
           {"mistral", R"({"layer_types": ["full_attention"]})", "'layer_types'"},
           {"gemma3", R"({"attn_logit_softcapping": 50})", "'attn_logit_softcapping'"},
           {"gemma3", R"({"use_bidirectional_attention": true})", "'use_bidirectional_attention'"},
           {"gemma3", R"({"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}})",
            "'rope_parameters'"},
           {"llama", R"({"quantization_config": {"bits": 4}})", "'quantization_config'"},
           {"llama", R"({"sliding_window": 64})", "set model.config.sliding_window to null"},
           {"llama", R"({"hidden_act": "relu2"})", "'hidden_act'"},
           {"llama", R"({"model_type": "mixtral"})", "'mixtral' is not implemented"},
           {"llama", R"({"model_type": "resnet"})", "timm's"},
           {"llama", R"({"model_type": null})", "no 'model_type'"},
           {"gpt2", R"({"scale_attn_weights": false})", "'scale_attn_weights'"},
           {"gpt2", R"({"add_cross_attention": true})", "'add_cross_attention'"}}) {
    Use(model);
    EditConfig(Json::parse(changes));
    EXPECT_TRUE(FailsWith(Load().status(), {"source/config.json", part}));
  }
}

TEST_F(Pretrained, TheJobsSettingsLieOverTheSources) {
  Use("llama");
  EditConfig({{"sliding_window", 64}, {"some_switch", false}});
  const JobFile file = Must(
      Load({"model.config={sliding_window: null, pad_token_id: null, attention_dropout: 0.5}"}));
  WriteText("resolved.yaml", FormatYaml(file.resolved));
  for (const Job& job : {file.job, Must(Load({}, "resolved.yaml")).job}) {
    EXPECT_EQ(job.model.config.GetFloat("attention_dropout"), 0.5);
    EXPECT_EQ(job.model.config.GetFloat("rope_theta"), 50);
    EXPECT_FALSE(job.model.config.Has("pad_token_id"));
  }
  Use("llama");
  EXPECT_TRUE(FailsWith(Load({"model.config.rope_thete=1"}).status(),
                        {"--set", "did you mean 'rope_theta'"}));
  EXPECT_TRUE(FailsWith(Load({"model.type=gpt2"}).status(), {"holds a llama"}));
  EXPECT_TRUE(FailsWith(Load({"model.layers=[{type: relu}]"}).status(),
                        {"both 'layers' and 'pretrained'"}));
  EXPECT_TRUE(
      FailsWith(Load({"model.pretrained=./gpt2"}).status(), {"is not a folder", "OWNER/MODEL"}));
}

TEST_F(Pretrained, DamagedConfigsAndIndexesGiveAMessageOrAJob) {
  auto random = SeededRandom();
  const Json values =
      Json::parse(R"([-1, 0, 1e99, 0.5, "x", "", true, [], [[1]], [1, 2, "a"], {"a": {}}])");
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    Use(round % 3 == 0    ? "resnet18"
        : round % 6 == 1  ? "gemma3"
        : round % 12 == 4 ? "qwen3"
                          : "llama");
    const std::string path =
        round % 3 == 2 ? "source/model.safetensors.index.json" : "source/config.json";
    Json json = Json::parse(ReadText(path));
    Json* place = &json;
    while (place->is_structured() && random() % 8 > 0)
      place = &*std::next(place->begin(), static_cast<int>(random() % place->size()));
    *place = values[random() % values.size()];
    WriteText(path, json.dump().substr(0, round % 10 == 0 ? random() % 100 : std::string::npos));
    const absl::StatusOr<JobFile> file = Load();
    InputFiles files;
    const absl::Status status =
        file.ok() ? JobPlan::Create(Builtins(), file->job, {}, files).status() : file.status();
    EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
    refused += status.ok() ? 0 : 1;
  }
  EXPECT_GT(refused, 150);
}

TEST_F(Pretrained, TheManualNamesEveryFamilyAndSetting) {
  const std::string manual = ReadText(start_folder_ / "docs/models.md");
  for (const std::string& name : Builtins().Names<FamilyDef>()) {
    EXPECT_THAT(manual, HasSubstr("`" + name + "`"));
    for (const Param& param : Must(Builtins().Find<FamilyDef>(name))->params) {
      for (const std::string_view key : absl::StrSplit(param.name, '.'))
        EXPECT_TRUE(manual.find(absl::StrCat("`", key, "`")) != std::string::npos) << param.name;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
