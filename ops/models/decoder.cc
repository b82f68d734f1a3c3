#include "ops/models/decoder.h"

#include <cmath>

#include "absl/strings/strip.h"
#include "ops/layers/layer_helpers.h"
#include "ops/layers/positions.h"
#include "ops/models/rope_scaling.h"

namespace lockstep {
namespace {

constexpr std::string_view kSliding = "sliding_attention";

bool IsOn(const Attrs& config, std::string_view name) {
  return config.Has(name) && config.GetBool(name);
}

absl::StatusOr<Activation> BuildScale(LayerContext& layer) {
  LS_TRY_ASSIGN(const ValueId y,
                Affine(layer.graph(), layer.input().value, layer.attrs().GetFloat("factor")));
  return Activation{y};
}

class DecoderLister {
 public:
  DecoderLister(const Attrs& config, const DecoderStyle& style)
      : config_(config),
        style_(style),
        blocks_(config.GetInt("num_hidden_layers")),
        head_dim_(config.Has("head_dim")
                      ? config.GetInt("head_dim")
                      : config.GetInt("hidden_size") / config.GetInt("num_attention_heads")) {}

  absl::StatusOr<std::vector<LayerSpec>> List() && {
    LS_TRY(CheckConfig());
    Attrs embedding = {{"num_embeddings", config_.Get("vocab_size")},
                       {"embedding_dim", config_.Get("hidden_size")}};
    if (config_.Has("pad_token_id")) embedding.Set("padding_idx", config_.Get("pad_token_id"));
    const std::string tokens = list_.Add("model.embed_tokens", "embedding", embedding);
    if (style_.scales_embedding)
      AddScale(tokens + ".scale", std::sqrt(static_cast<double>(config_.GetInt("hidden_size"))));
    for (int64_t block = 0; block < blocks_; ++block) LS_TRY(AddBlock(block));
    AddNorm("model.norm");
    AddLanguageHead(list_, config_, tokens);
    if (config_.Has("final_logit_softcapping")) {
      const double cap = config_.GetFloat("final_logit_softcapping");
      AddScale("softcap.divide", 1 / cap);
      list_.Add("softcap.tanh", "tanh");
      AddScale("softcap.multiply", cap);
    }
    return std::move(list_).Finish();
  }

 private:
  absl::Status CheckConfig() const {
    if (head_dim_ < 2 || head_dim_ % 2 != 0 || head_dim_ > kWidestRotatedHead) {
      return Invalid("a head has ", head_dim_,
                     " features, but rotary positions need an even number from 2 to ",
                     kWidestRotatedHead,
                     "; change head_dim, or hidden_size and num_attention_heads");
    }
    const auto unlike_blocks = [&](std::string_view name, int64_t count) {
      return Invalid(name, " has ", count, " entries, but num_hidden_layers is ", blocks_,
                     "; give it one for each");
    };
    if (config_.Has("no_rope_layers") && std::ssize(config_.GetInts("no_rope_layers")) < blocks_)
      return unlike_blocks("no_rope_layers", std::ssize(config_.GetInts("no_rope_layers")));
    if (!config_.Has("layer_types")) return absl::OkStatus();
    const Strings& types = config_.GetStrings("layer_types");
    if (std::ssize(types) != blocks_) return unlike_blocks("layer_types", std::ssize(types));
    for (const std::string& type : types) {
      if (type != kSliding && type != "full_attention")
        return Invalid("layer_types has '", type, "'; use full_attention or ", kSliding);
      if (type == kSliding && !HasWindow())
        return Invalid("layer_types has ", kSliding, "; set sliding_window and use_sliding_window");
    }
    return absl::OkStatus();
  }

  bool HasWindow() const {
    return config_.Has("sliding_window") &&
           (!config_.Has("use_sliding_window") || config_.GetBool("use_sliding_window"));
  }

  bool Slides(int64_t block) const {
    if (config_.Has("layer_types")) return config_.GetStrings("layer_types")[block] == kSliding;
    return HasWindow() && style_.slides(config_, block);
  }

  void AddScale(std::string name, double factor) {
    list_.Add(std::move(name), "scale", {{"factor", factor}});
  }

  std::string AddNorm(std::string name) {
    return list_.Add(std::move(name), "rms_norm",
                     {{"eps", config_.Get("rms_norm_eps")}, {"offset", style_.norm_offset}});
  }

