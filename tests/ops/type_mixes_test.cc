// A kernel that is KernelTypes::kMixed must take every mix of float32 and bf16, and not only those
// that ChooseTypes gives it in today's models. These tests therefore set the types themselves.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "core/graph/autodiff.h"
#include "ops/layers/positions.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

using reference::Operands;

// A few ops on operands that bf16 holds exactly.
class TypeMixes {
 public:
  using Reference = std::function<Array(Operands)>;

  // Adds an input to differentiate by. The reference gets these inputs in the order of the calls.
  ValueId Operand(const Shape& shape) {
    operands_.push_back(Constant(DistinctValues(shape)));
    return operands_.back();
  }
  ValueId Constant(Array array, DType dtype = DType::kF32) {
    const ValueId id = graph_.Input({dtype, array.shape});
    feed_[id] = std::move(array);
    return id;
  }
  ValueId Apply(const std::string& op, const std::vector<ValueId>& inputs,
                const Attrs& attrs = {}) {
    return AddNode(op, inputs, attrs).front();
  }
  std::vector<ValueId> AddNode(const std::string& op, const std::vector<ValueId>& inputs,
                               const Attrs& attrs = {}) {
    return Must(graph_.AddNode(op, inputs, attrs));
  }

  // Joins arrays of [1, L, features] along their features.
  ValueId Concat(std::vector<ValueId> parts) {
    for (ValueId& part : parts) part = graph_.View(part, SampleOf(graph_.spec(part).shape));
    const ValueId whole = Apply("concat_columns", parts);
    return graph_.View(whole, Batched(1, graph_.spec(whole).shape));
  }

  // Compares `y` alone, and then `y` and its gradients, with float64. As long as only inputs are
  // bf16, the error must be within `tolerance`.
  void Check(ValueId y, const Reference& reference, double tolerance = 1e-5) {
    std::vector<Array> operands;
    operands.reserve(operands_.size());
    for (const ValueId id : operands_) operands.push_back(feed_.at(id));
    std::map<ValueId, Array> expected = {{y, reference(operands)}};
    CheckEachMix(expected, tolerance);

    const ValueId dy = Constant(DistinctValues(graph_.spec(y).shape));
    const auto gradients = Must(Differentiate(graph_, y, dy, operands_));
    for (size_t i = 0; i < operands.size(); ++i)
      expected[gradients[i].value()] = CentralDifferences(reference, operands, i, feed_.at(dy));
    CheckEachMix(expected, tolerance);
  }

  static constexpr double kRoundedTolerance = 1e-2;

 private:
  // No value is zero and no two are equal, so ReLU and max pooling have slopes there.
  Array DistinctValues(const Shape& shape) {
    Array array = Array::Filled({256}, 0);
    for (int i = 0; i < 256; ++i) array.values[i] = (2 * i - 255) / 128.0;
    std::ranges::shuffle(array.values, random_);
    CHECK_LE(NumElements(shape), 256);
    array.values.resize(NumElements(shape));
    return {shape, array.values};
  }

  static Array CentralDifferences(const Reference& reference, std::vector<Array> operands,
                                  size_t operand, const Array& dy) {
    constexpr double kStep = 1.0 / (1 << 17);
    Array gradient = operands[operand];
    for (size_t i = 0; i < gradient.values.size(); ++i) {
      const auto loss_after = [&](double step) {
        operands[operand].values[i] += step;
        const Array y = reference(operands);
        return std::inner_product(y.values.begin(), y.values.end(), dy.values.begin(), 0.0);
      };
      const double above = loss_after(kStep);
      gradient.values[i] = (above - loss_after(-2 * kStep)) / (2 * kStep);
      operands[operand].values[i] += kStep;
    }
    return gradient;
  }

  static Autocast AutocastOf(const Node& node) {
    return node.def->autocast ? node.def->autocast(node.attrs) : Autocast();
  }

