// Llama and its relatives, with the settings and defaults of transformers' configs.

#include "ops/models/decoder.h"

namespace lockstep {
namespace {

using enum ParamType;

constexpr Bounds kTheta = {.min = 1, .max = 1e30};

// The defaults of the settings that all these families have.
struct DecoderDefaults {
  int64_t vocab_size;
  int64_t hidden_size = 4096;
  int64_t intermediate_size;
  int64_t num_hidden_layers = 32;
  int64_t num_attention_heads = 32;
  std::optional<int64_t> num_key_value_heads;
  std::optional<int64_t> head_dim;
  Param activation = ActivationParam("hidden_act", "silu");
  int64_t max_position_embeddings;
  double rope_theta = 1e4;
  bool tie_word_embeddings = false;
};

Params DecoderParams(const DecoderDefaults& d, const Params& own) {
  Params params = {{"vocab_size", kInt, d.vocab_size, kSize},
                   {"hidden_size", kInt, d.hidden_size, kSize},
                   {"intermediate_size", kInt, d.intermediate_size, kSize},
                   {"num_hidden_layers", kInt, d.num_hidden_layers, kBlockCount},
                   {"num_attention_heads", kInt, d.num_attention_heads, kSize},
                   {"num_key_value_heads", kInt, d.num_key_value_heads, kSize},
                   {"head_dim", kInt, d.head_dim, kSize},
                   d.activation,
                   {"max_position_embeddings", kInt, d.max_position_embeddings, kSize},
                   {"rms_norm_eps", kFloat, 1e-6, kPositive},
                   {"rope_theta", kFloat, d.rope_theta, kTheta},
                   {"attention_dropout", kFloat, 0.0, kZeroToOne},
                   Flag("tie_word_embeddings", d.tie_word_embeddings)};
  params.insert(params.end(), own.begin(), own.end());
  return params;
}

FamilyDef Llama() {
  const DecoderDefaults defaults = {
      .vocab_size = 32000, .intermediate_size = 11008, .max_position_embeddings = 2048};
  return Decoder(
      {.params = DecoderParams(defaults, {Flag("attention_bias", false), Flag("mlp_bias", false)}),
       .ignored = {"is_llama_config"},
       .architecture = "LlamaForCausalLM"},
      {});
}

FamilyDef Mistral() {
  const DecoderDefaults defaults = {.vocab_size = 32000,
                                    .intermediate_size = 14336,
                                    .num_key_value_heads = 8,
                                    .max_position_embeddings = 131072};
  return Decoder({.params = DecoderParams(defaults, {Optional("sliding_window", kInt, kSize)}),
                  .published_defaults = {{"sliding_window", 4096}},
                  .architecture = "MistralForCausalLM"},
                 {.slides = [](const Attrs&, int64_t) { return true; }});
}

FamilyDef Qwen(int generation) {
  const bool is_third = generation == 3;
  const DecoderDefaults defaults = {.vocab_size = 151936,
                                    .intermediate_size = 22016,
                                    .num_key_value_heads = 32,
                                    .head_dim = is_third ? std::optional(128) : std::nullopt,
                                    .max_position_embeddings = 32768};
  Params own = {Flag("use_sliding_window", false),
                Optional("sliding_window", kInt, kSize),
                {"max_window_layers", kInt, 28, kSizeOrZero},
                Optional("layer_types", kStrings)};
  if (is_third) own.push_back(Flag("attention_bias", false));
  const auto slides = [](const Attrs& config, int64_t block) {
    return block >= config.GetInt("max_window_layers");
  };
  return Decoder({.params = DecoderParams(defaults, own),
                  .published_defaults = {{"sliding_window", 4096}},
                  .architecture = absl::StrCat("Qwen", generation, "ForCausalLM")},
                 {.has_qkv_bias = !is_third, .norms_queries_and_keys = is_third, .slides = slides});
}

FamilyDef SmolLm3() {
  const DecoderDefaults defaults = {.vocab_size = 128256,
                                    .hidden_size = 2048,
                                    .intermediate_size = 11008,
                                    .num_hidden_layers = 36,
                                    .num_attention_heads = 16,
                                    .num_key_value_heads = 4,
                                    .max_position_embeddings = 32768,
                                    .rope_theta = 2e6,
                                    .tie_word_embeddings = true};
  const Params own = {Flag("attention_bias", false),
                      Flag("mlp_bias", false),
                      Flag("use_sliding_window", false),
                      Optional("sliding_window", kInt, kSize),
                      Optional("layer_types", kStrings),
                      Optional("no_rope_layers", kInts, kZeroToOne),
                      {"no_rope_layer_interval", kInt, 4, kSize}};
  return Decoder({.params = DecoderParams(defaults, own),
                  .published_defaults = {{"pad_token_id", 128004}},
                  .ignored = {"max_window_layers"},
                  .architecture = "SmolLM3ForCausalLM"},
                 {.slides = std::not_fn(Rotates)});
}

FamilyDef Gemma3() {
  const DecoderDefaults defaults = {
      .vocab_size = 262208,
      .hidden_size = 2304,
      .intermediate_size = 9216,
      .num_hidden_layers = 26,
      .num_attention_heads = 8,
      .num_key_value_heads = 4,
      .head_dim = 256,
      .activation = ActivationParam("hidden_activation", "gelu_pytorch_tanh"),
      .max_position_embeddings = 131072,
      .rope_theta = 1e6,
      .tie_word_embeddings = true};
  const Params own = {Flag("attention_bias", false),
                      {"query_pre_attn_scalar", kInt, 256, kSize},
                      {"sliding_window", kInt, 4096, kSize},
                      {"sliding_window_pattern", kInt, 6, kSize},
                      Optional("layer_types", kStrings),
                      {"rope_local_base_freq", kFloat, 1e4, kTheta},
                      Optional("final_logit_softcapping", kFloat, kPositive)};
  const auto slides = [](const Attrs& config, int64_t block) {
    return (block + 1) % config.GetInt("sliding_window_pattern") != 0;
  };
  return Decoder(
      {.params = DecoderParams(defaults, own),
       .published_defaults = {{"pad_token_id", 0}},
       .fixed = {{"attn_logit_softcapping", "null"}, {"use_bidirectional_attention", "false"}},
       .architecture = "Gemma3ForCausalLM"},
      {.norms_queries_and_keys = true,
       .norms_branches = true,
       .norm_offset = 1,
       .scales_embedding = true,
       .slides = slides});
}

}  // namespace

void RegisterDecoders(Registry& registry) {
  registry.Add("llama", Llama());
  registry.Add("mistral", Mistral());
  registry.Add("qwen2", Qwen(2));
  registry.Add("qwen3", Qwen(3));
  registry.Add("smollm3", SmolLm3());
  registry.Add("gemma3_text", Gemma3());
}

}  // namespace lockstep
