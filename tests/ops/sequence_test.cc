// The sequence layers against float64 loops and finite differences. Lengths and head sizes lie on
// both sides of the kernels' strips, blocks and slices.

#include <cmath>
#include <numeric>

#include "absl/strings/match.h"
#include "core/graph/autodiff.h"
#include "core/graph/program.h"
#include "ops/layers/positions.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

using reference::Operands;

TEST(Sequences, RmsNorm) {
  for (const Shape& input : std::vector<Shape>{{1, 2}, {3, 17}, {2, 5, 33}, {67, 259}}) {
    for (const bool affine : {true, false}) {
      CheckLayers({{{"rms_norm", {{"eps", 0.01}, {"elementwise_affine", affine}}}},
                   {input},
                   [&](Operands in) { return reference::RmsNorm(in, input.back(), 0.01); }});
    }
  }
  CheckLayers({{{"rms_norm", {{"normalized_shape", Ints{5, 3}}}}}, {{2, 5, 3}}, [](Operands in) {
                 return reference::RmsNorm(in, 15, 0x1p-23);
               }});
}

TEST(Sequences, PositionEmbedding) {
  const auto add = [](Operands in) {
    Array y = in[0];
    const size_t sample = y.values.size() / y.shape[0];
    for (size_t i = 0; i < y.values.size(); ++i) y.values[i] += in[1].values[i % sample];
    return y;
  };
  CheckLayers({{{"position_embedding"}}, {{1, 1, 1}}, add});
  CheckLayers({{{"position_embedding", {{"num_embeddings", 131}}}}, {{3, 97, 131}}, add});
}

TEST(Sequences, Mean) {
  const auto check = [](const Attrs& attrs, const Shape& input, int64_t count, int64_t inner,
                        const Shape& output) {
    CheckLayers({{{"mean", attrs}}, {input}, [=](Operands in) {
                   Array y = Array::Filled(output, 0);
                   for (int64_t i = 0; i < std::ssize(in[0].values); ++i) {
                     y.values[i / (count * inner) * inner + i % inner] +=
                         in[0].values[i] / static_cast<double>(count);
                   }
                   return y;
                 }});
  };
  check({{"dim", 1}}, {3, 37, 19}, 37, 19, {3, 19});
  check({{"dim", -1}, {"keepdim", true}}, {2, 5, 7}, 7, 1, {2, 5, 1});
  check({{"dim", 1}}, {4, 6}, 6, 1, {4, 1});
}

TEST(Sequences, AttentionLayer) {
  const auto check = [](const Shape& input, const Attrs& attrs) {
    const auto expected = [&](Operands in) {
      const size_t tensors = in.size() / 4;
      const auto project = [&](const Array& x, size_t which) {
        std::vector<Array> operands = {x};
        for (const Array& tensor : in.subspan(1 + which * tensors, tensors))
          operands.push_back(tensor);
        return reference::Linear(operands);
      };
      const int64_t heads = attrs.GetInt("num_heads");
      Array q = project(in[0], 0);
      Array k = project(in[0], 1);
      if (attrs.Has("rope_theta")) {
        for (Array* x : {&q, &k})
          *x = reference::Rope(*x, q.shape[2] / heads, attrs.GetFloat("rope_theta"));
      }
      return project(reference::Attention(q, k, project(in[0], 2), heads, attrs.Has("is_causal")),
                     3);
    };
    CheckLayers({{{"attention", attrs}}, {input}, expected});
  };
  check({1, 1, 1}, {{"num_heads", 1}});
  check({2, 5, 8}, {{"num_heads", 2}, {"rope_theta", 7.0}});
  check({2, 9, 5}, {{"num_heads", 4},
                    {"num_kv_heads", 2},
                    {"head_dim", 2},
                    {"is_causal", true},
                    {"rope_theta", 100.0},
                    {"bias", false}});
}

