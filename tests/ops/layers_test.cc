// Every layer against float64 loops and finite differences. Sizes are chosen to be awkward: 1,
// primes, and just over a vector, a block or the size at which kernels use threads.

#include <cmath>
#include <numbers>

#include "core/graph/autodiff.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

using reference::Geometry;
using reference::Operands;
using reference::Pool;

double Relu(double x) { return std::max(x, 0.0); }
double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

TEST(Layers, Linear) {
  for (const auto& [input, outputs] : std::vector<std::pair<Shape, int64_t>>{
           {{1, 1}, 1}, {{3, 17}, 5}, {{2, 3, 7}, 33}, {{259, 3}, 67}, {{1, 131}, 19}}) {
    for (const bool bias : {true, false}) {
      CheckLayers(
          {{{"linear", {{"out_features", outputs}, {"bias", bias}}}}, {input}, reference::Linear});
    }
  }
}

TEST(Layers, MatmulWithEveryTransposition) {
  auto random = SeededRandom();
  for (const bool ta : {false, true}) {
    for (const bool tb : {false, true}) {
      const Array a = Array::Normal(ta ? Shape{7, 5} : Shape{5, 7}, random);
      const Array b = Array::Normal(tb ? Shape{19, 7} : Shape{7, 19}, random);
      const Array dy = Array::Normal({5, 19}, random);
      Graph graph(Builtins());
      const std::vector<ValueId> in = {graph.Input({DType::kF32, a.shape}),
                                       graph.Input({DType::kF32, b.shape})};
      const ValueId seed = graph.Input({DType::kF32, dy.shape});
      const ValueId y = Must(graph.Apply("matmul", in, {{"transpose_a", ta}, {"transpose_b", tb}}));
      const auto gradients = Must(Differentiate(graph, y, seed, in));
      const auto out =
          RunGraph(graph, {{in[0], a}, {in[1], b}, {seed, dy}}, {y, *gradients[0], *gradients[1]});
      const auto score = [&](const Array& left, const Array& right) {
        const Array product = reference::Matmul(left, right, ta, tb);
        return std::inner_product(dy.values.begin(), dy.values.end(), product.values.begin(), 0.0);
      };
      EXPECT_TRUE(Close(out[0], reference::Matmul(a, b, ta, tb), 1e-5));
      ExpectGradient(out[1], a, [&](const Array& x) { return score(x, b); }, random);
      ExpectGradient(out[2], b, [&](const Array& x) { return score(a, x); }, random);
    }
  }
}

void CheckConv(const Shape& input, const Attrs& attrs, const Geometry& geometry) {
  CheckLayers(
      {{{"conv2d", attrs}}, {input}, [=](Operands in) { return reference::Conv2d(in, geometry); }});
}

TEST(OneDnnLayers, Conv2d) {
  CheckConv({1, 1, 1, 1}, {{"out_channels", 1}, {"kernel_size", 1}}, {{1, 1}});
  CheckConv({3, 1, 9, 7}, {{"out_channels", 17}, {"kernel_size", 3}, {"padding", 1}},
            {{9, 7}, {1, 1}, {1, 1}});
  CheckConv({2, 19, 5, 4}, {{"out_channels", 21}, {"kernel_size", 3}, {"bias", false}}, {{3, 2}});
  CheckConv({2, 5, 7, 7}, {{"out_channels", 3}, {"kernel_size", 1}, {"stride", 2}},
            {{4, 4}, {2, 2}});
  // Strides that skip pixels, and padding wider than the kernel.
  CheckConv({2, 3, 11, 9},
            {{"out_channels", 4},
             {"kernel_size", Ints{2, 3}},
             {"stride", Ints{4, 2}},
             {"padding", Ints{0, 4}}},
            {{3, 8}, {4, 2}, {0, 4}});
}

TEST(OneDnnLayers, Conv2dWithGroupsDilationAndNamedPadding) {
  CheckConv({2, 6, 8, 7},
            {{"out_channels", 9}, {"kernel_size", 3}, {"groups", 3}, {"dilation", Ints{2, 1}}},
            {{4, 5}, {1, 1}, {0, 0}, {2, 1}});
  CheckConv({2, 19, 6, 5},
            {{"out_channels", 19}, {"kernel_size", 3}, {"groups", 19}, {"padding", 1}},
            {{6, 5}, {1, 1}, {1, 1}});
  CheckConv({2, 2, 5, 6}, {{"out_channels", 3}, {"kernel_size", Ints{2, 4}}, {"padding", "same"}},
            {{5, 6}, {1, 1}, {0, 1}});
  CheckConv({2, 2, 5, 6}, {{"out_channels", 3}, {"kernel_size", 5}, {"padding", "valid"}},
            {{1, 2}});
}

