// Matrix products and convolutions at sizes that reach each of the CPU's ways to compute them, and
// the edges of their blocks. Every element is compared with a float64 loop.

#include <cmath>

#include "core/graph/autodiff.h"
#include "ops/cached_attention.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

Attrs Transposing(bool a, bool b) { return {{"transpose_a", a}, {"transpose_b", b}}; }

// The tolerance is relative to the typical element, since a sum's rounding error scales with that.
void ExpectExact(const Array& actual, const Array& expected) {
  ASSERT_EQ(actual.shape, expected.shape);
  double squares = 0;
  for (const double value : expected.values) squares += value * value;
  const double bound = 1e-5 * std::sqrt(squares / expected.values.size());
  int64_t wrong = 0;
  for (size_t i = 0; i < expected.values.size(); ++i)
    wrong += std::abs(actual.values[i] - expected.values[i]) <= bound ? 0 : 1;
  EXPECT_EQ(wrong, 0);
}

class Inputs {
 public:
  ValueId Add(const Shape& shape) {
    const ValueId id = graph.Input({DType::kF32, shape});
    feed[id] = reference::Map(Array::Normal(shape, random),
                              [](double v) { return static_cast<float>(v); });
    return id;
  }

  std::mt19937_64 random = SeededRandom();
  Graph graph{Builtins()};
  std::map<ValueId, Array> feed;
};

// Checks relu(a b + bias) and other + a b, each of which may run as one fused kernel.
void CheckProduct(int64_t m, int64_t n, int64_t k, bool ta, bool tb) {
  SCOPED_TRACE(
      absl::StrCat(m, " x ", n, " x ", k, ", transposing ", ta ? "a " : "", tb ? "b" : ""));
  Inputs in;
  const ValueId a = in.Add(ta ? Shape{k, m} : Shape{m, k});
  const ValueId b = in.Add(tb ? Shape{n, k} : Shape{k, n});
  const ValueId bias = in.Add({n});
  const ValueId other = in.Add({m, n});
  const auto apply = [&](const char* op, const std::vector<ValueId>& inputs) {
    return Must(in.graph.Apply(op, inputs, Transposing(ta, tb)));
  };
  const ValueId plain = apply("matmul", {a, b});
  const ValueId rectified = apply("relu", {apply("matmul", {a, b, bias})});
  const ValueId sum = apply("add", {other, apply("matmul", {a, b})});
  const ValueId both = apply("add", {rectified, sum});

  const Array product = reference::Matmul(in.feed[a], in.feed[b], ta, tb);
  Array expected = product;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    expected.values[i] +=
        in.feed[other].values[i] + std::max(product.values[i] + in.feed[bias].values[i % n], 0.0);
  }
  ForEachCpuVariant([&](int threads) {
    const std::vector<Array> results = RunGraph(in.graph, in.feed, {plain, both}, threads);
    ExpectExact(results[0], product);
    ExpectExact(results[1], expected);
  });
}

TEST(Products, MatchFloat64AcrossTheEdgesOfBlocks) {
  for (const auto& [m, n, k] : std::vector<std::array<int64_t, 3>>{
           {7, 65, 257}, {101, 31, 40}, {50, 263, 19}, {16, 70, 530}, {3, 4200, 5}, {64, 64, 16}}) {
    for (const int flags : {0, 1, 2, 3}) CheckProduct(m, n, k, flags & 1, flags & 2);
  }
}

TEST(Products, MatchFloat64AtRandomSizes) {
  auto random = SeededRandom();
  const auto size = [&] { return static_cast<int64_t>(1 + random() % (2 << random() % 7)); };
  for (int round = 0; round < 20; ++round)
    CheckProduct(size(), size(), 4 + size(), random() % 2, random() % 2);
}

// Checks other * (a b + bias), and other + a b as it is stored over `other`. Only b may be bf16, so
// the result is as exact as any in float32.
void CheckStreamedProduct(int64_t m, int64_t n, int64_t k, bool tb, DType weights) {
  SCOPED_TRACE(
      absl::StrCat(m, " x ", n, " x ", k, tb ? ", transposed " : ", ", DTypeName(weights)));
  Inputs in;
  const ValueId a = in.Add({m, k});
  const ValueId given = in.Add(tb ? Shape{n, k} : Shape{k, n});
  const ValueId bias = in.Add({n});
  const ValueId other = in.Add({m, n});
  const ValueId addend = in.Add({m, n});
  Attrs attrs = Transposing(false, tb).With(kStreamsWeights, true);
  if (m == 1) attrs.Set("is_brief", true);
  const auto apply = [&](const char* op, const std::vector<ValueId>& inputs) {
    return Must(in.graph.Apply(op, inputs, attrs));
  };
  const ValueId b = Must(in.graph.Apply("affine", {given}, {{"factor", 1.0}, {"offset", 0.0}}));
  const ValueId scaled = apply("mul", {other, apply("matmul", {a, b, bias})});
  const ValueId sum = apply("add", {addend, apply("matmul", {a, b})});
  std::vector<DType> dtypes(in.graph.values().size(), DType::kF32);
  dtypes[b] = weights;
  in.graph.SetTypes(dtypes);

  const Array held = reference::Map(in.feed[given], [&](double v) {
    return weights == DType::kBF16 ? BFloat16::From(static_cast<float>(v)).ToFloat() : v;
  });
  std::vector<Array> expected(2, reference::Matmul(in.feed[a], held, false, tb));
  for (int64_t i = 0; i < m * n; ++i) {
    expected[0].values[i] += in.feed[bias].values[i % n];
    expected[0].values[i] *= in.feed[other].values[i];
    expected[1].values[i] += in.feed[addend].values[i];
  }
  ForEachCpuVariant([&](int threads) {
    const std::vector<Array> results =
        RunGraph(in.graph, in.feed, {scaled, sum}, threads, {{sum, addend}});
    ExpectExact(results[0], expected[0]);
    ExpectExact(results[1], expected[1]);
  });
}

