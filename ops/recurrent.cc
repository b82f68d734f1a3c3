// One direction of one layer of PyTorch's LSTM, GRU or RNN, over T steps of N samples. It has H
// hidden units with G gates each. Attributes: `cell` (lstm, gru, rnn_tanh or rnn_relu) and
// `reverse`. Only an LSTM has the operands about c.
//
//   recurrent       gates [T, N, G H], weight [G H, H], bias [G H], h0 [N, H], c0 [N, H]
//                   -> y, saved_h [T, N, H], kept [T, N, KeptBy(cell) H]
//   recurrent_grad  weight, dy, kept
//                   -> dgates, for a GRU dproducts [T, N, G H], dh0, dc0
//
// `gates` is the input's projection with its bias. A step's *product* is the previous h, which
// saved_h holds, times the weight, plus the bias. y is [T, N, H], with h at each time. An LSTM's
// has one more entry, which is the final c. All arrays are in the order of time, also with
// `reverse`.

#include "ops/recurrent.h"

#include "ops/op_helpers.h"

namespace lockstep {
namespace {

struct RecurrentSpecs {
  Specs inputs;
  Specs outputs;
};

// `steps` is any tensor that starts with [T, N].
absl::StatusOr<RecurrentSpecs> RecurrentSpecsFor(const Specs& in, size_t steps, size_t weight,
                                                 const Attrs& attrs) {
  LS_TRY(ExpectRank(in, steps, 3));
  LS_TRY(ExpectRank(in, weight, 2));
  LS_TRY(ExpectElements(in));
  LS_TRY_ASSIGN(const Cell cell, CellOf(attrs));
  const int64_t t = in[steps].shape[0];
  const int64_t n = in[steps].shape[1];
  const int64_t h = in[weight].shape[1];
  const int64_t gates = GatesOf(cell) * h;
  const bool has_c = cell == Cell::kLstm;
  RecurrentSpecs specs = {
      {F32({t, n, gates}), F32({gates, h}), F32({gates})},
      {F32({has_c ? t + 1 : t, n, h}), F32({t, n, h}), F32({t, n, KeptBy(cell) * h})}};
  specs.inputs.resize(has_c ? 5 : 4, F32({n, h}));
  return specs;
}

absl::StatusOr<Specs> InferRecurrent(const Specs& in, const Attrs& attrs) {
  LS_TRY_ASSIGN(const RecurrentSpecs s, RecurrentSpecsFor(in, 0, 1, attrs));
  LS_TRY(ExpectInputs(in, s.inputs));
  return s.outputs;
}

// Returns how many outputs of recurrent_grad come before dh0.
size_t GateGradients(const Attrs& attrs) { return *CellOf(attrs) == Cell::kGru ? 2 : 1; }

absl::StatusOr<Specs> InferRecurrentGradient(const Specs& in, const Attrs& attrs) {
  LS_TRY_ASSIGN(const RecurrentSpecs s, RecurrentSpecsFor(in, 2, 0, attrs));
  LS_TRY(ExpectInputs(in, {s.inputs[1], s.outputs[0], s.outputs[2]}));
  return Join(
      {Specs(GateGradients(attrs), s.inputs[0]), Specs(s.inputs.begin() + 3, s.inputs.end())});
}

absl::Status RecurrentGradient(Backward& b) {
  Graph& graph = b.graph();
  LS_TRY_ASSIGN(
      const std::vector<ValueId> gradients,
      graph.AddNode("recurrent_grad", {b.input(1), b.output_gradient(), b.output(2)}, b.attrs()));
  const size_t dh0 = GateGradients(b.attrs());
  b.Set(0, gradients.front());
  b.Set(3, gradients[dh0]);
  b.Set(4, gradients.back());
  const ValueId products = AsMatrix(graph, gradients[dh0 - 1], 2);
  LS_TRY(b.Derive(2, "sum_rows", {products}));
  return b.Derive(1, "matmul", {products, AsMatrix(graph, b.output(1), 2)},
                  {{"transpose_a", true}, {"transpose_b", false}});
}

double FlopsOfSteps(const TensorSpec& gates, const TensorSpec& weight) {
  return 2.0 * static_cast<double>(gates.elements()) * static_cast<double>(weight.shape[1]);
}

}  // namespace

absl::StatusOr<Cell> CellOf(const Attrs& attrs) {
  const std::string& name = attrs.GetString("cell");
  if (name == "lstm") return Cell::kLstm;
  if (name == "gru") return Cell::kGru;
  if (name == "rnn_tanh") return Cell::kRnnTanh;
  if (name == "rnn_relu") return Cell::kRnnRelu;
  return Invalid("cell must be lstm, gru, rnn_tanh or rnn_relu");
}

// In bf16 the products round their operands, but the state and its gradient stay float32.
void RegisterRecurrentOps(Registry& registry) {
  registry.Add("recurrent",
               OpDef{.infer = InferRecurrent,
                     .gradient = RecurrentGradient,
                     .flops = [](const Specs& in, const Specs&,
                                 const Attrs&) { return FlopsOfSteps(in[0], in[1]); },
                     .autocast = [](const Attrs&) { return Autocast{2, 0, /*rounds=*/true}; }});
  registry.Add("recurrent_grad",
               OpDef{.infer = InferRecurrentGradient,
                     .flops = [](const Specs& in, const Specs& out,
                                 const Attrs&) { return FlopsOfSteps(out[0], in[0]); },
                     .autocast =
                         [](const Attrs& attrs) {
                           return Autocast{1, GateGradients(attrs), /*rounds=*/true};
                         }});
}

}  // namespace lockstep