TEST(Layers, LayerNorm) {
  const auto check = [](const Shape& input, const Attrs& attrs, int64_t width, double eps = 1e-5) {
    CheckLayers({{{"layer_norm", attrs}}, {input}, [=](Operands in) {
                   return reference::LayerNorm(in, width, eps);
                 }});
  };
  check({1, 3}, {}, 3);
  check({37, 67}, {{"bias", false}}, 67);
  check({2, 3, 17}, {{"elementwise_affine", false}, {"eps", 0.1}}, 17, 0.1);
  check({2, 3, 4, 5}, {{"normalized_shape", Ints{4, 5}}}, 20);
}

TEST(OneDnnLayers, BatchNorm) {
  const auto expected = [](size_t operands) {
    return [=](Operands in) { return reference::BatchNorm(in.first(operands), 1e-5); };
  };
  CheckLayers({{{"batch_norm1d"}}, {{7, 19}}, expected(3)});
  CheckLayers({{{"batch_norm1d", {{"affine", false}}}}, {{2, 3, 5}}, expected(1)});
  CheckLayers({{{"batch_norm2d"}}, {{3, 33, 5, 3}}, expected(3)});
  CheckLayers({{{"batch_norm2d"}}, {{3, 16, 5, 3}}, expected(3)});
  CheckLayers({{{"batch_norm2d", {{"track_running_stats", false}}}}, {{1, 1, 4, 3}}, expected(3)});
}

TEST(OneDnnLayers, FrozenBatchNormUsesItsRunningStatistics) {
  const auto expected = [](Operands in) { return reference::FixedBatchNorm(in, 1e-5); };
  CheckLayers({{{"batch_norm2d"}}, {{2, 17, 3, 2}}, expected, {"*"}});
  CheckLayers({{{"batch_norm1d"}}, {{1, 5}}, expected, {"*.weight", "*.bias"}});
}

TEST(Layers, Activations) {
  const std::vector<std::pair<LayerSpec, double (*)(double)>> activations = {
      {{"relu"}, Relu},
      {{"sigmoid"}, Sigmoid},
      {{"tanh"}, [](double x) { return std::tanh(x); }},
      {{"silu"}, [](double x) { return x * Sigmoid(x); }},
      {{"gelu"}, [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }},
      {{"gelu", {{"approximate", "tanh"}}}, [](double x) {
         return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) /
                2;
       }}};
  for (const auto& [layer, f] : activations) {
    const auto expected = [f](Operands in) { return reference::Map(in[0], f); };
    CheckLayers({{layer}, {{1, 1}}, expected});
    CheckLayers({{layer}, {{3, 5, 7}}, expected, {}, /*input_scale=*/100});
    CheckLayers({{layer}, {{3, 5471}}, expected, {}, /*input_scale=*/3});
  }
}

// Sigmoid's small values come from an exponential. An absolute tolerance would hide their error.
TEST(Layers, SigmoidIsExactOverItsWholeRange) {
  Array x = Array::Filled({2001}, -INFINITY);
  for (int i = 0; i < 2000; ++i) x.values[i] = static_cast<float>(0.0871 * (i - 1000));
  Graph graph(Builtins());
  const ValueId input = graph.Input({DType::kF32, x.shape});
  const ValueId y = Must(graph.Apply("sigmoid", {input}));
  ForEachCpuVariant([&](int threads) {
    const Array result = RunGraph(graph, {{input, x}}, {y}, threads)[0];
    for (size_t i = 0; i < x.values.size(); ++i)
      ASSERT_NEAR(result.values[i], Sigmoid(x.values[i]), 5e-7 * Sigmoid(x.values[i]))
          << x.values[i];
  });
}