  void CheckEachMix(const std::map<ValueId, Array>& expected, double tolerance) {
    std::set<ValueId> either;
    std::set<ValueId> fixed;
    std::set<ValueId> rounded;
    for (const Node& node : graph_.nodes()) {
      if (node.def->is_exchange) continue;  // It has no kernel.
      const Autocast autocast = AutocastOf(node);
      const KernelDef* kernel =
          Must(Builtins().Find<KernelDef>(KernelName(node.op, DeviceUnderTest())));
      if (autocast.inputs > 0 && kernel->dtypes == KernelTypes::kFloat32)
        GTEST_SKIP() << node.op << " takes only float32 on this device";
      const auto sort = [&](std::span<const ValueId> ids, size_t count, std::set<ValueId>& first) {
        for (size_t i = 0; i < ids.size(); ++i) {
          const bool is_free = i < count && graph_.spec(ids[i]).dtype == DType::kF32;
          (is_free ? first : fixed).insert(graph_.value(ids[i]).storage);
        }
      };
      sort(node.inputs, autocast.inputs, autocast.rounds ? rounded : either);
      sort(node.outputs, autocast.outputs, either);
    }
    std::erase_if(either, [&](ValueId id) { return fixed.contains(id) || rounded.contains(id); });

    constexpr uint64_t kMostMixes = 32;
    const uint64_t mixes = uint64_t{1} << either.size();
    for (uint64_t i = 0; i < std::min(mixes, kMostMixes) && !testing::Test::HasFailure(); ++i) {
      std::set<ValueId> in_bf16 = rounded;
      uint64_t bits = mixes <= kMostMixes ? i : random_();
      for (const ValueId id : either) {
        if (std::exchange(bits, bits / 2) % 2 == 1) in_bf16.insert(id);
      }
      const bool is_exact =
          std::ranges::all_of(in_bf16, [&](auto id) { return feed_.contains(id); });
      CheckMix(in_bf16, expected, is_exact ? tolerance : kRoundedTolerance);
    }
  }

  void CheckMix(const std::set<ValueId>& in_bf16, const std::map<ValueId, Array>& expected,
                double tolerance) const {
    Graph typed(Builtins());
    for (ValueId id = 0; id < std::ssize(graph_.values()); ++id) {
      const Value& value = graph_.value(id);
      const DType dtype = in_bf16.contains(id) ? DType::kBF16 : value.spec.dtype;
      CHECK_EQ(id, value.storage == id ? typed.NewValue({dtype, value.spec.shape})
                                       : typed.View(value.storage, value.spec.shape));
    }
    std::map<ValueId, Array> feed;
    for (const auto& [id, array] : feed_) {
      const ValueId input = in_bf16.contains(id) ? typed.Input(graph_.spec(id)) : id;
      feed[input] = array;
      if (input != id) typed.Append({"cast", Must(Builtins().Find<OpDef>("cast")), {input}, {id}});
    }
    for (Node node : graph_.nodes()) {
      if (AutocastOf(node).rounds) node.attrs.Set(Autocast::kRounds, true);
      typed.Append(std::move(node));
    }
    std::vector<ValueId> outputs;
    outputs.reserve(expected.size());
    for (const auto& [id, array] : expected) outputs.push_back(id);
    const std::vector<Array> results = RunGraph(typed, feed, outputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      EXPECT_LT(RelativeError(results[i], expected.at(outputs[i])), tolerance)
          << "value " << outputs[i] << ", with these in bf16: " << absl::StrJoin(in_bf16, " ");
    }
  }

  std::mt19937_64 random_ = SeededRandom();
  Graph graph_{Builtins()};
  std::map<ValueId, Array> feed_;
  std::vector<ValueId> operands_;
};

// Applies a reference on PyTorch's layout to a first operand whose channels are last.
TypeMixes::Reference OnChannelsLast(const TypeMixes::Reference& reference) {
  return [=](Operands in) {
    std::vector<Array> moved(in.begin(), in.end());
    moved[0] = reference::ChannelsLast(reference::ChannelsLast(in[0]));
    return reference::ChannelsLast(reference(moved));
  };
}