TEST(Sequences, EachRowIsRotatedByItsOwnPositionIds) {
  auto random = SeededRandom();
  const Array x = Array::Normal({3, 7, 2 * 16}, random);
  const Array positions = Array::Below({3, 7}, 50, random);
  Graph graph(Builtins());
  const ValueId x_id = graph.Input({DType::kF32, x.shape});
  const ValueId ids = graph.Input({DType::kI32, positions.shape});
  const ValueId rotations =
      Must(graph.Apply("rotations", {ids}, {{"frequencies", RotaryFrequencies(16, 30)}}));
  const ValueId y = Must(graph.Apply("rope", {x_id, rotations}, {{"inverse", false}}));
  Array expected = x;
  for (int64_t row = 0; row < 3 * 7; ++row) {
    const auto place = static_cast<int64_t>(positions.values[row]) * 32;
    Array alone = Array::Filled({1, 50, 32}, 0);
    std::copy_n(x.values.begin() + row * 32, 32, alone.values.begin() + place);
    std::copy_n(reference::Rope(alone, 16, 30).values.begin() + place, 32,
                expected.values.begin() + row * 32);
  }
  EXPECT_TRUE(Close(RunGraph(graph, {{x_id, x}, {ids, positions}}, {y}, 2)[0], expected, 3e-5));
}

// The op and its gradient on random operands.
class AttentionOp {
 public:
  struct Sizes {
    int64_t samples, length, heads, kv_heads, head_dim;
  };

  AttentionOp(Sizes sizes, bool causal, bool packed, double p = 0)
      : causal_(causal), heads_(sizes.heads) {
    for (const int64_t heads : {sizes.heads, sizes.kv_heads, sizes.kv_heads}) {
      qkv.push_back(Array::Normal({sizes.samples, sizes.length, heads * sizes.head_dim}, random_));
    }
    for (const Array& operand : packed ? std::vector{reference::Concat(qkv, 2)} : qkv) {
      operands.push_back(graph.Input({DType::kF32, operand.shape}));
      feed[operands.back()] = operand;
    }
    std::vector<ValueId> inputs = operands;
    if (p > 0) feed[inputs.emplace_back(graph.Input({DType::kI64, {3}}))] = {{3}, {5, 6, 7}};
    outputs = {Must(graph.Apply("attention", inputs,
                                {{"heads", sizes.heads},
                                 {"kv_heads", sizes.kv_heads},
                                 {"packed", packed},
                                 {"is_causal", causal},
                                 {"p", p},
                                 {"layer", 3}}))};
    dy_ = graph.Input(graph.spec(outputs[0]));
    feed[dy_] = Array::Normal(qkv[0].shape, random_);
    for (const auto& gradient : Must(Differentiate(graph, outputs[0], dy_, operands)))
      outputs.push_back(gradient.value());
  }

  void Check(const std::function<double(const Shape&)>& mask = nullptr) {
    const auto attend = [&](Operands in) {
      return reference::Attention(in[0], in[1], in[2], heads_, causal_, mask);
    };
    const Array expected = attend(qkv);
    std::vector<Array> first;
    ForEachCpuVariant([&](int threads) {
      const std::vector<Array> results = RunGraph(graph, feed, outputs, threads);
      EXPECT_TRUE(Close(results[0], expected, 1e-5));
      if (first.empty()) first = results;
      for (size_t i = 1; i < results.size(); ++i) EXPECT_TRUE(Close(results[i], first[i], 1e-4));
    });
    for (size_t i = 0; i < qkv.size(); ++i) {
      SCOPED_TRACE(absl::StrCat("gradient of operand ", i));
      ExpectGradient(
          first[i + 1], qkv[i],
          [&](const Array& changed) {
            std::vector<Array> in = qkv;
            in[i] = changed;
            const Array y = attend(in);
            return std::inner_product(y.values.begin(), y.values.end(), feed[dy_].values.begin(),
                                      0.0);
          },
          random_);
    }
  }