  absl::StatusOr<Attrs> AttentionOf(int64_t block) const {
    Attrs attention = {{"num_heads", config_.Get("num_attention_heads")},
                       {"head_dim", head_dim_},
                       {"is_causal", true},
                       {"bias", style_.has_qkv_bias || IsOn(config_, "attention_bias")},
                       {"out_bias", IsOn(config_, "attention_bias")},
                       {"dropout", config_.Get("attention_dropout")}};
    if (config_.Has("num_key_value_heads"))
      attention.Set("num_kv_heads", config_.Get("num_key_value_heads"));
    if (Slides(block)) attention.Set("window", config_.Get("sliding_window"));
    if (style_.norms_queries_and_keys) {
      attention.Set("qk_norm_eps", config_.Get("rms_norm_eps"));
      attention.Set("qk_norm_offset", style_.norm_offset);
    }
    ScaledRotary rotary;
    if (Slides(block) && config_.Has("rope_local_base_freq")) {
      rotary = {RotaryFrequencies(head_dim_, config_.GetFloat("rope_local_base_freq"))};
    } else if (Rotates(config_, block)) {
      LS_TRY_ASSIGN(rotary, ScaleRotary(config_, head_dim_));
    }
    if (!rotary.frequencies.empty()) attention.Set("rope_frequencies", rotary.frequencies);
    const int64_t scalar =
        config_.Has("query_pre_attn_scalar") ? config_.GetInt("query_pre_attn_scalar") : head_dim_;
    attention.Set("scale", rotary.gain * rotary.gain / std::sqrt(static_cast<double>(scalar)));
    return attention;
  }

  absl::Status AddBlock(int64_t index) {
    const std::string block = absl::StrCat("model.layers.", index);
    const std::string input = list_.last();
    LS_TRY_ASSIGN(Attrs attention, AttentionOf(index));
    AddNorm(block + ".input_layernorm");
    list_.Add(block + ".self_attn", "attention", std::move(attention));
    // Llama gives this name to the norm before the MLP.
    const std::string after_attention = block + ".post_attention_layernorm";
    if (style_.norms_branches) AddNorm(after_attention);
    const std::string attended =
        list_.Add(block + ".self_attn.sum", "add", {}, {input, list_.last()});
    AddNorm(style_.norms_branches ? block + ".pre_feedforward_layernorm" : after_attention);
    AddMlp(block + ".mlp");
    if (style_.norms_branches) AddNorm(block + ".post_feedforward_layernorm");
    list_.Add(block + ".mlp.sum", "add", {}, {attended, list_.last()});
    return absl::OkStatus();
  }

  void AddMlp(const std::string& mlp) {
    const auto linear = [&](std::string_view size) {
      return Attrs{{"out_features", config_.Get(size)}, {"bias", IsOn(config_, "mlp_bias")}};
    };
    const std::string input = list_.last();
    list_.Add(mlp + ".gate_proj", "linear", linear("intermediate_size"));
    AddActivation(
        list_, mlp + ".act_fn",
        config_.GetString(config_.Has("hidden_act") ? "hidden_act" : "hidden_activation"));
    const std::string gate = list_.last();
    list_.Add(mlp + ".up_proj", "linear", linear("intermediate_size"), {input});
    list_.Add(mlp + ".product", "mul", {}, {gate, list_.last()});
    list_.Add(mlp + ".down_proj", "linear", linear("hidden_size"));
  }

  const Attrs& config_;
  const DecoderStyle& style_;
  const int64_t blocks_;
  const int64_t head_dim_;
  LayerList list_;
};

absl::Status FinishDecoder(const Attrs& config, Model& model) {
  FinishLanguageModel(config, model);
  model.max_positions = config.GetInt("max_position_embeddings");
  const int64_t length = model.graph.spec(model.inputs).shape[1];
  if (length <= *model.max_positions) return absl::OkStatus();
  return Invalid("the sequences have ", length, " positions, but max_position_embeddings is ",
                 *model.max_positions, "; shorten them, or raise it in model.config");
}

// A model that also sees images has its decoder under "language_model".
std::optional<std::string> DecoderTensorName(const std::string& published) {
  std::string_view name = published;
  absl::ConsumePrefix(&name, "model.");
  if (name.ends_with("rotary_emb.inv_freq") || name.starts_with("vision_tower.") ||
      name.starts_with("multi_modal_projector.")) {
    return std::nullopt;
  }
  absl::ConsumePrefix(&name, "language_model.");
  return WithPrefix(std::string(name), "model.");
}

}  // namespace

bool Rotates(const Attrs& config, int64_t block) {
  if (config.Has("no_rope_layers")) return config.GetInts("no_rope_layers")[block] != 0;
  return !config.Has("no_rope_layer_interval") ||
         (block + 1) % config.GetInt("no_rope_layer_interval") != 0;
}

FamilyDef Decoder(FamilyDef family, const DecoderStyle& style) {
  std::ranges::copy(RopeScalingParams(), std::back_inserter(family.params));
  family.fixed.insert({{"rope_type", "default"}, {"partial_rotary_factor", "1.0"}});
  family.ignored.insert(family.ignored.end(), {"max_sequence_length", "pretraining_tp"});
  family.layers = [style](const Attrs& config) { return DecoderLister(config, style).List(); };
  family.own_layers = {{"scale", {{Required("factor", ParamType::kFloat)}, BuildScale}}};
  family.finish = FinishDecoder;
  family.tensor_name = DecoderTensorName;
  family.token_tables = {"model.embed_tokens.weight", "lm_head.weight"};
  family.lora_targets = {"q_proj", "v_proj"};
  return LanguageModel(std::move(family));
}

}  // namespace lockstep