TEST(EveryMixOfTypes, CastsRoundToTheNearestAndTiesToEven) {
  constexpr double kUlp = 1.0 / 128;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Graph graph(Builtins());
  const ValueId x = graph.Input({DType::kF32, {7}});
  const ValueId narrow = Must(graph.Apply("cast", {x}));
  const Array values = {{7},
                        {1 + 0.5 * kUlp, 1 + 1.5 * kUlp, -1 - 0.75 * kUlp, 0x1p-120,
                         std::numeric_limits<float>::max(), -kInfinity, NAN}};
  for (const Array& y :
       RunGraph(graph, {{x, values}}, {narrow, Must(graph.Apply("cast", {narrow}))})) {
    EXPECT_THAT(y.values, ElementsAre(1, 1 + 2 * kUlp, -1 - kUlp, 0x1p-120, kInfinity, -kInfinity,
                                      testing::IsNan()));
  }
}

TEST(EveryMixOfTypes, Activations) {
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const std::map<std::string, std::function<double(double)>> formulas = {
      {"relu", [](double x) { return std::max(x, 0.0); }},
      {"gelu", [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }},
      {"gelu_tanh",
       [&](double x) { return x * sigmoid(std::sqrt(8 / M_PI) * (x + 0.044715 * x * x * x)); }},
      {"silu", [&](double x) { return x * sigmoid(x); }},
      {"tanh", [](double x) { return std::tanh(x); }},
      {"sigmoid", sigmoid}};
  for (const auto& [op, formula] : formulas) {
    SCOPED_TRACE(op);
    TypeMixes mixes;
    mixes.Check(mixes.Apply(op, {mixes.Operand({3, 37})}),
                [&](Operands in) { return reference::Map(in[0], formula); });
  }
}

TEST(EveryMixOfTypes, AddAndMul) {
  TypeMixes mixes;
  const Shape shape = {3, 19};
  const ValueId product = mixes.Apply("mul", {mixes.Operand(shape), mixes.Operand(shape)});
  const ValueId sum = mixes.Apply("add", {product, mixes.Operand(shape)});
  mixes.Check(mixes.Apply("mul", {sum, mixes.Operand(shape)}), [](Operands in) {
    Array y = in[3];
    for (size_t i = 0; i < y.values.size(); ++i)
      y.values[i] *= in[0].values[i] * in[1].values[i] + in[2].values[i];
    return y;
  });
}

TEST(EveryMixOfTypes, Dropout) {
  const Array position = {{3}, {7, 11, 13}};
  const Attrs attrs = {{"p", 0.3}, {"layer", 4}};
  Graph graph(Builtins());
  const std::vector in = {graph.Input({DType::kF32, {3, 37}}), graph.Input({DType::kI64, {3}})};
  const ValueId y = Must(graph.Apply("dropout", in, attrs));
  const Array mask = RunGraphOn(*OpenCpu(), graph,
                                {{in[0], Array::Filled({3, 37}, 1)}, {in[1], position}}, {y})[0];

  TypeMixes mixes;
  mixes.Check(mixes.Apply("dropout",
                          {mixes.Operand({3, 37}), mixes.Constant(position, DType::kI64)}, attrs),
              [&](Operands x) {
                Array kept = mask;
                std::ranges::transform(mask.values, x[0].values, kept.values.begin(),
                                       std::multiplies());
                return kept;
              });
}

TEST(EveryMixOfTypes, Layout) {
  TypeMixes transposed;
  transposed.Check(transposed.Apply("transpose", {transposed.Operand({2, 5, 19})}),
                   [](Operands in) { return reference::ChannelsLast(in[0]); });
  TypeMixes joined;
  joined.Check(joined.Apply("concat_columns", {joined.Operand({4, 3}), joined.Operand({4, 18})}),
               [](Operands in) { return reference::Concat(in, 1); });
}

