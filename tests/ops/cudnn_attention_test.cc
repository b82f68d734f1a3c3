// cuDNN's attention with each of its features, against float64 loops. A case fails if another
// kernel runs in its place. The lengths span several of cuDNN's tiles.

#include <cmath>
#include <numeric>

#include "absl/strings/match.h"
#include "core/graph/autodiff.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

struct FusedCase {
  std::string name;
  int64_t length;
  int64_t heads = 2, kv_heads = 2, head_dim = 32;
  bool causal = true;
  bool packed = false;
  int64_t window = 1 << 20;
  Ints segment_lengths;  // Sample n repeats them, from the nth on.
  double p = 0;
  int64_t layer = 3;
};

bool DoublesHave(std::string_view setting) {
  const char* settings = std::getenv("LOCKSTEP_DOUBLES");
  return settings != nullptr && absl::StrContains(settings, setting);
}

class FusedAttention {
 public:
  static constexpr int64_t kSamples = 2;

  explicit FusedAttention(const FusedCase& c, Precision precision = Precision::kBf16)
      : c_(c), graph_(Builtins(), {precision}) {
    for (const int64_t heads : {c.heads, c.kv_heads, c.kv_heads, c.heads}) {
      tensors_.push_back(
          reference::Map(Array::Normal({kSamples, c.length, heads * c.head_dim}, random_),
                         [](double x) { return BFloat16::From(static_cast<float>(x)).ToFloat(); }));
    }
    for (const Array& operand : Operands(tensors_)) operands_.push_back(Feed(DType::kF32, operand));
    std::vector<ValueId> inputs = operands_;
    const Array ids = NumberSegments();
    if (!c.segment_lengths.empty()) inputs.push_back(Feed(DType::kI32, ids));
    if (c.p > 0) position_ = inputs.emplace_back(Feed(DType::kI64, {{3}, {5, 6, 7}}));
    outputs_ = {Must(graph_.Apply("attention", inputs,
                                  {{"heads", c.heads},
                                   {"kv_heads", c.kv_heads},
                                   {"packed", c.packed},
                                   {"is_causal", c.causal},
                                   {"window", c.window},
                                   {"p", c.p},
                                   {"layer", c.layer}}))};
    for (const auto& gradient :
         Must(Differentiate(graph_, outputs_[0], Feed(DType::kF32, tensors_[kDy]), operands_))) {
      outputs_.push_back(gradient.value());
    }
  }

  // The seed, the step and the first sample.
  std::vector<double>& position() { return feed_.at(position_).values; }

  Program Compile(Device& device) const {
    Graph graph = graph_;
    for (const auto& [id, array] : feed_) graph.Bind(id, {0});
    for (const ValueId id : outputs_) graph.Store(id, {1});
    return Must(Program::Compile(graph, device));
  }

  // With equal scores and one-hot values, y spells out which weights are left. Gives [N, H, L, L].
  Array FindKeptWeights(Device& device) const {
    Array kept = Array::Filled({kSamples, c_.heads, c_.length, c_.length}, 0);
    for (int64_t first = 0; first < c_.length; first += c_.head_dim) {
      const int64_t count = std::min(c_.head_dim, c_.length - first);
      std::vector<Array> probe = tensors_;
      for (Array& tensor : probe) std::ranges::fill(tensor.values, 0);
      ForEachRow(c_.kv_heads, count, [&](int64_t n, int64_t head, int64_t i) {
        Row(probe[kV], n, head, first + i)[i] = 1;
      });
      std::map<ValueId, Array> feed = feed_;
      for (size_t i = 0; const Array& operand : Operands(probe)) feed[operands_[i++]] = operand;
      const Array y = RunGraphOn(device, graph_, feed, {outputs_[0]})[0];
      ForEachRow(c_.heads, c_.length, [&](int64_t n, int64_t head, int64_t query) {
        std::transform(Row(y, n, head, query), Row(y, n, head, query) + count,
                       &kept.at({n, head, query, first}), [](double x) { return x != 0; });
      });
    }
    return kept;
  }

