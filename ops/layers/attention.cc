// The self-attention layer, with its four projections and optional rotary positions.

#include "ops/layers/attend.h"
#include "ops/layers/layer_helpers.h"
#include "ops/layers/linear.h"
#include "ops/layers/positions.h"
#include "ops/layers/rms_norm.h"

namespace lockstep {
namespace {

// Is empty if the layer has no rotary positions.
absl::StatusOr<Floats> FrequenciesOf(const Attrs& attrs, int64_t head_dim) {
  if (attrs.Has("rope_frequencies")) {
    const Floats& given = attrs.GetFloats("rope_frequencies");
    if (2 * std::ssize(given) == head_dim && !attrs.Has("rope_theta")) return given;
    return Invalid(
        "rope_frequencies takes the place of rope_theta, with one value for each pair of a head's ",
        head_dim, " features");
  }
  if (!attrs.Has("rope_theta")) return Floats();
  if (head_dim % 2 != 0 || head_dim > kWidestRotatedHead) {
    return Invalid("rope_theta turns pairs of features, but a head has ", head_dim,
                   "; make that even, and at most ", kWidestRotatedHead);
  }
  return RotaryFrequencies(head_dim, attrs.GetFloat("rope_theta"));
}

absl::StatusOr<Activation> BuildAttention(LayerContext& layer) {
  const Attrs& attrs = layer.attrs();
  LS_TRY_ASSIGN(const ValueId x, SequenceInput(layer));
  const int64_t width = layer.input_shape().back();
  LS_TRY(CheckGivenSize(layer, "embed_dim", width));
  const int64_t heads = attrs.GetInt("num_heads");
  const int64_t kv_heads = attrs.Has("num_kv_heads") ? attrs.GetInt("num_kv_heads") : heads;
  if (!attrs.Has("head_dim") && width % heads != 0) {
    return Invalid(heads, " heads do not divide its ", width, " features; change either");
  }
  if (heads % kv_heads != 0) {
    return Invalid(kv_heads, " key and value heads do not divide its ", heads,
                   " heads; change either");
  }
  if (attrs.Has("qk_norm_offset") && !attrs.Has("qk_norm_eps"))
    return Invalid("qk_norm_offset needs qk_norm_eps, which turns those norms on; add it");
  const int64_t head_dim = attrs.Has("head_dim") ? attrs.GetInt("head_dim") : width / heads;
  LS_TRY_ASSIGN(const Floats frequencies, FrequenciesOf(attrs, head_dim));

  const bool bias = attrs.GetBool("bias");
  std::vector<ValueId> operands;
  for (const std::string name : {"q", "k", "v"}) {
    const int64_t features = (name == "q" ? heads : kv_heads) * head_dim;
    LS_TRY_ASSIGN(ValueId operand, Project(layer, x, {name + "_proj.", features, bias}));
    if (name != "v" && attrs.Has("qk_norm_eps")) {
      const RmsNorm norm = {name + "_norm.",
                            {head_dim},
                            attrs.GetFloat("qk_norm_eps"),
                            attrs.Has("qk_norm_offset") ? attrs.GetFloat("qk_norm_offset") : 0};
      LS_TRY_ASSIGN(operand, ApplyRmsNorm(layer, operand, norm));
    }
    if (name != "v" && !frequencies.empty()) {
      LS_TRY_ASSIGN(operand, Rotate(layer, operand, frequencies));
    }
    operands.push_back(operand);
  }
  const bool out_bias = attrs.Has("out_bias") ? attrs.GetBool("out_bias") : bias;
  LS_TRY_ASSIGN(const ValueId mixed, ApplyAttention(layer, operands, heads, kv_heads));
  LS_TRY_ASSIGN(const ValueId y, Project(layer, mixed, {"o_proj.", width, out_bias}));
  return Activation{y};
}

}  // namespace

void RegisterAttentionLayer(Registry& registry) {
  using enum ParamType;
  registry.Add("attention", LayerDef{{Optional("embed_dim", kInt, kSize),
                                      Required("num_heads", kInt, kSize),
                                      Optional("num_kv_heads", kInt, kSize),
                                      Optional("head_dim", kInt, kSize),
                                      Flag("is_causal", false),
                                      Optional("rope_theta", kFloat, {.min = 1, .max = 1e30}),
                                      Optional("rope_frequencies", kFloats, kNonNegative),
                                      Optional("window", kInt, kSize),
                                      Optional("scale", kFloat, kPositive),
                                      Optional("qk_norm_eps", kFloat, kPositive),
                                      Optional("qk_norm_offset", kFloat),
                                      Flag("bias", true),
                                      Optional("out_bias", kBool),
                                      {"dropout", kFloat, 0.0, kZeroToOne}},
                                     BuildAttention});
}

}  // namespace lockstep