TEST(EveryMixOfTypes, Positions) {
  TypeMixes added;
  added.Check(added.Apply("add_positions", {added.Operand({3, 4, 19}), added.Operand({6, 19})}),
              [](Operands in) {
                Array y = in[0];
                for (size_t i = 0; i < y.values.size(); ++i) y.values[i] += in[1].values[i % 76];
                return y;
              });
  TypeMixes turned;
  const ValueId rotations =
      turned.Apply("rotations", {}, {{"length", 5}, {"frequencies", RotaryFrequencies(6, 50)}});
  turned.Check(turned.Apply("rope", {turned.Operand({2, 5, 12}), rotations}, {{"inverse", false}}),
               [](Operands in) { return reference::Rope(in[0], 6, 50); });
  TypeMixes scaled;
  scaled.Check(
      scaled.Apply("affine", {scaled.Operand({3, 37})}, {{"factor", -1.5}, {"offset", 0.25}}),
      [](Operands in) {
        Array y = in[0];
        for (auto& value : y.values) value = value * -1.5 + 0.25;
        return y;
      });
}

TEST(EveryMixOfTypes, Embedding) {
  const Array ids = {{7}, {4, 0, 4, 2, 4, 1, 0}};
  TypeMixes mixes;
  mixes.Check(mixes.Apply("embedding", {mixes.Constant(ids, DType::kI32), mixes.Operand({5, 19})},
                          {{"num_embeddings", 5}}),
              [&](Operands in) { return reference::Embedding(std::array{ids, in[0]}); });
}

TEST(EveryMixOfTypes, LayerAndRmsNorm) {
  TypeMixes layer;
  layer.Check(
      layer.Apply("layer_norm", {layer.Operand({7, 19}), layer.Operand({19}), layer.Operand({19})},
                  {{"eps", 1e-5}, {"affine_inputs", 2}, {"fixed", false}}),
      [](Operands in) { return reference::LayerNorm(in, 19, 1e-5); });
  TypeMixes rms;
  rms.Check(rms.Apply("rms_norm", {rms.Operand({7, 19}), rms.Operand({19})}, {{"eps", 1e-5}}),
            [](Operands in) { return reference::RmsNorm(in, 19, 1e-5); });
}

TEST(EveryMixOfTypes, BatchNorm) {
  const Attrs attrs = {{"eps", 1e-5}, {"affine_inputs", 2}, {"fixed", false}};
  for (const bool is_global : {false, true}) {
    SCOPED_TRACE(is_global ? "over all ranks" : "over one rank");
    TypeMixes mixes;
    std::vector in = {mixes.Operand({13, 16}), mixes.Operand({16}), mixes.Operand({16})};
    if (is_global) {
      in.push_back(
          mixes.Apply("batch_norm_sums", mixes.AddNode("batch_moments", {in[0]}), {{"rows", 13}}));
    }
    mixes.Check(mixes.Apply(is_global ? "global_batch_norm" : "batch_norm", in, attrs),
                [](Operands x) { return reference::BatchNorm(x, 1e-5); });
  }
}

TEST(EveryMixOfTypes, Pooling) {
  const Attrs attrs = {{"kernel_size", Ints{3, 3}},
                       {"stride", Ints{2, 2}},
                       {"padding", Ints{1, 1}},
                       {"count_include_pad", true}};
  for (const auto& [op, pool] : {std::pair{"max_pool2d", reference::Pool::kMax},
                                 {"avg_pool2d", reference::Pool::kMeanWithPadding}}) {
    SCOPED_TRACE(op);
    TypeMixes mixes;
    mixes.Check(mixes.Apply(op, {mixes.Operand({2, 5, 3, 8})}, attrs),
                OnChannelsLast([&](Operands in) {
                  return reference::Pool2d(in[0], pool, {3, 3}, {{3, 2}, {2, 2}, {1, 1}});
                }));
  }
}

TEST(EveryMixOfTypes, Matmul) {
  TypeMixes mixes;
  mixes.Check(
      mixes.Apply("matmul", {mixes.Operand({7, 13}), mixes.Operand({9, 13}), mixes.Operand({9})},
                  {{"transpose_a", false}, {"transpose_b", true}}),
      reference::Linear);
}