  void Check(Device& device) const {
    const Array kept = FindKeptWeights(device);
    std::vector<Array> expected = tensors_;  // The gradients of q, k and v, and then y.
    for (Array& tensor : expected) std::ranges::fill(tensor.values, 0);
    double pairs = 0;
    ForEachRow(c_.heads, c_.length, [&](int64_t n, int64_t head, int64_t query) {
      pairs += AddQuery(n, head, query, &kept.values[kept.Offset({n, head, query, 0})], expected);
    });
    EXPECT_NEAR(std::reduce(kept.values.begin(), kept.values.end()) / pairs, 1 - c_.p,
                5 * std::sqrt(c_.p * (1 - c_.p) / pairs));
    const std::vector<Array> results = RunGraphOn(device, graph_, feed_, outputs_);
    EXPECT_LT(RelativeError(results[0], expected[kDy]), 5e-3);
    for (size_t i = 1; const Array& gradient : Operands(expected)) {
      EXPECT_LT(RelativeError(results[i], gradient), 1e-2) << "output " << i;
      ++i;
    }
  }

 private:
  enum { kQ, kK, kV, kDy };

  ValueId Feed(DType dtype, const Array& array) {
    const ValueId id = graph_.Input({dtype, array.shape});
    feed_[id] = array;
    return id;
  }
  std::vector<Array> Operands(const std::vector<Array>& tensors) const {
    const std::vector<Array> qkv(tensors.begin(), tensors.begin() + kDy);
    return c_.packed ? std::vector{reference::Concat(qkv, 2)} : qkv;
  }

  // Fills `segments_`, and gives ids that come back after two segments.
  Array NumberSegments() {
    const Ints lengths = c_.segment_lengths.empty() ? Ints{c_.length} : c_.segment_lengths;
    for (size_t n = 0; n < kSamples; ++n) {
      for (size_t i = n; segments_.size() < (n + 1) * c_.length; ++i)
        segments_.insert(segments_.end(), lengths[i % lengths.size()], static_cast<double>(i));
      segments_.resize((n + 1) * c_.length);
    }
    return reference::Map({{kSamples, c_.length}, segments_},
                          [](double segment) { return std::fmod(segment, 2); });
  }

  template <typename Visit>
  static void ForEachRow(int64_t heads, int64_t length, Visit visit) {
    for (int64_t i = 0; i < kSamples * heads * length; ++i)
      visit(i / length / heads, i / length % heads, i % length);
  }
  template <typename Tensor>
  auto Row(Tensor& tensor, int64_t n, int64_t head, int64_t at) const
      -> decltype(&tensor.values[0]) {
    return &tensor.values[(n * c_.length + at) * tensor.shape[2] + head * c_.head_dim];
  }

  // Returns the number of keys that the query sees.
  double AddQuery(int64_t n, int64_t head, int64_t query, const double* kept,
                  std::vector<Array>& results) const {
    const int64_t kv_head = head / (c_.heads / c_.kv_heads);
    const double *q = Row(tensors_[kQ], n, head, query), *dy = Row(tensors_[kDy], n, head, query);
    const auto dot = [&](const double* a, const double* b) {
      return std::inner_product(a, a + c_.head_dim, b, 0.0);
    };
    const auto add = [&](double* sum, double factor, const double* row) {
      for (int64_t i = 0; i < c_.head_dim; ++i) sum[i] += factor * row[i];
    };
    const double scale = 1 / std::sqrt(c_.head_dim);
    Ints keys;
    std::vector<double> weights, gradients;
    for (int64_t key = 0; key < (c_.causal ? query + 1 : c_.length); ++key) {
      if (std::abs(query - key) >= c_.window ||
          segments_[n * c_.length + key] != segments_[n * c_.length + query])
        continue;
      keys.push_back(key);
      weights.push_back(std::exp(scale * dot(q, Row(tensors_[kK], n, kv_head, key))));
      gradients.push_back(dot(dy, Row(tensors_[kV], n, kv_head, key)) * kept[key] / (1 - c_.p));
    }
    const double total = std::reduce(weights.begin(), weights.end());
    const double mean =
        std::inner_product(weights.begin(), weights.end(), gradients.begin(), 0.0) / total;
    for (size_t i = 0; const int64_t key : keys) {
      const double weight = weights[i] / total * kept[key] / (1 - c_.p);
      const double slope = scale * weights[i] / total * (gradients[i] - mean);
      add(Row(results[kDy], n, head, query), weight, Row(tensors_[kV], n, kv_head, key));
      add(Row(results[kQ], n, head, query), slope, Row(tensors_[kK], n, kv_head, key));
      add(Row(results[kK], n, kv_head, key), slope, q);
      add(Row(results[kV], n, kv_head, key), weight, dy);
      ++i;
    }
    return static_cast<double>(keys.size());
  }

  FusedCase c_;
  std::mt19937_64 random_ = SeededRandom();
  Graph graph_;
  std::vector<Array> tensors_;
  std::vector<double> segments_;
  std::vector<ValueId> operands_, outputs_;
  ValueId position_ = 0;
  std::map<ValueId, Array> feed_;
};