TEST(Layers, ActivationsPassNanOn) {
  for (const char* op : {"relu", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"}) {
    Graph graph(Builtins());
    const ValueId x = graph.Input({DType::kF32, {1}});
    const ValueId y = Must(graph.Apply(op, {x}));
    ForEachCpuVariant([&](int) {
      EXPECT_TRUE(std::isnan(RunGraph(graph, {{x, {{1}, {NAN}}}}, {y})[0].values[0])) << op;
    });
  }
}

TEST(Layers, BatchNormsStatisticsAreExactOverLongColumns) {
  auto random = SeededRandom();
  constexpr int64_t kRows = 100'003;
  const Array values = reference::Map(Array::Normal({kRows, 1}, random),
                                      [](double v) { return static_cast<float>(3 + v); });
  double mean = 0;
  double variance = 0;
  for (const double v : values.values) mean += v / kRows;
  for (const double v : values.values) variance += (v - mean) * (v - mean) / kRows;
  Graph graph(Builtins());
  const ValueId x = graph.Input({DType::kF32, values.shape});
  const auto outputs = Must(
      graph.AddNode("batch_norm", {x}, {{"eps", 1e-5}, {"affine_inputs", 0}, {"fixed", false}}));
  const std::vector<Array> results = RunGraph(graph, {{x, values}}, outputs);
  EXPECT_NEAR(results[1].values[0], mean, 3e-7);
  EXPECT_NEAR(results[2].values[0], variance, 3e-7);
}

void CheckPool(const LayerSpec& layer, const Shape& input, Pool pool, const Ints& kernel,
               const Geometry& geometry) {
  CheckLayers({{layer}, {input}, [=](Operands in) {
                 return reference::Pool2d(in[0], pool, kernel, geometry);
               }});
}

TEST(Layers, MaxPool) {
  CheckPool({"max_pool2d", {{"kernel_size", 2}}}, {2, 17, 7, 5}, Pool::kMax, {2, 2},
            {{3, 2}, {2, 2}});
  CheckPool({"max_pool2d", {{"kernel_size", 3}, {"stride", 2}, {"padding", 1}}}, {5, 33, 11, 10},
            Pool::kMax, {3, 3}, {{6, 5}, {2, 2}, {1, 1}});
  CheckPool(
      {"max_pool2d", {{"kernel_size", Ints{2, 3}}, {"stride", 1}, {"padding", 1}, {"dilation", 2}}},
      {1, 1, 6, 7}, Pool::kMax, {2, 3}, {{6, 5}, {1, 1}, {1, 1}, {2, 2}});
  // The fourth row of windows would start in the padding, so there is none.
  CheckPool({"max_pool2d", {{"kernel_size", 2}, {"padding", Ints{1, 0}}, {"ceil_mode", true}}},
            {2, 3, 5, 5}, Pool::kMax, {2, 2}, {{3, 3}, {2, 2}, {1, 0}});
}

TEST(Layers, MaxPoolAfterRelu) {
  CheckLayers({{{"relu"}, {"max_pool2d", {{"kernel_size", 2}}}}, {{3, 19, 4, 6}}, [](Operands in) {
                 return reference::Pool2d(reference::Map(in[0], Relu), Pool::kMax, {2, 2},
                                          {{2, 3}, {2, 2}});
               }});
}

// The windows overlap, and the last column is in none.
TEST(Layers, MaxPoolAfterAConvolutionWithBias) {
  CheckLayers({{{"conv2d", {{"out_channels", 5}, {"kernel_size", 2}}},
                {"max_pool2d", {{"kernel_size", 3}, {"stride", 2}}}},
               {{2, 3, 8, 7}},
               [](Operands in) {
                 return reference::Pool2d(reference::Conv2d(in, {{7, 6}}), Pool::kMax, {3, 3},
                                          {{3, 2}, {2, 2}});
               }});
}

TEST(Layers, MaxPoolGivesATiesGradientToTheFirstPixel) {
  Graph graph(Builtins());
  const std::vector<ValueId> x = {graph.Input({DType::kF32, {1, 2, 2, 1}})};
  const ValueId dy = graph.Input({DType::kF32, {1, 1, 1, 1}});
  const ValueId y = Must(
      graph.Apply("max_pool2d", x,
                  {{"kernel_size", Ints{2, 2}}, {"stride", Ints{2, 2}}, {"padding", Ints{0, 0}}}));
  const ValueId dx = *Must(Differentiate(graph, y, dy, x))[0];
  EXPECT_THAT(RunGraph(graph, {{x[0], {{4}, {0, 7, 7, 7}}}, {dy, {{1}, {3}}}}, {dx})[0].values,
              ElementsAre(0, 3, 0, 0));
}

TEST(Layers, AveragePool) {
  CheckPool({"avg_pool2d", {{"kernel_size", 2}}}, {2, 16, 8, 6}, Pool::kMeanOfImage, {2, 2},
            {{4, 3}, {2, 2}});
  CheckPool({"avg_pool2d", {{"kernel_size", 2}}}, {2, 17, 7, 5}, Pool::kMeanOfImage, {2, 2},
            {{3, 2}, {2, 2}});
  for (const bool counts_padding : {true, false}) {
    CheckPool({"avg_pool2d",
               {{"kernel_size", 3},
                {"stride", 2},
                {"padding", 1},
                {"ceil_mode", true},
                {"count_include_pad", counts_padding}}},
              {2, 3, 6, 7}, counts_padding ? Pool::kMeanWithPadding : Pool::kMeanOfImage, {3, 3},
              {{4, 4}, {2, 2}, {1, 1}});
  }
  CheckLayers({{{"global_avg_pool2d"}}, {{3, 19, 5, 3}}, [](Operands in) {
                 return Array{
                     {3, 19},
                     reference::Pool2d(in[0], Pool::kMeanOfImage, {5, 3}, {{1, 1}}).values};
               }});
}

TEST(Layers, Embedding) {
  const auto check = [](const Shape& ids, int64_t rows, int64_t width) {
    CheckLayers({{{"embedding", {{"num_embeddings", rows}, {"embedding_dim", width}}}},
                 {ids},
                 reference::Embedding});
  };
  check({1, 1}, 1, 1);
  check({5, 7}, 3, 17);
  check({9, 31}, 263, 67);
}

TEST(Layers, EmbeddingGivesThePaddingRowNoGradient) {
  Graph graph(Builtins());
  const ValueId ids = graph.Input({DType::kI32, {4}});
  const ValueId dy = graph.Input({DType::kF32, {4, 1}});
  const ValueId table =
      Must(graph.Apply("embedding_grad", {ids, dy}, {{"num_embeddings", 3}, {"padding_idx", 1}}));
  EXPECT_THAT(
      RunGraph(graph, {{ids, {{4}, {2, 1, 2, 0}}}, {dy, {{4}, {1, 2, 4, 8}}}}, {table})[0].values,
      ElementsAre(8, 0, 5));
}

TEST(Layers, FlattenAndReshapeKeepPyTorchsOrder) {
  const auto check = [](const LayerSpec& layer, const Shape& output) {
    CheckLayers(
        {{layer}, {{2, 3, 4, 5}}, [=](Operands in) { return Array{output, in[0].values}; }});
  };
  check({"flatten"}, {2, 60});
  check({"flatten", {{"start_dim", 2}}}, {2, 3, 20});
  check({"flatten", {{"end_dim", -2}}}, {2, 12, 5});
  check({"reshape", {{"shape", Ints{2, -1, 3}}}}, {2, 2, 10, 3});
}

TEST(Layers, PermuteInEveryOrder) {
  Ints dims = {0, 1, 2, 3};
  do {
    const auto permute = [&](Operands in) {
      const Shape& from = in[0].shape;
      Array y = Array::Filled({from[0], from[dims[1]], from[dims[2]], from[dims[3]]}, 0);
      for (int64_t i = 0; i < 48; ++i) {
        const Shape at = {i / 24, i / 8 % 3, i / 2 % 4, i % 2};
        y.at({at[0], at[dims[1]], at[dims[2]], at[dims[3]]}) = in[0].at(at);
      }
      return y;
    };
    CheckLayers({{{"permute", {{"dims", dims}}}}, {{2, 3, 4, 2}}, permute});
  } while (std::next_permutation(dims.begin() + 1, dims.end()));
}

TEST(Layers, AddAndMul) {
  const auto fold = [](auto combine) {
    return [=](Operands in) {
      Array y = in[0];
      for (const Array& x : in.subspan(1)) {
        std::ranges::transform(y.values, x.values, y.values.begin(), combine);
      }
      return y;
    };
  };
  for (const auto& inputs : {std::vector<Shape>(2, {1, 1}), std::vector<Shape>(3, {2, 3, 5, 7})}) {
    CheckLayers({{{"add"}}, inputs, fold(std::plus<>())});
    CheckLayers({{{"mul"}}, inputs, fold(std::multiplies<>())});
  }
}

TEST(Layers, Concat) {
  const auto check = [](int64_t dim, size_t axis, const std::vector<Shape>& inputs) {
    CheckLayers({{{"concat", {{"dim", dim}}}}, inputs, [=](Operands in) {
                   return reference::Concat(in, axis);
                 }});
  };
  check(1, 1, {{131, 1}, {131, 127}, {131, 3}});
  check(1, 1, {{2, 3, 4, 5}, {2, 1, 4, 5}});
  check(2, 2, {{2, 3, 4, 5}, {2, 3, 2, 5}});
  check(-1, 3, {{2, 3, 4, 5}, {2, 3, 4, 1}});
}

}  // namespace
}  // namespace lockstep::test