  Graph graph{Builtins()};
  std::vector<Array> qkv;
  std::vector<ValueId> operands;
  std::vector<ValueId> outputs;
  std::map<ValueId, Array> feed;

 private:
  std::mt19937_64 random_ = SeededRandom();
  bool causal_;
  int64_t heads_;
  ValueId dy_;
};

TEST(Attention, MatchesLoopsAndFiniteDifferences) {
  for (const AttentionOp::Sizes& sizes : std::vector<AttentionOp::Sizes>{{1, 1, 1, 1, 1},
                                                                         {2, 33, 4, 2, 5},
                                                                         {1, 71, 2, 1, 17},
                                                                         {2, 16, 1, 1, 32},
                                                                         {1, 7, 2, 2, 67}}) {
    for (const bool causal : {true, false}) {
      SCOPED_TRACE(absl::StrCat("length ", sizes.length, ", causal ", causal));
      AttentionOp(sizes, causal, /*packed=*/false).Check();
    }
  }
}

TEST(Attention, PackingAndThreadsChangeNoBit) {
  const AttentionOp apart({3, 45, 6, 2, 12}, /*causal=*/true, /*packed=*/false, 0.25);
  const AttentionOp packed({3, 45, 6, 2, 12}, /*causal=*/true, /*packed=*/true, 0.25);
  const std::vector<Array> expected = RunGraph(apart.graph, apart.feed, apart.outputs, 1);
  const std::vector<Array> results = RunGraph(packed.graph, packed.feed, packed.outputs, 3);
  EXPECT_TRUE(Close(results[0], expected[0], 0));
  EXPECT_TRUE(Close(results[1], reference::Concat(std::span(expected).subspan(1), 2), 0));
}

// With equal scores and one-hot values, the CPU's output spells out the mask.
TEST(Attention, DropoutMasksTheWeightsAlikeOnEveryDevice) {
  constexpr int64_t kLength = 19;
  constexpr double kP = 0.25;
  AttentionOp op({2, kLength, 2, 1, kLength}, /*causal=*/false, /*packed=*/false, kP);
  std::map<ValueId, Array> probe = op.feed;
  probe[op.operands[0]] = Array::Filled(op.qkv[0].shape, 0);
  Array& values = probe[op.operands[2]] = Array::Filled(op.qkv[2].shape, 0);
  for (int64_t i = 0; i < 2 * kLength; ++i) values.at({i / kLength, i % kLength, i % kLength}) = 1;
  const Array kept = reference::Map(RunGraphOn(*OpenCpu(), op.graph, probe, {op.outputs[0]})[0],
                                    [](double weight) { return weight > 0 ? 1 : 0; });
  EXPECT_NEAR(std::reduce(kept.values.begin(), kept.values.end()) / kept.values.size(), 1 - kP,
              0.05);
  const auto row = [&](int64_t sample, int64_t head, int64_t query) {
    const double* first = &kept.values[kept.Offset({sample, query, head * kLength})];
    return std::vector(first, first + kLength);
  };
  for (const auto& other : {row(1, 0, 0), row(0, 1, 0), row(0, 0, 1)})
    EXPECT_NE(row(0, 0, 0), other);
  op.Check(
      [&](const Shape& at) { return kept.at({at[0], at[2], at[1] * kLength + at[3]}) / (1 - kP); });
}

TEST(Attention, TakesHugeScoresAndPassesNanOn) {
  AttentionOp op({1, 20, 1, 1, 4}, /*causal=*/true, /*packed=*/false);
  Array& q = op.feed[op.operands[0]];
  q = reference::Map(q, [](double x) { return 4096 * x; });
  for (const Array& result : RunGraph(op.graph, op.feed, op.outputs)) {
    EXPECT_TRUE(std::ranges::all_of(result.values, [](double x) { return std::isfinite(x); }));
  }
  op.feed[op.operands[1]].at({0, 18, 0}) = NAN;
  const Array y = RunGraph(op.graph, op.feed, op.outputs)[0];
  EXPECT_TRUE(std::isfinite(y.at({0, 17, 0})));
  EXPECT_TRUE(std::isnan(y.at({0, 18, 0})) && std::isnan(y.at({0, 19, 0})));
}

