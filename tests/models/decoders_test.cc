// The forms in which the decoders' configs are published.

#include "absl/strings/str_replace.h"
#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

class Decoders : public Pretrained {
 protected:
  // Whether the fixture still gives transformers' logits after `changes` to its config.
  testing::AssertionResult MatchesAfter(const std::string& name, const char* changes,
                                        const Strings& settings = {}) const {
    Arrays expected = Use(name);
    EditConfig(Json::parse(changes));
    return Close(Logits(Must(Load(settings)).job, expected["inputs"]), expected["logits"], 1e-5);
  }
};

TEST_F(Decoders, ConfigsOfTransformers4MeanTheSame) {
  EXPECT_TRUE(MatchesAfter("llama3", R"({"rope_parameters": null, "rope_theta": 50,
      "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                       "high_freq_factor": 3, "original_max_position_embeddings": 24}})"));
  EXPECT_TRUE(MatchesAfter("qwen2", R"({"layer_types": null, "use_mrope": false})"));
  EXPECT_TRUE(MatchesAfter("smollm3", R"({"layer_types": null, "no_rope_layers": null})"));
  EXPECT_TRUE(MatchesAfter("gemma3", R"({"rope_parameters": null, "layer_types": null,
      "rope_theta": 200, "rope_local_base_freq": 20, "sliding_window_pattern": 2,
      "rope_scaling": {"type": "linear", "factor": 3}, "cache_implementation": "hybrid"})"));
}

TEST_F(Decoders, EachOptionChangesTheResult) {
  for (const auto& [name, changes] : std::vector<std::pair<std::string, const char*>>{
           {"llama3", R"({"rope_parameters": {"high_freq_factor": 4}})"},
           {"mistral", R"({"sliding_window": 6})"},
           {"qwen2", R"({"layer_types": null, "use_sliding_window": false})"},
           {"qwen3", R"({"rope_parameters": {"attention_factor": 1}})"},
           {"smollm3", R"({"no_rope_layers": [1, 1, 1]})"},
           {"gemma3", R"({"rope_parameters": {"sliding_attention": {"rope_theta": 200}}})"}}) {
    EXPECT_FALSE(MatchesAfter(name, changes)) << changes;
  }
}

TEST_F(Decoders, AJobMayWriteEitherFormOfTheRotarySettings) {
  const char* none = R"({"rope_parameters": null})";
  const std::string yarn =
      "factor: 2, beta_fast: 1.1, beta_slow: 0.3, original_max_position_embeddings: 16";
  EXPECT_TRUE(MatchesAfter(
      "qwen3", none, {"model.config={rope_theta: 50, rope_scaling: {type: yarn, " + yarn + "}}"}));
  EXPECT_TRUE(MatchesAfter(
      "qwen3", none,
      {"model.config.rope_parameters={rope_type: yarn, rope_theta: 50, " + yarn + "}"}));
  EXPECT_TRUE(MatchesAfter("mistral", R"({"rope_scaling": {"type": "linear", "factor": 2}})",
                           {"model.config.rope_parameters={rope_type: default}"}));
}

TEST_F(Decoders, MistralsWindowIs4096IfAbsentAndNoneIfNull) {
  Use("mistral");
  EditConfig({{"sliding_window", nullptr}});
  EXPECT_EQ(Must(Load()).job.model.config.GetInt("sliding_window"), 4096);
  Json config = Json::parse(ReadText("source/config.json"));
  config["sliding_window"] = nullptr;
  WriteText("source/config.json", config.dump());
  Train(1);
  EXPECT_FALSE(Must(Load({}, "run/job.yaml")).job.model.config.Has("sliding_window"));
  EXPECT_TRUE(Json::parse(ReadText("run/huggingface/config.json")).at("sliding_window").is_null());
}

TEST_F(Decoders, RunsAndExportsKeepEverySetting) {
  for (const char* name : {"llama3", "qwen2", "qwen3", "smollm3", "gemma3"}) {
    Use(name);
    const Attrs config = Must(Load()).job.model.config;
    Train(1);
    EXPECT_EQ(Must(Load({}, "run/job.yaml")).job.model.config.entries(), config.entries()) << name;
    EXPECT_EQ(Must(Load({"model.pretrained=run/huggingface"})).job.model.config.entries(),
              config.entries())
        << name;
  }
}

TEST_F(Decoders, AGemmaThatSeesImagesGivesItsLanguageModel) {
  Arrays expected = Use("gemma3");
  const Json config = {{"model_type", "gemma3"},
                       {"text_config", Json::parse(ReadText("source/config.json"))},
                       {"vision_config", {{"patch_size", 14}}},
                       {"image_token_index", 36},
                       {"eos_token_id", {2, 5}}};
  WriteText("source/config.json", config.dump());
  const Arrays weights = ParseArrays(ReadText("source/model.safetensors"));
  for (const char* prefix : {"language_model.model.", "model.language_model."}) {
    Arrays renamed = {{"vision_tower.patches.weight", Array::Filled({2}, 1)}};
    for (const auto& [name, array] : weights)
      renamed[absl::StrReplaceAll(name, {{"model.", prefix}})] = array;
    WriteWeights("source/model.safetensors", renamed);
    const Job job = Must(Load()).job;
    EXPECT_TRUE(Close(Logits(job, expected["inputs"]), expected["logits"], 1e-5));
    EXPECT_THAT(job.model.config.GetInts("eos_token_id"), ElementsAre(2, 5));
  }
  EditConfig({{"eos_token_id", nullptr}});
  WriteText("source/generation_config.json", R"({"eos_token_id": [2, 7]})");
  Train(1);
  EXPECT_EQ(Json::parse(ReadText("run/huggingface/generation_config.json"))["eos_token_id"],
            Json({2, 7}));
}

TEST_F(Decoders, SettingsThatDisagreeAreRefused) {
  const std::string set = "check job.yaml --set model.config.";
  Use("qwen2");
  ExpectRefusal(set + "num_hidden_layers=2", {"layer_types has 3 entries"});
  ExpectRefusal(set + "use_sliding_window=false", {"layer_types has sliding_attention"});
  ExpectRefusal(set + "head_dim=5", {"even number"});
  ExpectRefusal(set + "rope_scaling.factor=2", {"rope_scaling", "no rope_type"});
  ExpectRefusal(set + "rope_scaling={type:\tllama3,factor:\t2}", {"'low_freq_factor' is missing"});
  ExpectRefusal(set + "rope_scaling={type:\tlinear,factor:\t2,beta_fast:\t3}", {"'beta_fast'"});
}

}  // namespace
}  // namespace lockstep::test
