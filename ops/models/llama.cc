// transformers' LlamaForCausalLM.

#include "ops/models/language_model.h"

namespace lockstep {
namespace {

void AddLlamaBlock(LayerList& list, const Attrs& config, const std::string& block) {
  const Attrs norm = {{"eps", config.Get("rms_norm_eps")}};
  Attrs attention = {{"num_heads", config.Get("num_attention_heads")},
                     {"is_causal", true},
                     {"rope_theta", config.Get("rope_theta")},
                     {"bias", config.Get("attention_bias")},
                     {"dropout", config.Get("attention_dropout")}};
  if (config.Has("num_key_value_heads"))
    attention.Set("num_kv_heads", config.Get("num_key_value_heads"));
  if (config.Has("head_dim")) attention.Set("head_dim", config.Get("head_dim"));
  const std::string input = list.last();
  list.Add(block + ".input_layernorm", "rms_norm", norm);
  list.Add(block + ".self_attn", "attention", attention);
  const std::string attended = list.Add(block + ".self_attn.sum", "add", {}, {input, list.last()});

  const auto linear = [&](std::string_view size) {
    return Attrs{{"out_features", config.Get(size)}, {"bias", config.Get("mlp_bias")}};
  };
  const std::string normed = list.Add(block + ".post_attention_layernorm", "rms_norm", norm);
  list.Add(block + ".mlp.gate_proj", "linear", linear("intermediate_size"));
  AddActivation(list, block + ".mlp.act_fn", config.GetString("hidden_act"));
  const std::string gate = list.last();
  list.Add(block + ".mlp.up_proj", "linear", linear("intermediate_size"), {normed});
  list.Add(block + ".mlp.product", "mul", {}, {gate, list.last()});
  list.Add(block + ".mlp.down_proj", "linear", linear("hidden_size"));
  list.Add(block + ".mlp.sum", "add", {}, {attended, list.last()});
}

absl::StatusOr<std::vector<LayerSpec>> ListLlamaLayers(const Attrs& config) {
  Attrs embedding = {{"num_embeddings", config.Get("vocab_size")},
                     {"embedding_dim", config.Get("hidden_size")}};
  if (config.Has("pad_token_id")) embedding.Set("padding_idx", config.Get("pad_token_id"));
  LayerList list;
  const std::string tokens = list.Add("model.embed_tokens", "embedding", embedding);
  for (int64_t i = 0; i < config.GetInt("num_hidden_layers"); ++i) {
    AddLlamaBlock(list, config, absl::StrCat("model.layers.", i));
  }
  list.Add("model.norm", "rms_norm", {{"eps", config.Get("rms_norm_eps")}});
  AddLanguageHead(list, config, tokens);
  return std::move(list).Finish();
}

absl::Status FinishLlama(const Attrs& config, Model& model) {
  FinishLanguageModel(config, model);
  model.max_positions = config.GetInt("max_position_embeddings");
  const int64_t length = model.graph.spec(model.inputs).shape[1];
  if (length <= *model.max_positions) return absl::OkStatus();
  return Invalid("the sequences have ", length, " positions, but max_position_embeddings is ",
                 *model.max_positions, "; shorten them, or raise it in model.config");
}

std::optional<std::string> LlamaTensorName(const std::string& published) {
  if (published.ends_with("rotary_emb.inv_freq")) return std::nullopt;
  return WithPrefix(published, "model.");
}

}  // namespace

void RegisterLlama(Registry& registry) {
  using enum ParamType;
  registry.Add(
      "llama",
      LanguageModel({.params = {{"vocab_size", kInt, 32000, kSize},
                                {"hidden_size", kInt, 4096, kSize},
                                {"intermediate_size", kInt, 11008, kSize},
                                {"num_hidden_layers", kInt, 32, kBlockCount},
                                {"num_attention_heads", kInt, 32, kSize},
                                Optional("num_key_value_heads", kInt, kSize),
                                Optional("head_dim", kInt, kSize),
                                ActivationParam("hidden_act", "silu"),
                                {"max_position_embeddings", kInt, 2048, kSize},
                                {"rms_norm_eps", kFloat, 1e-6, kPositive},
                                {"rope_theta", kFloat, 10000.0, {.min = 1}},
                                Flag("attention_bias", false),
                                {"attention_dropout", kFloat, 0.0, kZeroToOne},
                                Flag("mlp_bias", false),
                                Flag("tie_word_embeddings", false)},
                     .fixed = {{"rope_scaling", "null"}, {"rope_type", "default"}},
                     .ignored = {"is_llama_config", "max_sequence_length", "pretraining_tp"},
                     .layers = ListLlamaLayers,
                     .finish = FinishLlama,
                     .tensor_name = LlamaTensorName,
                     .token_tables = {"model.embed_tokens.weight", "lm_head.weight"},
                     .lora_targets = {"q_proj", "v_proj"},
                     .architecture = "LlamaForCausalLM"}));
}

}  // namespace lockstep