// cuDNN can write only bf16, and our kernel leaves a float32 result unrounded. The result thus
// shows whose kernel ran.
TEST(Attention, Bf16IsAsExactAsItSaysAndCudnnTakesWhatItCan) {
  const char* doubles = std::getenv("LOCKSTEP_DOUBLES");
  const bool has_plans = doubles == nullptr || !absl::StrContains(doubles, "no_plans");
  const auto fits_bf16 = [](double x) { return BFloat16::From(x).ToFloat() == x; };
  const auto check = [&](AttentionOp op, bool deterministic, bool is_cudnns) {
    const std::vector<Array> expected = RunGraphOn(*OpenCpu(), op.graph, op.feed, op.outputs);
    op.graph.set_options({Precision::kBf16});
    const std::vector<Array> results = RunGraphOn(
        *OpenDeviceUnderTest({.deterministic = deterministic}), op.graph, op.feed, op.outputs);
    for (size_t i = 0; i < results.size(); ++i) {
      SCOPED_TRACE(absl::StrCat("output ", i));
      EXPECT_LT(RelativeError(results[i], expected[i]), 1e-2);
      if (DeviceUnderTest() == "cuda") {
        EXPECT_EQ(std::ranges::all_of(results[i].values, fits_bf16), is_cudnns);
      }
    }
  };
  for (const bool causal : {true, false}) {
    check({{2, 64, 2, 2, 16}, causal, /*packed=*/true}, false, has_plans);
    check({{2, 37, 4, 2, 8}, causal, /*packed=*/false}, false, has_plans);
  }
  check({{1, 9, 2, 1, 8}, true, false}, /*deterministic=*/true, false);
  check({{1, 9, 2, 1, 8}, true, false, /*p=*/0.5}, /*deterministic=*/true, false);
  check({{1, 9, 2, 1, /*head_dim=*/12}, true, false}, false, false);
}

size_t WorkspaceBytes(Graph graph, const std::vector<ValueId>& results) {
  for (ValueId id = 0; id < std::ssize(graph.values()); ++id) {
    if (graph.value(id).storage == id && graph.value(id).producer < 0) graph.Bind(id, {0});
  }
  for (const ValueId id : results) graph.Store(id, {1});
  return Must(Program::Compile(graph, *OpenDeviceUnderTest({}))).workspace_bytes();
}

TEST(Attention, MemoryIsLinearInTheLength) {
  const auto bytes = [](int64_t length) {
    const AttentionOp op({1, length, 2, 2, 8}, /*causal=*/true, /*packed=*/true);
    return WorkspaceBytes(op.graph, {op.outputs[1]});
  };
  EXPECT_LE(bytes(4096), 4 * bytes(1024));
}

TEST(Sequences, TheLossKeepsOneCopyOfTheLogits) {
  Graph graph(Builtins());
  const std::vector<ValueId> in = {graph.Input({DType::kF32, {512, 16}}),
                                   graph.Input({DType::kF32, {50257, 16}})};
  const ValueId logits =
      graph.View(Must(graph.Apply("matmul", in, {{"transpose_a", false}, {"transpose_b", true}})),
                 {4, 128, 50257});
  const auto loss =
      Must(graph.AddNode("cross_entropy", {logits, graph.Input({DType::kI32, {4, 128}})},
                         {{"gradient", true}, {"ignore_index", -100}, {"label_smoothing", 0.0}}));
  const auto gradients = Must(Differentiate(graph, logits, loss[0], in));
  EXPECT_LT(WorkspaceBytes(graph, {loss[1], *gradients[0], *gradients[1]}),
            1.5 * graph.spec(logits).bytes());
}

}  // namespace
}  // namespace lockstep::test
