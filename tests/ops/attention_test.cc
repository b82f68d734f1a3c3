// Attention and its gradient in every precision, against float64 loops on operands that bf16 holds
// exactly. The lengths lie on both sides of the CPU's strips and blocks, and of the GPU's tiles.
// The device is in reproducible mode, so a GPU runs our own kernels.

#include "ops/attention.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "core/graph/autodiff.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

struct AttentionCase {
  int64_t samples, length, heads, kv_heads, head_dim;
  bool causal = true;
  bool packed = false;
  double p = 0;
  bool feeds_products = false;  // If true, the op may store its results as bf16.
  std::optional<int64_t> window;
  Ints segment_lengths;  // Sample n repeats them, from the nth on.
  Shape bias_shape;      // Its first three sizes, if there is a bias.
  std::function<double(int64_t sample, int64_t head, int64_t query, int64_t key)> bias;
};

// A GPU's libraries are slow to start, so devices stay open.
Device& ReproducibleDevice(int threads, Precision precision) {
  static auto& devices = *new std::map<std::pair<int, Precision>, std::unique_ptr<Device>>;
  std::unique_ptr<Device>& device = devices[{threads, precision}];
  if (!device)
    device =
        OpenDeviceUnderTest({.threads = threads, .precision = precision, .deterministic = true});
  return *device;
}

class RoundedAttention {
 public:
  RoundedAttention(const AttentionCase& c, Precision precision)
      : c_(c), precision_(precision), graph_(Builtins(), {precision}) {
    for (const int64_t heads : {c.heads, c.kv_heads, c.kv_heads})
      qkv_.push_back(Draw({c.samples, c.length, heads * c.head_dim}));
    for (const Array& operand : c.packed ? std::vector{reference::Concat(qkv_, 2)} : qkv_)
      operands_.push_back(Feed(DType::kF32, operand));
    std::vector<ValueId> inputs = operands_;
    if (c.bias) inputs.push_back(Feed(DType::kF32, FillBias()));
    if (!c.segment_lengths.empty()) inputs.push_back(Feed(DType::kI32, NumberSegments()));
    if (c.p > 0) position_ = inputs.emplace_back(Feed(DType::kI64, {{3}, {5, 6, 7}}));
    Attrs attrs = {{"heads", c.heads},   {"kv_heads", c.kv_heads},
                   {"packed", c.packed}, {"is_causal", c.causal},
                   {"p", c.p},           {"layer", 3}};
    if (c.window) attrs.Set("window", *c.window);
    if (c.bias) attrs.Set("biased", true);
    a_ = DescribeAttention(graph_.SpecsOf(inputs), attrs);
    outputs_ = {Must(graph_.Apply("attention", inputs, attrs))};
    dy_ = Draw(qkv_[0].shape);
    for (const auto& gradient :
         Must(Differentiate(graph_, outputs_[0], Feed(DType::kF32, dy_), operands_))) {
      outputs_.push_back(gradient.value());
    }
    if (!c.feeds_products) return;
    for (ValueId& output : outputs_) output = TimesIdentity(output);
  }

  Array& operand(size_t index) { return feed_[operands_[index]]; }
  std::vector<Array> Run(int threads) const {
    return RunGraphOn(ReproducibleDevice(threads, precision_), graph_, feed_, outputs_);
  }

  // Takes the inputs of the last samples of a larger batch, and their place in it.
  void TakeLastSamples(const RoundedAttention& batch) {
    for (auto& [id, array] : feed_) {
      const std::vector<double>& all = batch.feed_.at(id).values;
      array.values.assign(all.end() - std::ssize(array.values), all.end());
    }
    feed_.at(position_).values[2] += static_cast<double>(batch.c_.samples - c_.samples);
  }

