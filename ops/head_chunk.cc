#include "ops/head_chunk.h"

#include <algorithm>
#include <map>

#include "core/base/arithmetic.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

// Replaces the logits and their gradient, which are `storages`, by values with longer rows.
void PadClasses(Graph& graph, const std::vector<ValueId>& storages, int64_t multiple) {
  const int64_t classes = graph.spec(storages.front()).shape.back();
  if (classes % multiple == 0) return;
  const auto padded_shape = [&](ValueId id) {
    Shape shape = graph.spec(id).shape;
    shape.back() = DivideRoundingUp(classes, multiple) * multiple;
    return shape;
  };
  std::map<ValueId, ValueId> padded;
  for (const ValueId storage : storages)
    padded[storage] = graph.NewValue(F32(padded_shape(storage)));
  for (Node& node : graph.TakeLiveNodes()) {
    for (auto* operands : {&node.inputs, &node.outputs}) {
      for (ValueId& id : *operands) {
        const auto found = padded.find(graph.value(id).storage);
        if (found != padded.end()) id = graph.View(found->second, padded_shape(id));
      }
    }
    node.attrs.Set(kUnpaddedClasses, classes);
    graph.Append(std::move(node));
  }
}

}  // namespace

int64_t HeadChunker::ChunkRows() const {
  // A slice that starts at a multiple of this many rows is aligned as a tensor is.
  constexpr int64_t kAlignedRows = kTensorAlignment / sizeof(BFloat16);
  const int64_t rows = inputs[HeadInput::kFeatures].shape[0];
  const int64_t chunks = std::max<int64_t>(rows / attrs.GetInt("chunk_rows"), 1);
  return std::min(rows, DivideRoundingUp(rows, chunks * kAlignedRows) * kAlignedRows);
}

absl::StatusOr<Graph> HeadChunker::BuildChunk(int64_t rows, bool adds) const {
  Graph graph(registry,
              {.precision = attrs.Has(Autocast::kRounds) ? Precision::kBf16 : Precision::kFp32});
  const auto input = [&](int port, const Shape& shape) {
    return graph.Input(F32(shape), Location{port});
  };
  std::vector<ValueId> operands = {
      input(HeadInput::kFeatures, {rows, inputs[HeadInput::kFeatures].shape[1]}),
      input(HeadInput::kWeight, inputs[HeadInput::kWeight].shape)};
  if (attrs.GetBool("has_bias"))
    operands.push_back(input(HeadInput::kBias, inputs[HeadInput::kBias].shape));
  const ValueId targets = graph.Input({DType::kI32, {1, rows}}, Location{HeadInput::kTargets});
  LS_TRY_ASSIGN(ValueId logits, graph.Apply("matmul", operands,
                                            {{"transpose_a", false},
                                             {"transpose_b", attrs.GetBool("transpose_b")}}));
  logits = graph.View(logits, {1, rows, graph.spec(logits).shape[1]});
  const Attrs ignoring = {{"ignore_index", attrs.GetInt("ignore_index")}};
  LS_TRY_ASSIGN(const std::vector<ValueId> loss,
                graph.AddNode("cross_entropy", {logits, targets},
                              ignoring.With("label_smoothing", attrs.GetFloat("label_smoothing"))
                                  .With("gradient", attrs.GetBool("gradient"))
                                  .With(kIsChunk, true)));

  const auto give = [&](int output, ValueId value, bool is_added) {
    if (outputs[output].elements() == 0) return;
    is_added ? graph.AddTo(value, {PortOfOutput(output)})
             : graph.Store(value, {PortOfOutput(output)});
  };
  give(HeadOutput::kTotals, loss.back(), true);
  LS_TRY_ASSIGN(const ValueId tallies, graph.Apply("tally_classes", {logits, targets}, ignoring));
  give(HeadOutput::kTallies, tallies, true);
  std::vector<ValueId> large = {graph.value(logits).storage};
  if (attrs.GetBool("gradient")) {
    LS_TRY_ASSIGN(const auto gradients, Differentiate(graph, logits, loss.front(), operands));
    give(HeadOutput::kFeaturesGradient, *gradients[0], false);
    give(HeadOutput::kWeightGradient, *gradients[1], adds);
    if (gradients.size() > 2) give(HeadOutput::kBiasGradient, *gradients[2], true);
    large.push_back(loss.front());
  }
  PadClasses(graph, large, attrs.GetInt("class_multiple"));

  std::vector<DType> dtypes;
  for (const Value& value : graph.values()) dtypes.push_back(value.spec.dtype);
  dtypes[operands[0]] = inputs[HeadInput::kFeatures].dtype;
  dtypes[operands[1]] = inputs[HeadInput::kWeight].dtype;
  graph.SetTypes(dtypes);
  return graph;
}

}  // namespace lockstep
