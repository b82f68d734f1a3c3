#include <cmath>

#include "core/graph/autodiff.h"
#include "tests/ops/product_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

// The formulas of PyTorch's manual.
struct RecurrentCase {
  std::string cell;
  bool reverse;
  int64_t steps, samples, units;

  bool is_lstm() const { return cell == "lstm"; }
  int64_t width() const { return units * (is_lstm() ? 4 : cell == "gru" ? 3 : 1); }

  // `x` and `p` are one unit's projections of the input and of the previous h.
  double NextH(const double* x, const double* p, double h, double& c) const {
    const auto sum = [&](int64_t gate) { return x[gate * units] + p[gate * units]; };
    const auto sigmoid = [&](int64_t gate) { return 1 / (1 + std::exp(-sum(gate))); };
    if (cell == "rnn_tanh") return std::tanh(sum(0));
    if (cell == "rnn_relu") return std::max(sum(0), 0.0);
    if (cell == "gru")
      return (1 - sigmoid(1)) * std::tanh(x[2 * units] + sigmoid(0) * p[2 * units]) +
             sigmoid(1) * h;
    c = sigmoid(1) * c + sigmoid(0) * std::tanh(sum(2));
    return sigmoid(3) * std::tanh(c);
  }

  Array operator()(reference::Operands in) const {
    Array y = Array::Filled({steps + (is_lstm() ? 1 : 0), samples, units}, 0);
    std::vector<double> h = in[3].values, c = in.back().values;
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t time = reverse ? steps - 1 - step : step;
      for (int64_t n = 0; n < samples; ++n) {
        std::vector<double> p = in[2].values;
        for (int64_t i = 0; i < width() * units; ++i)
          p[i / units] += in[1].values[i] * h[n * units + i % units];
        for (int64_t u = 0, at = n * units; u < units; ++u, ++at)
          h[at] = NextH(&in[0].values[(time * samples + n) * width() + u], &p[u], h[at], c[at]);
      }
      std::ranges::copy(h, &y.at({time, 0, 0}));
    }
    if (is_lstm()) std::ranges::copy(c, &y.at({steps, 0, 0}));
    return y;
  }

  ProductCase AsProduct() const {
    std::vector<Shape> operands = {{steps, samples, width()}, {width(), units}, {width()}};
    operands.resize(is_lstm() ? 5 : 4, {samples, units});
    const Attrs attrs = {{"cell", cell}, {"reverse", reverse}};
    // Where rounding flips a ReLU, a whole term of the gradient comes or goes.
    return {operands,
            [=](Graph& graph, const std::vector<ValueId>& in) {
              return graph.Apply("recurrent", in, attrs);
            },
            *this, /*operand_scale=*/units > 16 ? 0.125 : 0.5,
            /*bf16_error=*/cell == "rnn_relu" ? 0.1 : 1e-2};
  }
};

constexpr std::array kCellNames = {"lstm", "gru", "rnn_tanh", "rnn_relu"};

TEST(OneDnnRecurrent, MatchesFloat64) {
  for (const std::string cell : kCellNames) {
    for (const bool reverse : {false, true}) {
      SCOPED_TRACE(cell + (reverse ? ", reversed" : ""));
      CheckProduct(RecurrentCase{cell, reverse, 1, 2, 9}.AsProduct());
      CheckProduct(RecurrentCase{cell, reverse, 7, 3, 5}.AsProduct());
      CheckProduct(RecurrentCase{cell, reverse, 4, 9, 37}.AsProduct());
    }
  }
}

TEST(OneDnnRecurrent, ThreadsChangeNoBit) {
  auto random = SeededRandom();
  const ProductCase c = RecurrentCase{"lstm", false, 3, 101, 67}.AsProduct();
  for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
    Graph graph(Builtins(), {precision});
    std::map<ValueId, Array> feed;
    const auto input = [&](const Shape& shape) {
      const ValueId id = graph.Input({DType::kF32, shape});
      feed[id] = Array::Normal(shape, random);
      return id;
    };
    std::vector<ValueId> operands(c.operands.size());
    std::ranges::transform(c.operands, operands.begin(), input);
    std::vector outputs = {Must(c.apply(graph, operands))};
    const ValueId dy = input({4, 101, 67});
    for (const auto& gradient : Must(Differentiate(graph, outputs[0], dy, operands)))
      outputs.push_back(gradient.value());
    const std::vector<Array> alone = RunGraph(graph, feed, outputs);
    const std::vector<Array> together = RunGraph(graph, feed, outputs, 3);
    for (size_t i = 0; i < alone.size(); ++i) EXPECT_TRUE(Close(together[i], alone[i], 0)) << i;
  }
}

// With these gates, a GRU's h and an LSTM's c pass unchanged through all steps.
TEST(OneDnnRecurrent, TheStateStaysFloat32InBf16) {
  const double state = 1 + 0x1p-15;
  for (const std::string cell : {"lstm", "gru"}) {
    const RecurrentCase layer = {cell, false, 5, 1, 1};
    const ProductCase c = layer.AsProduct();
    Graph graph(Builtins(), {Precision::kBf16});
    std::map<ValueId, Array> feed;
    std::vector<ValueId> operands;
    for (const Shape& shape : c.operands) {
      const double value = operands.size() >= 3 ? state : 0;
      feed[operands.emplace_back(graph.Input({DType::kF32, shape}))] = Array::Filled(shape, value);
    }
    feed[operands[2]].values[1] = 50;
    EXPECT_NEAR(RunGraph(graph, feed, {Must(c.apply(graph, operands))})[0].values.back(), state,
                1e-6)
        << cell;
  }
}

TEST(Recurrent, RefusesMisshapenOperands) {
  EXPECT_TRUE(FailsWith(InferProduct(RecurrentCase{"peephole", false, 2, 3, 4}.AsProduct()),
                        {"cell must be"}));
  for (const std::string cell : kCellNames) {
    const ProductCase valid = RecurrentCase{cell, false, 2, 3, 4}.AsProduct();
    EXPECT_OK(InferProduct(valid));
    EXPECT_TRUE(
        FailsWith(InferProduct(RecurrentCase{cell, false, 0, 3, 4}.AsProduct()), {"empty"}));
    for (size_t i = 0; i < valid.operands.size(); ++i) {
      std::array wrong = {valid, valid, valid};
      wrong[0].operands.resize(i);
      wrong[1].operands[i].pop_back();
      ++wrong[2].operands[i].back();
      for (const ProductCase& c : wrong)
        EXPECT_TRUE(absl::IsInvalidArgument(InferProduct(c))) << testing::PrintToString(c.operands);
    }
  }
}

}  // namespace
}  // namespace lockstep::test