  // Returns y and the operands' gradients.
  std::vector<Array> Expected() const {
    std::vector<Array> results = {Array::Filled(dy_.shape, 0)};
    for (const Array& operand : qkv_) results.push_back(Array::Filled(operand.shape, 0));
    for (int64_t i = 0; i < a_.samples * a_.heads * a_.length; ++i)
      AddQuery(i / a_.length / a_.heads, i / a_.length % a_.heads, i % a_.length, results);
    if (a_.packed) return {results[0], reference::Concat(std::span(results).subspan(1), 2)};
    return results;
  }

 private:
  Array Draw(const Shape& shape) {
    return reference::Map(Array::Normal(shape, random_),
                          [](double x) { return BFloat16::From(static_cast<float>(x)).ToFloat(); });
  }
  ValueId Feed(DType dtype, const Array& array) {
    const ValueId id = graph_.Input({dtype, array.shape});
    feed_[id] = array;
    return id;
  }
  ValueId TimesIdentity(ValueId id) {
    const Shape shape = graph_.spec(id).shape;
    Array identity = Array::Filled({shape[2], shape[2]}, 0);
    for (int64_t i = 0; i < shape[2]; ++i) identity.at({i, i}) = 1;
    const ValueId rows = graph_.View(id, {shape[0] * shape[1], shape[2]});
    return graph_.View(Must(graph_.Apply("matmul", {rows, Feed(DType::kF32, identity)},
                                         {{"transpose_a", false}, {"transpose_b", false}})),
                       shape);
  }

  const Array& FillBias() {
    const Shape& s = c_.bias_shape;
    bias_.shape = {s[0], s[1], s[2], c_.length};
    for (int64_t row = 0; row < NumElements(s); ++row) {
      for (int64_t key = 0; key < c_.length; ++key)
        bias_.values.push_back(
            static_cast<float>(c_.bias(row / s[2] / s[1], row / s[2] % s[1], row % s[2], key)));
    }
    return bias_;
  }

  double Bias(int64_t sample, int64_t head, int64_t query, int64_t key) const {
    const Shape& s = bias_.shape;
    return c_.bias ? bias_.at({sample % s[0], head % s[1], query % s[2], key}) : 0;
  }

  // Fills `segments_`, and returns ids that come back after two segments.
  Array NumberSegments() {
    for (int64_t sample = 0; sample < c_.samples; ++sample) {
      const size_t end = (sample + 1) * c_.length;
      for (size_t i = sample; segments_.size() < end; ++i) {
        segments_.insert(segments_.end(), c_.segment_lengths[i % c_.segment_lengths.size()],
                         static_cast<double>(i));
      }
      segments_.resize(end);
    }
    return reference::Map({{c_.samples, c_.length}, segments_},
                          [](double segment) { return -std::fmod(segment, 2); });
  }

  bool Sees(int64_t sample, int64_t query, int64_t key) const {
    if ((c_.causal && key > query) || (c_.window && std::abs(key - query) >= *c_.window))
      return false;
    return segments_.empty() ||
           segments_[sample * c_.length + key] == segments_[sample * c_.length + query];
  }

  // Saved runs depend on these draws.
  double DropoutFactor(int64_t sample, int64_t head, int64_t query, int64_t key) const {
    if (!a_.drops) return 1;
    const auto mix = [](uint32_t x) {
      x = (x ^ x >> 16) * 0x85ebca6b;
      x = (x ^ x >> 13) * 0xc2b2ae35;
      return x ^ x >> 16;
    };
    const uint64_t seed = a_.MaskKey({5, 6, 7}, sample, head);
    const uint32_t bits = mix(mix(key * a_.length + query + seed) ^ seed >> 32);
    return bits >> 1 < a_.drop_threshold ? 0 : a_.keep_scale;
  }

