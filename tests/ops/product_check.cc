#include "tests/ops/product_check.h"

#include <numeric>

#include "core/graph/autodiff.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

std::vector<ValueId> AddOperands(Graph& graph, const ProductCase& c) {
  std::vector<ValueId> ids;
  ids.reserve(c.operands.size());
  for (const Shape& shape : c.operands) ids.push_back(graph.Input({DType::kF32, shape}));
  return ids;
}

}  // namespace

void CheckProduct(const ProductCase& c) {
  auto random = SeededRandom();
  const auto draw = [&](const Shape& shape) {
    return reference::Map(Array::Normal(shape, random), [&](double x) {
      return c.operand_scale * BFloat16::From(static_cast<float>(x)).ToFloat();
    });
  };
  Graph graph(Builtins());
  const std::vector<ValueId> ids = AddOperands(graph, c);
  std::map<ValueId, Array> feed;
  std::vector<Array> operands;
  for (const ValueId id : ids) feed[id] = operands.emplace_back(draw(graph.spec(id).shape));
  std::vector outputs = {Must(c.apply(graph, ids))};
  const Array expected = c.expected(operands);
  ASSERT_EQ(graph.spec(outputs[0]).shape, expected.shape);
  const ValueId dy = graph.Input({DType::kF32, expected.shape});
  const std::vector<double>& upstream = (feed[dy] = draw(expected.shape)).values;
  for (const auto& gradient : Must(Differentiate(graph, outputs[0], dy, ids)))
    outputs.push_back(gradient.value());

  const std::vector<Array> exact = RunGraph(graph, feed, outputs);
  EXPECT_TRUE(Close(exact[0], expected, 3e-5));
  for (size_t i = 0; i < operands.size(); ++i) {
    SCOPED_TRACE(absl::StrCat("gradient of operand ", i));
    const auto loss = [&](const Array& changed) {
      std::vector<Array> all = operands;
      all[i] = changed;
      return std::inner_product(upstream.begin(), upstream.end(), c.expected(all).values.begin(),
                                0.0);
    };
    ExpectGradient(exact[i + 1], operands[i], loss, random);
  }
  for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
    graph.set_options({precision});
    ForEachCpuVariant([&](int threads) {
      const std::vector<Array> results = RunGraph(graph, feed, outputs, threads);
      for (size_t i = 0; i < results.size(); ++i) {
        EXPECT_LT(RelativeError(results[i], exact[i]),
                  precision == Precision::kBf16 ? c.bf16_error : 1e-5)
            << PrecisionName(precision) << ", result " << i << ", " << threads << " threads";
      }
    });
  }
}

absl::Status InferProduct(const ProductCase& c) {
  Graph graph(Builtins());
  return c.apply(graph, AddOperands(graph, c)).status();
}

}  // namespace lockstep::test
