// Scaled dot-product attention with H query heads and G key and value heads, each of size D. The
// operands are q [N, L, H D], k [N, L, G D] and v [N, L, G D], or if `packed` one tensor that has
// the three side by side. Other attributes: `heads`, `kv_heads`, `is_causal`, optionally `window`,
// `biased` and the scores' `scale`, and for dropout on the weights `p` and `layer`.
//
//   attention       operands, extras -> y [N, L, H D], statistics [N, H, L]
//   attention_grad  operands, dy, y, statistics, extras -> the operands' gradients
//
// The extras are a bias if `biased`, then int32 segment ids [N, L], which are optional, and then a
// DrawPosition if p is above 0. A segment is a run of equal ids, so an id that comes back later
// starts a new segment. A query sees only the keys of its own segment that are fewer than `window`
// positions away, and if `is_causal` none after it. It always sees its own position.
//
// A query's statistic is the log of its softmax's denominator, from which the gradient computes the
// weights again. No [L, L] tensor is kept.
//
// The bias [N or 1, H or 1, L or 1, L] is added to the scaled scores, and has no gradient. A query
// whose scores are then all minus infinity gives zeros. Beside a huge bias, the log of a sum would
// be lost in rounding, so the statistics are [2, N, H, L]. The second half has each query's *peak*,
// which is taken from its scores first.

#include "ops/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/graph/fusion.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

struct AttentionSpecs {
  Specs operands;
  Specs results;
  Specs extras;
};

absl::Status CheckAttentionAttrs(const Attrs& attrs, int64_t features) {
  const int64_t kv_heads = attrs.GetInt("kv_heads");
  if (kv_heads < 1 || attrs.GetInt("heads") < 1 || attrs.GetInt("heads") % kv_heads != 0) {
    return Invalid("kv_heads must divide heads");
  }
  if (attrs.Has("window") && attrs.GetInt("window") < 1) {
    return Invalid("window must be at least 1");
  }
  if (attrs.GetInt("heads") > features) return Invalid("there are more heads than features");
  if (attrs.Has("scale")) {
    const double scale = attrs.GetFloat("scale");
    if (!(scale >= FLT_MIN && scale <= FLT_MAX)) return Invalid("scale must be a float32 above 0");
  }
  const double p = attrs.GetFloat("p");
  return p >= 0 && p <= 1 ? absl::OkStatus() : Invalid("p must be from 0 to 1");
}

// Returns the shape that the bias must have, given the axes on which it has one entry.
Shape BiasShapeFor(const Attention& a, const Specs& in) {
  Shape shape = {a.samples, a.heads, a.length, a.length};
  const size_t index = a.BiasIndex(in.size());
  if (!ExpectRank(in, index, 4).ok()) return shape;
  for (const size_t axis : {0, 1, 2}) {
    if (in[index].shape[axis] == 1) shape[axis] = 1;
  }
  return shape;
}

absl::StatusOr<AttentionSpecs> AttentionSpecsFor(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 3));
  LS_TRY(ExpectElements(in));
  LS_TRY(CheckAttentionAttrs(attrs, in[0].shape[2]));
  const Attention a = DescribeAttention(in, attrs);
  AttentionSpecs specs = {
      {F32({a.samples, a.length, a.q_stride()})},
      {F32({a.samples, a.length, a.y_stride()}), F32({a.samples, a.heads, a.length})}};
  specs.operands.resize(a.operands(), F32({a.samples, a.length, a.kv_stride()}));
  if (a.biased) {
    specs.extras.push_back(F32(BiasShapeFor(a, in)));
    specs.results[1].shape = Batched(2, specs.results[1].shape);
  }
  if (a.segmented) specs.extras.push_back({DType::kI32, {a.samples, a.length}});
  if (a.drops) specs.extras.push_back({DType::kI64, {3}});
  return specs;
}

absl::StatusOr<Specs> InferAttention(const Specs& in, const Attrs& attrs) {
  LS_TRY_ASSIGN(const AttentionSpecs s, AttentionSpecsFor(in, attrs));
  LS_TRY(ExpectInputs(in, Join({s.operands, s.extras})));
  return s.results;
}