  void AddQuery(int64_t sample, int64_t head, int64_t query, std::vector<Array>& results) const {
    const size_t own = dy_.Offset({sample, query, head * a_.head_dim});
    const size_t first = qkv_[1].Offset({sample, 0, head / a_.group() * a_.head_dim});
    const auto at = [&](int64_t key) { return first + key * a_.kv_heads * a_.head_dim; };
    const auto dot = [&](const Array& by_query, const Array& by_key, int64_t key) {
      const double* row = &by_query.values[own];
      return std::inner_product(row, row + a_.head_dim, &by_key.values[at(key)], 0.0);
    };
    const int64_t keys = a_.length;
    const double scale = 1 / std::sqrt(a_.head_dim);
    std::vector<double> weights(keys, -INFINITY), gradients(keys);
    for (int64_t key = 0; key < keys; ++key) {
      if (!Sees(sample, query, key)) continue;
      weights[key] = scale * dot(qkv_[0], qkv_[1], key) + Bias(sample, head, query, key);
      gradients[key] = dot(dy_, qkv_[2], key) * DropoutFactor(sample, head, query, key);
    }
    const double peak = std::ranges::max(weights);
    if (peak == -INFINITY) return;
    for (double& weight : weights) weight = std::exp(weight - peak);
    const double total = std::reduce(weights.begin(), weights.end());
    const double mean =
        std::inner_product(weights.begin(), weights.end(), gradients.begin(), 0.0) / total;
    for (int64_t key = 0; key < keys; ++key) {
      if (weights[key] == 0) continue;
      const double kept = weights[key] / total * DropoutFactor(sample, head, query, key);
      const double slope = scale * weights[key] / total * (gradients[key] - mean);
      for (int64_t i = 0; i < a_.head_dim; ++i) {
        results[0].values[own + i] += kept * qkv_[2].values[at(key) + i];
        results[1].values[own + i] += slope * qkv_[1].values[at(key) + i];
        results[2].values[at(key) + i] += slope * qkv_[0].values[own + i];
        results[3].values[at(key) + i] += kept * dy_.values[own + i];
      }
    }
  }

  AttentionCase c_;
  Precision precision_;
  std::mt19937_64 random_ = SeededRandom();
  Graph graph_;
  Attention a_{};
  std::vector<Array> qkv_;
  Array dy_;
  Array bias_;
  std::vector<double> segments_;
  ValueId position_ = 0;
  std::vector<ValueId> operands_;
  std::vector<ValueId> outputs_;
  std::map<ValueId, Array> feed_;
};

void CheckAttention(const AttentionCase& c, Precision precision) {
  SCOPED_TRACE(
      absl::StrCat(PrecisionName(precision), ", length ", c.length, ", head size ", c.head_dim));
  // The bounds on each element's error and on the relative error of all, by precision.
  constexpr std::array<std::pair<double, double>, 3> kBounds = {
      {{2e-5, 2e-6}, {1e-2, 1.5e-3}, {3e-2, 5e-3}}};
  const auto [each, overall] = kBounds[static_cast<size_t>(precision)];
  const RoundedAttention op(c, precision);
  const std::vector<Array> expected = op.Expected();
  ForEachCpuVariant([&](int threads) {
    const std::vector<Array> results = op.Run(threads);
    for (size_t i = 0; i < results.size(); ++i) {
      EXPECT_TRUE(Close(results[i], expected[i], each)) << "output " << i;
      if (c.length > 1 && c.window != 1) {  // With one key, some gradients are zero.
        EXPECT_LT(RelativeError(results[i], expected[i]), overall) << "output " << i;
      }
    }
  });
}

std::vector<Precision> DevicesPrecisions() {
  const auto& precisions = Must(Builtins().Find<DeviceDef>(DeviceUnderTest()))->precisions;
  return {precisions.begin(), precisions.end()};
}

void CheckInEachPrecision(const std::vector<AttentionCase>& cases) {
  for (const AttentionCase& c : cases) {
    for (const Precision precision : DevicesPrecisions()) CheckAttention(c, precision);
  }
}

TEST(OneDnnAttention, TakesEveryWidthOfHead) {
  CheckInEachPrecision({{1, 140, 1, 1, 64},
                        {1, 135, 1, 1, 128},
                        {1, 37, 2, 1, 72, /*causal=*/false},
                        {1, 35, 2, 1, 264, /*causal=*/true, /*packed=*/true, 0.25},
                        {1, 18, 1, 1, 131, /*causal=*/false}});
}