TEST(Products, ThatStreamTheirWeightsMatchFloat64) {
  if (DeviceUnderTest() != "cpu") GTEST_SKIP() << "only the CPU widens weights";
  for (const auto& [m, n, k] : std::vector<std::array<int64_t, 3>>{
           {1, 341, 210}, {1, 3, 5}, {7, 131, 37}, {16, 64, 16}, {21, 6, 4100}, {18, 4100, 2}}) {
    for (const bool tb : {false, true}) {
      for (const DType weights : {DType::kF32, DType::kBF16})
        CheckStreamedProduct(m, n, k, tb, weights);
    }
  }
}

struct ConvolutionCase {
  Shape input;  // [N, H, W, C]
  int64_t filters;
  Ints kernel = {3, 3};
  Ints padding = {1, 1};
  Ints stride = {1, 1};
  Ints dilation = {1, 1};
};

// Returns y, dx and dfilters.
std::array<Array, 3> ConvolveInFloat64(const ConvolutionCase& c, const Array& x,
                                       const Array& filters, const Array& bias, const Array& dy) {
  std::array results = {Array::Filled(dy.shape, 0), Array::Filled(x.shape, 0),
                        Array::Filled(filters.shape, 0)};
  const int64_t channels = x.shape[3];
  const int64_t taps = c.kernel[0] * c.kernel[1];
  for (int64_t out = 0; out < std::ssize(dy.values); ++out) {
    const int64_t filter = out % c.filters;
    const int64_t pixel = out / c.filters;
    double& y = results[0].values[out] = bias.values[filter];
    const double upstream = dy.values[out];
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t row = pixel / dy.shape[2] % dy.shape[1] * c.stride[0] +
                          tap / c.kernel[1] * c.dilation[0] - c.padding[0];
      const int64_t column =
          pixel % dy.shape[2] * c.stride[1] + tap % c.kernel[1] * c.dilation[1] - c.padding[1];
      if (row < 0 || row >= x.shape[1] || column < 0 || column >= x.shape[2]) continue;
      const int64_t at =
          ((pixel / dy.shape[2] / dy.shape[1] * x.shape[1] + row) * x.shape[2] + column) * channels;
      for (int64_t i = 0, weight = filter * channels * taps + tap; i < channels;
           ++i, weight += taps) {
        y += x.values[at + i] * filters.values[weight];
        results[1].values[at + i] += upstream * filters.values[weight];
        results[2].values[weight] += upstream * x.values[at + i];
      }
    }
  }
  return results;
}

void CheckConvolution(const ConvolutionCase& c) {
  SCOPED_TRACE(absl::StrCat(FormatShape(c.input), " with ", c.filters, " filters"));
  Inputs in;
  const std::vector<ValueId> operands = {in.Add(c.input),
                                         in.Add({c.filters, c.input[3], c.kernel[0], c.kernel[1]}),
                                         in.Add({c.filters})};
  const Attrs attrs = {{"kernel_size", c.kernel},
                       {"padding", c.padding},
                       {"stride", c.stride},
                       {"dilation", c.dilation},
                       {"groups", 1}};
  const ValueId y = Must(in.graph.Apply("conv2d", operands, attrs));
  const ValueId dy = in.Add(Shape(in.graph.spec(y).shape));
  const auto gradients = Must(Differentiate(in.graph, y, dy, operands));
  const auto expected = ConvolveInFloat64(c, in.feed[operands[0]], in.feed[operands[1]],
                                          in.feed[operands[2]], in.feed[dy]);
  ForEachCpuVariant([&](int threads) {
    const std::vector<Array> results =
        RunGraph(in.graph, in.feed, {y, *gradients[0], *gradients[1]}, threads);
    for (size_t i = 0; i < results.size(); ++i) ExpectExact(results[i], expected[i]);
  });
}

TEST(Convolutions, OfThreeByThreeFiltersOverManyChannels) {
  CheckConvolution({{3, 13, 9, 17}, 21});
  CheckConvolution({{5, 6, 8, 16}, 70, {3, 3}, {0, 1}});
  CheckConvolution({{2, 4, 5, 33}, 16, {3, 3}, {2, 3}});
}

TEST(Convolutions, OfFewChannels) {
  CheckConvolution({{17, 17, 15, 1}, 32});
  CheckConvolution({{2, 29, 26, 3}, 9, {7, 5}, {3, 2}, {2, 3}});
  CheckConvolution({{5, 17, 15, 1}, 259, {2, 2}, {0, 1}});
}

TEST(Convolutions, OfManyFiltersOverFewPixels) {
  CheckConvolution({{3, 2, 2, 31}, 260});
  CheckConvolution({{2, 5, 4, 64}, 19, {3, 3}, {1, 1}, {2, 2}});
  CheckConvolution({{2, 7, 6, 2}, 40, {2, 3}, {1, 0}, {3, 1}, {2, 2}});
  CheckConvolution({{40, 6, 5, 2}, 600, {1, 1}, {0, 0}});
}

TEST(OneDnnLayers, ConvolutionsOfManyChannelsAndPixels) {
  CheckConvolution({{3, 11, 9, 17}, 5, {2, 4}, {1, 2}, {2, 1}});
  CheckConvolution({{2, 9, 9, 19}, 18, {1, 1}, {0, 0}});
}

}  // namespace
}  // namespace lockstep::test