// The sum climbs to 1,024 and returns to 1, so any rounding on the way loses the 1.
TEST(EveryMixOfTypes, MatmulRoundsALongSumOnlyOnce) {
  Graph graph(Builtins(), {Precision::kBf16});
  const std::vector in = {graph.Input({DType::kF32, {8, 2048}}),
                          graph.Input({DType::kF32, {2048, 8}})};
  const ValueId sums =
      Must(graph.Apply("matmul", in, {{"transpose_a", false}, {"transpose_b", false}}));
  Array terms = Array::Filled({2048, 8}, 1);
  std::fill_n(terms.values.begin(), 8, 2);
  std::fill(terms.values.begin() + 1024 * 8, terms.values.end(), -1);
  const ValueId ones = graph.Input({DType::kF32, {8, 8}});
  const ValueId y =
      Must(graph.Apply("matmul", {ones, sums}, {{"transpose_a", false}, {"transpose_b", false}}));
  const std::map<ValueId, Array> feed = {
      {in[0], Array::Filled({8, 2048}, 1)}, {in[1], terms}, {ones, Array::Filled({8, 8}, 1)}};
  EXPECT_TRUE(Close(RunGraph(graph, feed, {y})[0], Array::Filled({8, 8}, 8), 0));
}

// A library may round a convolution's or an attention's result on its way to float32.
TEST(EveryMixOfTypes, Convolution) {
  for (const auto& [size, groups] : {std::pair{3, 1}, {3, 2}, {3, 4}, {1, 1}}) {
    SCOPED_TRACE(absl::StrCat("size ", size, ", groups ", groups));
    const int64_t padding = size / 2;
    const Attrs attrs = {{"kernel_size", Ints{size, size}},
                         {"stride", Ints{1, 1}},
                         {"padding", Ints{padding, padding}},
                         {"dilation", Ints{1, 1}},
                         {"groups", groups}};
    const Shape filters = {4, 4 / groups, size, size};
    const auto convolve = OnChannelsLast(
        [&](Operands in) { return reference::Conv2d(in, {{4, 3}, {1, 1}, {padding, padding}}); });
    TypeMixes biased;
    biased.Check(
        biased.Apply("conv2d",
                     {biased.Operand({2, 4, 3, 4}), biased.Operand(filters), biased.Operand({4})},
                     attrs),
        convolve, TypeMixes::kRoundedTolerance);

    // An op is not fused if its output is a result, so a second ReLU follows the first.
    TypeMixes fused;
    const ValueId y =
        fused.Apply("conv2d", {fused.Operand({2, 4, 3, 4}), fused.Operand(filters)}, attrs);
    fused.Check(
        fused.Apply("relu", {fused.Apply("relu", {y})}),
        [&](Operands in) {
          return reference::Map(convolve(in), [](double x) { return std::max(x, 0.0); });
        },
        TypeMixes::kRoundedTolerance);
  }
}

// cuDNN takes only the first size of head.
TEST(EveryMixOfTypes, Attention) {
  for (const int64_t head_dim : {8, 5}) {
    for (const bool packed : {false, true}) {
      SCOPED_TRACE(absl::StrCat("head_dim ", head_dim, ", packed ", packed));
      TypeMixes mixes;
      std::vector in = {mixes.Operand({1, 7, 2 * head_dim}), mixes.Operand({1, 7, head_dim}),
                        mixes.Operand({1, 7, head_dim})};
      if (packed) in = {mixes.Concat(in)};
      mixes.Check(
          mixes.Apply("attention", in,
                      {{"heads", 2},
                       {"kv_heads", 1},
                       {"packed", packed},
                       {"is_causal", true},
                       {"p", 0.0},
                       {"layer", 0}}),
          [](Operands x) { return reference::Attention(x[0], x[1], x[2], 2, true); },
          TypeMixes::kRoundedTolerance);
    }
  }
}

}  // namespace
}  // namespace lockstep::test
