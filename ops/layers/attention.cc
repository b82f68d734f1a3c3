// The self-attention layer, with its four projections and optional rotary positions.

#include "ops/layers/attend.h"
#include "ops/layers/layer_helpers.h"
#include "ops/layers/linear.h"
#include "ops/layers/positions.h"

namespace lockstep {
namespace {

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
  const int64_t head_dim = attrs.Has("head_dim") ? attrs.GetInt("head_dim") : width / heads;
  const bool rotates = attrs.Has("rope_theta");
  if (rotates && head_dim % 2 != 0) {
    return Invalid("rope_theta turns pairs of features, but a head has ", head_dim,
                   "; make that even");
  }

  const bool bias = attrs.GetBool("bias");
  std::vector<ValueId> operands;
  for (const std::string name : {"q", "k", "v"}) {
    const int64_t features = (name == "q" ? heads : kv_heads) * head_dim;
    LS_TRY_ASSIGN(operands.emplace_back(), Project(layer, x, {name + "_proj.", features, bias}));
    if (!rotates || name == "v") continue;
    LS_TRY_ASSIGN(
        operands.back(),
        Rotate(layer, operands.back(), RotaryFrequencies(head_dim, attrs.GetFloat("rope_theta"))));
  }
  LS_TRY_ASSIGN(const ValueId mixed, ApplyAttention(layer, operands, heads, kv_heads));
  LS_TRY_ASSIGN(const ValueId y, Project(layer, mixed, {"o_proj.", width, bias}));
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
                                      Flag("bias", true),
                                      {"dropout", kFloat, 0.0, kZeroToOne}},
                                     BuildAttention});
}

}  // namespace lockstep
