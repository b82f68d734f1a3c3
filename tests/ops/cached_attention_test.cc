// A sequence that goes through the key-value cache in chunks, against float64 loops over all of it.

#include "ops/cached_attention.h"

#include <cmath>
#include <numeric>

#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

struct CacheCase {
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  Ints chunks;
  bool packed = false;
  int64_t window = 1 << 20;
  double scale = 0.4;
};

Array AttendInFloat64(const CacheCase& c, const Array& q, const Array& k, const Array& v) {
  Array y = Array::Filled(q.shape, 0);
  for (int64_t i = 0; i < q.shape[1]; ++i) {
    for (int64_t head = 0; head < c.heads; ++head) {
      const size_t own = q.Offset({0, i, head * c.head_dim});
      const double* query = &q.values[own];
      double total = 0;
      for (int64_t j = std::max<int64_t>(i - c.window + 1, 0); j <= i; ++j) {
        const int64_t other = (j * c.kv_heads + head * c.kv_heads / c.heads) * c.head_dim;
        const double weight = std::exp(
            c.scale * std::inner_product(query, query + c.head_dim, &k.values[other], 0.0));
        total += weight;
        for (int64_t d = 0; d < c.head_dim; ++d) y.values[own + d] += weight * v.values[other + d];
      }
      for (int64_t d = 0; d < c.head_dim; ++d) y.values[own + d] /= total;
    }
  }
  return y;
}

Array PositionsOf(const Array& x, int64_t start, int64_t length) {
  const auto first = x.values.begin() + start * x.shape[2];
  return {{1, length, x.shape[2]}, {first, first + length * x.shape[2]}};
}

// The cache starts as NaN, and gains a page whenever it must. Chunks take turns to extend it in
// place and as a copy.
Array AttendInChunks(const CacheCase& c, const std::vector<Array>& operands, int threads) {
  const Attrs attrs = {{"heads", c.heads},   {"kv_heads", c.kv_heads}, {"head_dim", c.head_dim},
                       {"packed", c.packed}, {"window", c.window},     {"scale", c.scale}};
  Array cache;
  Array y = {{1, 0, c.heads * c.head_dim}};
  bool is_in_place = true;
  for (const int64_t length : c.chunks) {
    const int64_t start = y.shape[1];
    Graph graph(Builtins());
    std::map<ValueId, Array> feed;
    const auto add = [&](Array array, DType dtype = DType::kF32) {
      const ValueId id = graph.Input({dtype, array.shape});
      feed[id] = std::move(array);
      return id;
    };
    cache.shape = CacheSpec(attrs, start + length).shape;
    cache.values.resize(NumElements(cache.shape), NAN);
    const ValueId before = add(cache);
    const ValueId first = add({{1}, {static_cast<double>(start)}}, DType::kI32);
    const ValueId q = add(PositionsOf(operands[0], start, length));
    std::vector inputs = {before, first};
    if (c.packed) inputs.push_back(q);
    for (const Array& operand : std::span(operands).subspan(1))
      inputs.push_back(add(PositionsOf(operand, start, length)));
    const ValueId after = Must(graph.Apply("extend_cache", inputs, attrs));
    const ValueId attended = Must(graph.Apply("cached_attention", {after, first, q},
                                              length == 1 ? attrs.With("is_brief", true) : attrs));
    std::map<ValueId, ValueId> in_place;
    if (is_in_place) in_place[after] = before;
    is_in_place = !is_in_place;
    const std::vector<Array> results = RunGraph(graph, feed, {attended, after}, threads, in_place);
    y.shape[1] += length;
    y.values.insert(y.values.end(), results[0].values.begin(), results[0].values.end());
    cache = results[1];
  }
  return y;
}

void CheckCachedAttention(const CacheCase& c) {
  SCOPED_TRACE(absl::StrCat(c.heads, " and ", c.kv_heads, " heads of ", c.head_dim, ", window ",
                            c.window, c.packed ? ", packed" : ""));
  auto random = SeededRandom();
  const int64_t length = std::reduce(c.chunks.begin(), c.chunks.end());
  std::vector<Array> operands;
  for (const int64_t heads : {c.heads, c.kv_heads, c.kv_heads})
    operands.push_back(Array::Normal({1, length, heads * c.head_dim}, random));
  const Array expected = AttendInFloat64(c, operands[0], operands[1], operands[2]);
  if (c.packed) operands = {reference::Concat(operands, 2)};
  Array on_one_thread;
  ForEachCpuVariant([&](int threads) {
    const Array y = AttendInChunks(c, operands, threads);
    EXPECT_TRUE(Close(y, expected, 2e-5));
    if (threads == 1) on_one_thread = y;
    if (DeviceUnderTest() == "cpu") {
      EXPECT_TRUE(y.values == on_one_thread.values);
    }
  });
}

TEST(CachedAttention, MatchesFloat64AcrossTheEdgesOfPages) {
  CheckCachedAttention({6, 2, 16, {1, 1, 61, 1, 1, 62, 3, 1}});
  CheckCachedAttention({3, 3, 5, {70, 1, 2}, /*packed=*/true});
  CheckCachedAttention({5, 1, 70, {3, 63, 1}});
}

// One query's window may miss a page that its neighbours see.
TEST(CachedAttention, SeesOnlyItsWindow) {
  for (const int64_t window : {1, 7, 64, 65})
    CheckCachedAttention({2, 1, 6, {60, 1, 75, 1}, /*packed=*/false, window});
}

// With so many heads, a single position's parts have several pages each.
TEST(CachedAttention, MergesPartsWithVeryDifferentScores) {
  CheckCachedAttention({12, 12, 2, {1, 192, 1}, /*packed=*/true, /*window=*/150, /*scale=*/6});
}

TEST(CachedAttention, RefusesOperandsOfOtherShapes) {
  const Attrs attrs = {
      {"heads", 4}, {"kv_heads", 2}, {"head_dim", 8}, {"packed", false}, {"scale", 1.0}};
  Graph graph(Builtins());
  const std::vector inputs = {graph.Input(CacheSpec(attrs, 9)), graph.Input({DType::kI32, {1}}),
                              graph.Input({DType::kF32, {1, 3, 32}})};
  EXPECT_OK(graph.Apply("cached_attention", inputs, attrs).status());
  EXPECT_TRUE(FailsWith(graph.Apply("extend_cache", inputs, attrs).status(), {"expected inputs"}));
  EXPECT_TRUE(FailsWith(graph.Apply("cached_attention", inputs, attrs.With("kv_heads", 3)).status(),
                        {"must divide"}));
}

}  // namespace
}  // namespace lockstep::test