absl::StatusOr<Specs> InferAttentionGradient(const Specs& in, const Attrs& attrs) {
  LS_TRY_ASSIGN(const AttentionSpecs s, AttentionSpecsFor(in, attrs));
  LS_TRY(ExpectInputs(in, Join({s.operands, {s.results[0]}, s.results, s.extras})));
  return s.operands;
}

// Counts the FLOPs of an op that has `products` matrix products, each of size queries by keys by
// features. Pairs that causality or the window hides do not count, but those between segments do.
auto FlopsOf(double products) {
  return [=](const Specs& in, const Specs&, const Attrs& attrs) {
    const Attention a = DescribeAttention(in, attrs);
    const auto pairs = static_cast<double>(a.window) * static_cast<double>(2 * a.length - a.window);
    return products * (a.causal ? 1 : 2) * static_cast<double>(a.samples * a.y_stride()) * pairs;
  };
}

// The op rounds q, k and v, and `more` inputs after them.
auto AutocastOf(size_t more, size_t outputs) {
  return [=](const Attrs& attrs) {
    if (attrs.Has(kKeepsFloat32)) return Autocast();
    return Autocast{(attrs.GetBool("packed") ? 1 : 3) + more, outputs, /*rounds=*/true};
  };
}

absl::Status AttentionGradient(Backward& b) {
  std::vector<ValueId> inputs(b.num_inputs());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = b.input(i);
  inputs.insert(inputs.begin() + (b.attrs().GetBool("packed") ? 1 : 3),
                {b.output_gradient(), b.output(0), b.output(1)});
  LS_TRY_ASSIGN(const auto gradients, b.graph().AddNode("attention_grad", inputs, b.attrs()));
  for (size_t i = 0; i < gradients.size(); ++i) b.Set(i, gradients[i]);
  return absl::OkStatus();
}

}  // namespace

Attention DescribeAttention(const Specs& inputs, const Attrs& attrs) {
  const Shape& shape = inputs[0].shape;
  const int64_t heads = attrs.GetInt("heads");
  const int64_t kv_heads = attrs.GetInt("kv_heads");
  const bool packed = attrs.GetBool("packed");
  const int64_t head_dim = shape[2] / (packed ? heads + 2 * kv_heads : heads);
  const double p = attrs.GetFloat("p");
  Attention a = {
      .samples = shape[0],
      .length = shape[1],
      .heads = heads,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .packed = packed,
      .causal = attrs.GetBool("is_causal"),
      .window = attrs.Has("window") ? std::min(attrs.GetInt("window"), shape[1]) : shape[1],
      .segmented = std::ranges::count(inputs, DType::kI32, &TensorSpec::dtype) > 0,
      .scale =
          static_cast<float>(attrs.Has("scale") ? attrs.GetFloat("scale")
                                                : 1 / std::sqrt(static_cast<double>(head_dim))),
      .drops = p > 0,
      .layer = attrs.GetInt("layer"),
      .drop_threshold = DropoutThreshold(p),
      .keep_scale = DropoutScale(p),
      .biased = attrs.Has("biased") && attrs.GetBool("biased")};
  if (const size_t index = a.BiasIndex(inputs.size());
      a.biased && ExpectRank(inputs, index, 4).ok()) {
    const Shape& bias = inputs[index].shape;
    a.bias_sample_stride = bias[0] > 1 ? bias[1] * bias[2] * bias[3] : 0;
    a.bias_head_stride = bias[1] > 1 ? bias[2] * bias[3] : 0;
    a.bias_query_stride = bias[2] > 1 ? bias[3] : 0;
  }
  return a;
}

void RegisterAttentionOps(Registry& registry) {
  registry.Add("attention", OpDef{.infer = InferAttention,
                                  .gradient = AttentionGradient,
                                  .flops = FlopsOf(2),
                                  .autocast = AutocastOf(0, 1)});
  registry.Add(
      "attention_grad",
      OpDef{.infer = InferAttentionGradient, .flops = FlopsOf(4), .autocast = AutocastOf(2, 3)});
}

}  // namespace lockstep