class CudnnAttention : public testing::Test {
 protected:
  void SetUp() override {
    if (DeviceUnderTest() != "cuda" || DoublesHave("no_plans")) GTEST_SKIP() << "this needs cuDNN";
  }

  // It stays open, and so keeps its plans.
  static Device& gpu() {
    static Device* const kGpu = OpenDeviceUnderTest().release();
    return *kGpu;
  }
};

class CudnnAttentionWith : public CudnnAttention, public testing::WithParamInterface<FusedCase> {};

const FusedCase kLikeGpt2 = {
    .name = "Dropout", .length = 192, .head_dim = 64, .packed = true, .p = 0.1};

TEST_P(CudnnAttentionWith, MatchesFloat64) {
  const FusedAttention op(GetParam());
  const Program program = op.Compile(gpu());
  const Strings fallbacks = program.fallbacks();
  if (GetParam().p == kLikeGpt2.p && !fallbacks.empty() && absl::StrContains(fallbacks[0], "1/16"))
    GTEST_SKIP() << fallbacks[0];
  EXPECT_THAT(fallbacks, testing::IsEmpty());
  EXPECT_EQ(program.draws_own_masks(), GetParam().p > 0);
  op.Check(gpu());
}

INSTANTIATE_TEST_SUITE_P(
    Feature, CudnnAttentionWith,
    testing::Values(
        kLikeGpt2,
        FusedCase{
            .name = "GroupedHeads", .length = 133, .heads = 4, .head_dim = 16, .causal = false},
        FusedCase{.name = "Window", .length = 300, .kv_heads = 1, .head_dim = 128, .window = 20},
        FusedCase{.name = "Segments", .length = 301, .segment_lengths = {140, 1, 30, 7}},
        FusedCase{.name = "EverythingBothWays",
                  .length = 290,
                  .kv_heads = 1,
                  .causal = false,
                  .packed = true,
                  .window = 25,
                  .segment_lengths = {150, 2, 41},
                  .p = 0.25}),
    [](const auto& info) { return info.param.name; });

TEST_F(CudnnAttention, MasksFollowTheSeedTheStepTheSampleAndTheLayer) {
  FusedCase c = {.length = 32, .causal = false, .p = 0.5};
  FusedAttention op(c);
  const std::vector<double> first = op.FindKeptWeights(gpu()).values;
  EXPECT_EQ(op.FindKeptWeights(gpu()).values, first);
  const auto agreement = [&](const double* other, size_t count) {
    return std::inner_product(other, other + count, first.begin(), 0.0, std::plus(),
                              std::equal_to()) /
           static_cast<double>(count);
  };
  const size_t each_head = c.length * c.length;
  for (size_t at = each_head; at < first.size(); at += each_head)
    EXPECT_NEAR(agreement(&first[at], each_head), 0.5, 0.1) << "another head or sample";
  for (double& part : op.position()) {
    ++part;
    EXPECT_NEAR(agreement(op.FindKeptWeights(gpu()).values.data(), first.size()), 0.5, 0.05);
    --part;
  }
  ++c.layer;
  EXPECT_NEAR(agreement(FusedAttention(c).FindKeptWeights(gpu()).values.data(), first.size()), 0.5,
              0.05);
}

TEST_F(CudnnAttention, SaysWhyItIsNotUsed) {
  const auto says = [](const char* reason) {
    return testing::ElementsAre(testing::HasSubstr(absl::StrCat("slower kernel: ", reason)));
  };
  const FusedCase c = {.length = 9};
  EXPECT_THAT(FusedAttention(c, Precision::kFp32).Compile(gpu()).fallbacks(),
              says("cuDNN's needs bf16"));
  const auto reproducible = OpenDeviceUnderTest({.deterministic = true});
  EXPECT_THAT(FusedAttention(c).Compile(*reproducible).fallbacks(), says("reproducible mode"));
  EXPECT_THAT(FusedAttention({.length = 9, .head_dim = 12}).Compile(gpu()).fallbacks(),
              testing::Contains(testing::HasSubstr("slower kernel: cuDNN: ")));
}

// On the doubles and on most GPUs, cuDNN has a forward pass for such heads, but no gradient.
TEST_F(CudnnAttention, BothPassesDrawTheSameMaskIfOnlyOneHasAPlan) {
  FusedAttention({.length = 24, .head_dim = 136, .p = 0.5}).Check(gpu());
}

}  // namespace
}  // namespace lockstep::test
