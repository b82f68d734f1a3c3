//   matmul  a, b, optional bias [N] -> [M, N]; `transpose_a` and `transpose_b` say how the
//           [M, K] and [K, N] operands are stored

#include "ops/family.h"
#include "ops/layout.h"

namespace lockstep {
namespace {

Attrs Transposing(bool a, bool b) { return {{"transpose_a", a}, {"transpose_b", b}}; }

absl::StatusOr<Specs> InferMatmul(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 2));
  LS_TRY(ExpectRank(in, 1, 2));
  const bool transpose_a = attrs.GetBool("transpose_a");
  const bool transpose_b = attrs.GetBool("transpose_b");
  const int64_t m = in[0].shape[transpose_a ? 1 : 0];
  const int64_t k = in[0].shape[transpose_a ? 0 : 1];
  const int64_t n = in[1].shape[transpose_b ? 0 : 1];
  Specs expected = {F32(in[0].shape), transpose_b ? F32({n, k}) : F32({k, n})};
  if (in.size() > 2) expected.push_back(F32({n}));
  LS_TRY(ExpectInputs(in, expected));
  return Specs{F32({m, n})};
}

// The second operand comes first: it is usually a weight, whose bucket can then leave sooner.
absl::Status MatmulGradient(Backward& back) {
  const ValueId a = back.input(0);
  const ValueId b = back.input(1);
  const ValueId dy = back.output_gradient();
  const bool ta = back.attrs().GetBool("transpose_a");
  const bool tb = back.attrs().GetBool("transpose_b");
  LS_TRY(back.Derive(2, "sum_rows", {dy}));
  LS_TRY(tb ? back.Derive(1, "matmul", {dy, a}, Transposing(true, ta))
            : back.Derive(1, "matmul", {a, dy}, Transposing(!ta, false)));
  return ta ? back.Derive(0, "matmul", {b, dy}, Transposing(tb, true))
            : back.Derive(0, "matmul", {dy, b}, Transposing(false, !tb));
}

absl::StatusOr<Activation> BuildLinear(LayerContext& layer) {
  Graph& graph = layer.graph();
  Shape shape = layer.input_shape();
  const int64_t in_features = shape.back();
  const int64_t out_features = layer.attrs().GetInt("out_features");
  LS_TRY(CheckGivenSize(layer, "in_features", in_features));
  LS_TRY_ASSIGN(const ValueId x, ToVisibleOrder(graph, layer.input()));

  const Initializer init = UniformForFanIn(in_features);
  std::vector<ValueId> inputs = {AsMatrix(graph, x, shape.size() - 1)};
  LS_TRY_ASSIGN(inputs.emplace_back(),
                layer.AddParameter("weight", {out_features, in_features}, init));
  if (layer.attrs().GetBool("bias")) {
    LS_TRY_ASSIGN(inputs.emplace_back(), layer.AddParameter("bias", {out_features}, init));
  }
  LS_TRY_ASSIGN(const ValueId y, graph.Apply("matmul", inputs, Transposing(false, true)));
  shape.back() = out_features;
  return Activation{graph.View(y, shape)};
}

}  // namespace

void RegisterLinear(Registry& registry) {
  using enum ParamType;
  registry.Add("matmul", OpDef{InferMatmul, MatmulGradient});
  registry.Add("linear", LayerDef{{Optional("in_features", kInt, kSize),
                                   Required("out_features", kInt, kSize), Flag("bias", true)},
                                  BuildLinear});
}

}  // namespace lockstep