TEST(OneDnnAttention, AWindowHidesDistantKeys) {
  CheckInEachPrecision({{1, 37, 1, 1, 3, /*causal=*/false, false, 0, false, /*window=*/1},
                        {1, 20, 2, 2, 16, /*causal=*/true, false, 0, false, /*window=*/19},
                        {1, 21, 2, 2, 16, /*causal=*/false, false, 0, false, /*window=*/1000},
                        {1, 150, 2, 1, 24, /*causal=*/true, true, 0.25, true, /*window=*/33},
                        {1, 341, 1, 1, 5, /*causal=*/false, false, 0, false, /*window=*/130}});
}

TEST(OneDnnAttention, AQuerySeesOnlyItsSegment) {
  CheckInEachPrecision(
      {{3, 45, 2, 1, 5, /*causal=*/false, false, 0, false, std::nullopt, {1, 1, 16, 2, 50}},
       {2, 133, 1, 1, 17, /*causal=*/true, true, 0.25, true, std::nullopt, {64, 3, 70}},
       {1, 90, 2, 1, 72, /*causal=*/false, false, 0, false, /*window=*/20, {31, 7}},
       // The second segment starts late in a strip, and the third is longer than a block.
       {1, 600, 1, 1, 4, /*causal=*/true, false, 0, false, std::nullopt, {280, 21, 290}}});
}

TEST(OneDnnAttention, TakesMasksOfRandomSizes) {
  auto random = SeededRandom();
  const auto between = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random);
  };
  for (const int64_t head_dim : {8, 11, 24}) {
    AttentionCase c = {1, between(40, 300), 1, 1, head_dim, /*causal=*/between(0, 1) == 1};
    c.window = between(8, c.length);
    c.segment_lengths = {between(20, 280), between(1, 3), between(1, 70)};
    CheckInEachPrecision({c});
  }
}

constexpr double kLowest = std::numeric_limits<float>::lowest();

AttentionCase Biased(AttentionCase c, Shape shape, decltype(AttentionCase::bias) bias) {
  c.bias_shape = std::move(shape);
  c.bias = std::move(bias);
  return c;
}

double Wavy(int64_t sample, int64_t head, int64_t query, int64_t key) {
  return 2 * std::sin(static_cast<double>(1 + 3 * sample + 5 * head + 7 * query + key * key));
}

TEST(OneDnnAttention, AddsABiasOfEveryShape) {
  for (int bits = 0; bits < 8; ++bits) {
    SCOPED_TRACE(bits);
    const Shape shape = {bits & 1 ? 2 : 1, bits & 2 ? 4 : 1, bits & 4 ? 21 : 1};
    CheckInEachPrecision({Biased({2, 21, 4, 2, 6, /*causal=*/bits % 3 == 0}, shape, Wavy)});
  }
  CheckInEachPrecision(
      {Biased({1, 70, 2, 1, 64, /*causal=*/false, /*packed=*/true, 0.1, true}, {1, 2, 70}, Wavy),
       Biased({1, 35, 2, 1, 136, /*causal=*/true}, {1, 2, 35}, Wavy),
       Biased({1, 291, 1, 1, 5, /*causal=*/false}, {1, 1, 291}, Wavy),
       Biased({2, 75, 1, 1, 5, /*causal=*/false, false, 0.25, false, /*window=*/30, {40, 9}},
              {2, 1, 1}, Wavy),
       // The exponential of this bias alone would overflow.
       Biased({1, 19, 1, 1, 4, /*causal=*/false}, {1, 1, 1},
              [](auto, auto, auto, int64_t key) { return key % 4 == 0 ? 0 : 90; })});
}

