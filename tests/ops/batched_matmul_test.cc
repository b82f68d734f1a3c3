#include "core/graph/work.h"
#include "tests/ops/product_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

ProductCase BatchedProduct(int64_t count, int64_t m, int64_t k, int64_t n, bool transpose_a = false,
                           bool transpose_b = false) {
  const auto apply = [=](Graph& graph, const std::vector<ValueId>& in) {
    return graph.Apply("batched_matmul", in,
                       {{"transpose_a", transpose_a}, {"transpose_b", transpose_b}});
  };
  const auto expected = [=](reference::Operands in) {
    Array c = Array::Filled({count, m, n}, 0);
    for (int64_t at = 0; at < count * m * n; ++at) {
      const int64_t matrix = at / (m * n), row = at / n % m, column = at % n;
      for (int64_t i = 0; i < k; ++i) {
        c.values[at] +=
            in[0].values[matrix * m * k + (transpose_a ? i * m + row : row * k + i)] *
            in[1].values[matrix * k * n + (transpose_b ? column * k + i : i * n + column)];
      }
    }
    return c;
  };
  return {{transpose_a ? Shape{count, k, m} : Shape{count, m, k},
           transpose_b ? Shape{count, n, k} : Shape{count, k, n}},
          apply,
          expected,
          /*operand_scale=*/0.5,
          /*bf16_error=*/1e-5};
}

TEST(OneDnnBatchedMatmul, MatchesFloat64InEachOrientation) {
  for (const bool transpose_a : {false, true}) {
    for (const bool transpose_b : {false, true}) {
      SCOPED_TRACE(absl::StrCat("transposed: ", transpose_a, " ", transpose_b));
      CheckProduct(BatchedProduct(1, 1, 1, 1, transpose_a, transpose_b));
      CheckProduct(BatchedProduct(3, 5, 7, 1, transpose_a, transpose_b));
      // Threads share the matrices of the first, and the one matrix of the second.
      CheckProduct(BatchedProduct(7, 33, 41, 50, transpose_a, transpose_b));
      CheckProduct(BatchedProduct(1, 101, 70, 67, transpose_a, transpose_b));
    }
  }
}

TEST(BatchedMatmul, TakesMoreMatricesThanOneCallOfALibraryDoes) {
  CheckProduct(BatchedProduct(65'601, 1, 3, 1));
}

// The doubles stop the process if a product of this size reaches cuBLASLt unaligned. A second
// product makes the first one's result bf16.
TEST(BatchedMatmul, TakesLargeMatricesOfOddSizesInBf16) {
  auto random = SeededRandom();
  const ProductCase large = BatchedProduct(31, 129, 131, 259);
  const ProductCase small = BatchedProduct(31, 129, 259, 2);
  Graph graph(Builtins(), {Precision::kBf16});
  std::map<ValueId, Array> feed;
  for (const Shape& shape : {large.operands[0], large.operands[1], small.operands[1]})
    feed[graph.Input({DType::kF32, shape})] = Array::Normal(shape, random);
  const ValueId y = Must(small.apply(graph, {Must(large.apply(graph, {0, 1})), 2}));
  const Array expected =
      small.expected(std::array{large.expected(std::array{feed[0], feed[1]}), feed[2]});
  EXPECT_LT(RelativeError(RunGraph(graph, feed, {y})[0], expected), 6e-3);
}

TEST(OneDnnBatchedMatmul, ThreadsChangeNoBit) {
  auto random = SeededRandom();
  const ProductCase c = BatchedProduct(2, 130, 90, 110, false, true);
  for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
    Graph graph(Builtins(), {precision});
    std::map<ValueId, Array> feed;
    for (const Shape& shape : c.operands)
      feed[graph.Input({DType::kF32, shape})] = Array::Normal(shape, random);
    const ValueId y = Must(c.apply(graph, {0, 1}));
    const Array alone = RunGraph(graph, feed, {y})[0];
    for (const int threads : {2, 5})
      EXPECT_TRUE(Close(RunGraph(graph, feed, {y}, threads)[0], alone, 0));
  }
}

TEST(BatchedMatmul, CountsItsFlops) {
  for (const bool transposes : {false, true}) {
    const ProductCase c = BatchedProduct(2, 3, 5, 7, transposes, transposes);
    Graph graph(Builtins());
    Must(c.apply(graph, {graph.Input({DType::kF32, c.operands[0]}),
                         graph.Input({DType::kF32, c.operands[1]})}));
    EXPECT_EQ(FlopsOf(graph, graph.nodes().back()), 2 * (2 * 3 * 5 * 7));
  }
}

TEST(BatchedMatmul, RefusesMisshapenOperands) {
  ProductCase c = BatchedProduct(2, 3, 5, 7);
  for (const std::vector<Shape>& operands :
       std::vector<std::vector<Shape>>{{},
                                       {{2, 3, 5}},
                                       {{3, 5}, {5, 7}},
                                       {{2, 3, 5}, {1, 5, 7}},
                                       {{2, 3, 5}, {2, 4, 7}},
                                       {{2, 0, 5}, {2, 5, 7}},
                                       {{2, 3, 5}, {2, 5, 7}, {7}},
                                       {{1, 1 << 30, 1}, {1, 1, 1 << 30}}}) {
    c.operands = operands;
    EXPECT_TRUE(absl::IsInvalidArgument(InferProduct(c))) << testing::PrintToString(operands);
  }
}

}  // namespace
}  // namespace lockstep::test
