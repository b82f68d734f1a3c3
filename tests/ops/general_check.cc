#include "tests/ops/general_check.h"

#include <numeric>

#include "core/graph/autodiff.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

struct GeneralGraph {
  GeneralGraph(const GraphBuilder& build, const std::vector<Array>& inputs) {
    for (const Array& input : inputs) {
      const ValueId fed = graph.Input({DType::kF32, input.shape});
      feed[fed] = input;
      // Unlike an input, a copy can be bf16, and can be overwritten.
      operands.push_back(input.values.empty() ? fed : Must(Map(graph, "mul", {fed, 1.0})));
    }
    outputs = {Must(build(graph, operands))};
  }

  void AddGradients(const Array& dy, size_t count) {
    const ValueId fed = graph.Input({DType::kF32, dy.shape});
    feed[fed] = dy;
    const ValueId copy = dy.values.empty() ? fed : Must(Map(graph, "mul", {fed, 1.0}));
    for (const auto gradient :
         Must(Differentiate(graph, outputs[0], copy, std::span(operands).first(count)))) {
      if (gradient) outputs.push_back(*gradient);
    }
  }

  // Runs with bf16 for those of the values that may have it and that `choose` picks.
  std::vector<Array> RunWithBf16(const std::function<bool()>& choose, int threads) const {
    // ChooseTypes leaves a result's terms float32, so the results are copies.
    Graph typed = graph;
    Ids results;
    for (const ValueId output : outputs) results.push_back(Must(Map(typed, "mul", {output, 1.0})));
    std::vector<DType> dtypes;
    for (const Value& value : typed.values()) dtypes.push_back(value.spec.dtype);
    for (const Node& node : graph.nodes()) {
      const Autocast autocast = node.def->autocast ? node.def->autocast(node.attrs) : Autocast();
      for (size_t i = autocast.inputs; i < node.inputs.size(); ++i) {
        DType& dtype = dtypes[graph.value(node.inputs[i]).storage];
        if (dtype == DType::kBF16) dtype = DType::kF32;
      }
      if (autocast.outputs > 0 && choose()) dtypes[node.outputs[0]] = DType::kBF16;
    }
    typed.SetTypes(dtypes);
    return RunGraph(typed, feed, results, threads);
  }

  Graph graph{Builtins()};
  std::map<ValueId, Array> feed;
  Ids operands;
  Ids outputs;
};

}  // namespace

Array OddSteps(const Shape& shape, std::mt19937_64& random) {
  return reference::Map(Array::Below(shape, 256, random),
                        [](double step) { return (2 * step - 255) / 128; });
}

void ForEachIndex(const Shape& shape, const std::function<void(const Shape&)>& visit) {
  Shape index(shape.size());
  for (int64_t left = NumElements(shape); left > 0; --left) {
    visit(index);
    for (size_t k = shape.size(); k-- > 0;) {
      if (++index[k] < shape[k]) break;
      index[k] = 0;
    }
  }
}

size_t BroadcastOffset(const Array& array, const Shape& index) {
  size_t offset = 0;
  for (size_t k = 0; k < index.size(); ++k)
    offset = offset * array.shape[k] + (array.shape[k] == 1 ? 0 : index[k]);
  return offset;
}

std::vector<Array> RunWithGradients(const GraphBuilder& build, const std::vector<Array>& inputs) {
  GeneralGraph g(build, inputs);
  g.AddGradients(Array::Filled(g.graph.spec(g.outputs[0]).shape, 1), inputs.size());
  return RunGraph(g.graph, g.feed, g.outputs);
}

void CheckGeneral(const GraphBuilder& build, const std::vector<Array>& inputs,
                  const std::function<Array(reference::Operands)>& expected,
                  size_t differentiated) {
  auto random = SeededRandom();
  differentiated = std::min(differentiated, inputs.size());
  GeneralGraph g(build, inputs);
  const Array y = expected(inputs);
  ASSERT_EQ(g.graph.spec(g.outputs[0]).shape, y.shape);
  const Array dy = OddSteps(y.shape, random);
  g.AddGradients(dy, differentiated);
  ASSERT_EQ(g.outputs.size(), 1 + differentiated);

  const std::vector<Array> first = RunGraph(g.graph, g.feed, g.outputs);
  EXPECT_TRUE(Close(first[0], y, 2e-5));
  for (size_t i = 0; i < differentiated; ++i) {
    SCOPED_TRACE(absl::StrCat("the gradient of input ", i));
    const auto loss = [&](const Array& moved) {
      std::vector<Array> operands = inputs;
      operands[i] = moved;
      const Array result = expected(operands);
      return std::inner_product(dy.values.begin(), dy.values.end(), result.values.begin(), 0.0);
    };
    ExpectGradient(first[1 + i], inputs[i], loss, random);
  }
  std::vector<Array> alone;
  ForEachCpuVariant([&](int threads) {
    const std::vector<Array> results = RunGraph(g.graph, g.feed, g.outputs, threads);
    if (threads == 1 || alone.empty()) alone = results;
    for (size_t i = 0; i < results.size(); ++i) {
      EXPECT_TRUE(Close(results[i], first[i], 1e-4)) << "output " << i;
      EXPECT_TRUE(results[i].values == alone[i].values) << "output " << i;
    }
    const auto choose = [&] { return threads > 1 || random() % 2 == 0; };
    const std::vector<Array> mixed = g.RunWithBf16(choose, threads);
    for (size_t i = 0; i < mixed.size(); ++i) {
      // The rounding errors of a few sums can be large beside those sums.
      if (first[i].values.size() < 16 || Close(mixed[i], first[i], 0)) continue;
      EXPECT_LT(RelativeError(mixed[i], first[i]), 3e-2) << "output " << i << " with bf16";
    }
  });
}

Strings LiveOps(const Graph& graph) {
  Strings ops;
  for (const int index : graph.LiveNodes()) ops.push_back(graph.nodes()[index].op);
  return ops;
}

}  // namespace lockstep::test