// The samples have no padding, some on the right, some on the left, holes, and only padding.
TEST(OneDnnAttention, TakesPaddingMasks) {
  for (const double hidden : {-std::numeric_limits<double>::infinity(), kLowest}) {
    const auto mask = [=](int64_t sample, int64_t, int64_t, int64_t key) {
      const std::array is_padding = {false, key >= 21, key < 37, key % 3 == 0, true};
      return is_padding[sample] ? hidden : 0;
    };
    for (const bool causal : {false, true}) {
      for (const int64_t rows : {1, 75}) {
        SCOPED_TRACE(absl::StrCat(hidden, causal ? ", causal, " : ", ", rows, " rows"));
        CheckInEachPrecision({Biased({5, 75, 2, 1, 8, causal, false, 0.1}, {5, 1, rows}, mask)});
      }
    }
  }
}

TEST(OneDnnAttention, TakesMasksThatDifferBetweenQueries) {
  for (const double hidden : {-std::numeric_limits<double>::infinity(), kLowest}) {
    // A band, in which some queries see nothing.
    const auto mask = [=](int64_t, int64_t head, int64_t query, int64_t key) {
      const bool is_hidden = key > query || key < query - 20 || query == 70 || query > 280;
      return is_hidden ? hidden : static_cast<double>(head) * Wavy(0, 0, query, key);
    };
    CheckInEachPrecision({Biased({1, 300, 2, 2, 4, /*causal=*/false}, {1, 2, 300}, mask)});
  }
}

TEST(Attention, PassesOnANanInTheBias) {
  const auto bias = [](int64_t, int64_t, int64_t query, int64_t key) {
    if (key < 30) return 0.0;
    return query == 5 && key == 39 ? NAN : kLowest;
  };
  const Array y = RoundedAttention(Biased({1, 40, 1, 1, 4, /*causal=*/false}, {1, 1, 40}, bias),
                                   Precision::kFp32)
                      .Run(1)[0];
  EXPECT_TRUE(std::isnan(y.at({0, 5, 0})));
  EXPECT_TRUE(std::isfinite(y.at({0, 6, 0})));
}

TEST(Attention, RefusesMisshapenBiasesAndImpossibleSettings) {
  Graph graph(Builtins());
  const Attrs attrs = {{"heads", 2}, {"kv_heads", 2}, {"packed", true}, {"is_causal", false},
                       {"p", 0.0},   {"layer", 0},    {"biased", true}};
  const auto apply = [&](const std::vector<Shape>& shapes, const Attrs& settings) {
    std::vector<ValueId> inputs;
    inputs.reserve(shapes.size());
    for (const Shape& shape : shapes) inputs.push_back(graph.Input({DType::kF32, shape}));
    return graph.Apply("attention", inputs, settings).status();
  };
  const std::vector<Shape> valid = {{3, 5, 12}, {3, 1, 1, 5}};
  EXPECT_OK(apply(valid, attrs));
  for (const Shape& bias : std::vector<Shape>{
           {}, {5}, {3, 1, 5}, {2, 1, 1, 5}, {1, 3, 1, 5}, {1, 1, 4, 5}, {1, 1, 5, 1}})
    EXPECT_TRUE(FailsWith(apply({valid[0], bias}, attrs), {"expected inputs"}));
  EXPECT_TRUE(FailsWith(apply({valid[0]}, attrs.With("p", 0.5)), {"expected inputs"}));
  EXPECT_TRUE(FailsWith(apply({{3, 0, 12}, {3, 1, 1, 0}}, attrs), {"empty"}));
  EXPECT_TRUE(FailsWith(apply(valid, attrs.With("heads", int64_t{1} << 62)), {"more heads"}));
  EXPECT_TRUE(FailsWith(apply(valid, attrs.With("scale", 0.0)), {"scale"}));
  EXPECT_TRUE(FailsWith(apply(valid, attrs.With("p", 1.5)), {"p must"}));
}

