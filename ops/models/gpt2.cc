// transformers' GPT2LMHeadModel.

#include <cmath>

#include "ops/layers/attend.h"
#include "ops/layers/linear.h"
#include "ops/models/language_model.h"

namespace lockstep {
namespace {

using enum ParamType;

// GPT-2's linear layer, whose weight is [in, out].
absl::StatusOr<Activation> BuildConv1d(LayerContext& layer) {
  const Projection to = {.features = layer.attrs().GetInt("features"), .transposed = true};
  LS_TRY_ASSIGN(const ValueId y, Project(layer, layer.input().value, to));
  return Activation{y};
}

absl::StatusOr<Activation> BuildPackedAttention(LayerContext& layer) {
  const int64_t heads = layer.attrs().GetInt("heads");
  LS_TRY_ASSIGN(const ValueId y, ApplyAttention(layer, {layer.input().value}, heads, heads));
  return Activation{y};
}

void AddGpt2Block(LayerList& list, const Attrs& config, const std::string& block) {
  const int64_t width = config.GetInt("n_embd");
  const Attrs norm = {{"eps", config.Get("layer_norm_epsilon")}};
  const auto add_to = [&](const std::string& stream, const std::string& branch) {
    list.Add(branch + ".c_proj", "conv1d", {{"features", width}});
    if (config.GetFloat("resid_pdrop") > 0) {
      list.Add(branch + ".dropout", "dropout", {{"p", config.Get("resid_pdrop")}});
    }
    return list.Add(branch + ".sum", "add", {}, {stream, list.last()});
  };
  const std::string input = list.last();
  list.Add(block + ".ln_1", "layer_norm", norm);
  list.Add(block + ".attn.c_attn", "conv1d", {{"features", 3 * width}});
  list.Add(block + ".attn", "packed_attention",
           {{"heads", config.Get("n_head")}, {"dropout", config.Get("attn_pdrop")}});
  const std::string attended = add_to(input, block + ".attn");

  list.Add(block + ".ln_2", "layer_norm", norm);
  list.Add(block + ".mlp.c_fc", "conv1d",
           {{"features", config.Has("n_inner") ? config.GetInt("n_inner") : 4 * width}});
  AddActivation(list, block + ".mlp.act", config.GetString("activation_function"));
  add_to(attended, block + ".mlp");
}

absl::StatusOr<std::vector<LayerSpec>> ListGpt2Layers(const Attrs& config) {
  if (config.GetInt("n_embd") % config.GetInt("n_head") != 0) {
    return Invalid("n_head is ", config.GetInt("n_head"), "; choose a number that divides n_embd, ",
                   config.GetInt("n_embd"));
  }
  LayerList list;
  const std::string tokens = list.Add(
      "transformer.wte", "embedding",
      {{"num_embeddings", config.Get("vocab_size")}, {"embedding_dim", config.Get("n_embd")}});
  list.Add("transformer.wpe", "position_embedding",
           {{"num_embeddings", config.Get("n_positions")}});
  if (config.GetFloat("embd_pdrop") > 0) {
    list.Add("transformer.drop", "dropout", {{"p", config.Get("embd_pdrop")}});
  }
  for (int64_t i = 0; i < config.GetInt("n_layer"); ++i) {
    AddGpt2Block(list, config, absl::StrCat("transformer.h.", i));
  }
  list.Add("transformer.ln_f", "layer_norm", {{"eps", config.Get("layer_norm_epsilon")}});
  AddLanguageHead(list, config, tokens);
  return std::move(list).Finish();
}

// Scales down the initial weights of each residual branch's last layer, by the square root of the
// number of branches.
absl::Status FinishGpt2(const Attrs& config, Model& model) {
  FinishLanguageModel(config, model);
  const double branches = 2 * static_cast<double>(config.GetInt("n_layer"));
  for (Variable& variable : model.variables) {
    if (variable.name.ends_with(".c_proj.weight"))
      variable.initializer.scale /= std::sqrt(branches);
  }
  return absl::OkStatus();
}

std::optional<std::string> Gpt2TensorName(const std::string& published) {
  const bool is_mask =
      published.ends_with(".attn.bias") || published.ends_with(".attn.masked_bias");
  if (is_mask) return std::nullopt;
  return WithPrefix(published, "transformer.");
}

}  // namespace

void RegisterGpt2(Registry& registry) {
  const LayerDef conv1d = {{Required("features", kInt, kSize)}, BuildConv1d};
  const LayerDef attention = {
      {Required("heads", kInt, kSize), Required("dropout", kFloat), Flag("is_causal", true)},
      BuildPackedAttention};
  registry.Add("gpt2",
               LanguageModel({.params = {{"vocab_size", kInt, 50257, kSize},
                                         {"n_positions", kInt, 1024, kSize},
                                         {"n_embd", kInt, 768, kSize},
                                         {"n_layer", kInt, 12, kBlockCount},
                                         {"n_head", kInt, 12, kSize},
                                         Optional("n_inner", kInt, kSize),
                                         ActivationParam("activation_function", "gelu_new"),
                                         {"resid_pdrop", kFloat, 0.1, kZeroToOne},
                                         {"embd_pdrop", kFloat, 0.1, kZeroToOne},
                                         {"attn_pdrop", kFloat, 0.1, kZeroToOne},
                                         {"layer_norm_epsilon", kFloat, 1e-5, kPositive},
                                         Flag("tie_word_embeddings", true)},
                              .fixed = {{"add_cross_attention", "false"},
                                        {"scale_attn_by_inverse_layer_idx", "false"},
                                        {"scale_attn_weights", "true"}},
                              .ignored = {"n_ctx", "summary_*", "reorder_and_upcast_attn",
                                          "n_special", "predict_special_tokens"},
                              .layers = ListGpt2Layers,
                              .own_layers = {{"conv1d", conv1d}, {"packed_attention", attention}},
                              .finish = FinishGpt2,
                              .tensor_name = Gpt2TensorName,
                              .token_tables = {"transformer.wte.weight", "lm_head.weight"},
                              .lora_targets = {"c_attn"},
                              .architecture = "GPT2LMHeadModel"}));
}

}  // namespace lockstep