TEST(OneDnnAttention, ASamplesBitsDoNotDependOnItsBatch) {
  for (const Precision precision : DevicesPrecisions()) {
    AttentionCase c = {3, 40, 4, 2, 8, true, false, 0.25, false, /*window=*/25, {9, 30}};
    const RoundedAttention batch(c, precision);
    c.samples = 1;
    RoundedAttention alone(c, precision);
    alone.TakeLastSamples(batch);
    const std::vector<Array> all = batch.Run(1);
    const std::vector<Array> last = alone.Run(1);
    for (size_t i = 0; i < all.size(); ++i) {
      EXPECT_TRUE(
          std::ranges::equal(last[i].values, std::span(all[i].values).last(last[i].values.size())))
          << PrecisionName(precision) << ", output " << i;
    }
  }
}

TEST(Attention, RefusesAnEmptyWindowAndMisshapenSegmentIds) {
  Graph graph(Builtins());
  const ValueId qkv = graph.Input({DType::kF32, {2, 5, 12}});
  const Attrs attrs = {{"heads", 1},        {"kv_heads", 1}, {"packed", true},
                       {"is_causal", true}, {"p", 0.0},      {"layer", 0}};
  EXPECT_OK(graph.Apply("attention", {qkv, graph.Input({DType::kI32, {2, 5}})}, attrs).status());
  EXPECT_FALSE(graph.Apply("attention", {qkv, graph.Input({DType::kI32, {2, 4}})}, attrs).ok());
  EXPECT_FALSE(graph.Apply("attention", {qkv}, attrs.With("window", 0)).ok());
}

TEST(Attention, SumsOverSeveralBlocksOfKeys) {
  CheckAttention({1, 531, 2, 1, 5, /*causal=*/true, /*packed=*/false, 0.25}, Precision::kFp32);
  CheckAttention({1, 257, 1, 1, 9, /*causal=*/false}, Precision::kFp32);
}

TEST(OneDnnAttention, Bf16MatchesFloat64) {
  for (const AttentionCase& c : std::vector<AttentionCase>{
           {1, 1, 1, 1, 1},
           {2, 33, 4, 2, 5, /*causal=*/false},
           {2, 128, 2, 2, 64, /*causal=*/true, /*packed=*/true, 0, /*feeds_products=*/true},
           {1, 71, 6, 2, 17, /*causal=*/true, /*packed=*/false, 0.25, /*feeds_products=*/true},
           {1, 19, 2, 1, 131, /*causal=*/false, /*packed=*/true, 0.5},
           {1, 531, 2, 1, 5, /*causal=*/true, /*packed=*/false, 0.25},
           {1, 257, 1, 1, 8, /*causal=*/false}}) {
    CheckAttention(c, Precision::kBf16);
  }
}

TEST(OneDnnAttention, ThreadsChangeNoBitInBf16) {
  const RoundedAttention op({2, 101, 6, 2, 12, true, false, 0.25}, Precision::kBf16);
  const std::vector<Array> expected = op.Run(1);
  for (const int threads : {2, 5}) {
    const std::vector<Array> results = op.Run(threads);
    for (size_t i = 0; i < results.size(); ++i) EXPECT_TRUE(Close(results[i], expected[i], 0));
  }
}

TEST(OneDnnAttention, Bf16TakesHugeScoresAndPassesNanOn) {
  RoundedAttention op({1, 300, 1, 1, 4}, Precision::kBf16);
  op.operand(0) = reference::Map(op.operand(0), [](double x) { return 4096 * x; });
  for (const Array& result : op.Run(1))
    EXPECT_TRUE(std::ranges::all_of(result.values, [](double x) { return std::isfinite(x); }));
  op.operand(1).at({0, 18, 0}) = NAN;
  const std::vector<Array> results = op.Run(1);
  EXPECT_TRUE(std::isfinite(results[0].at({0, 17, 0})));
  for (const Array& result : results) {
    for (const int64_t position : {18, 299}) EXPECT_TRUE(std::isnan(result.at({0, position, 0})));
  }
}

}  // namespace
}  // namespace lockstep::test
