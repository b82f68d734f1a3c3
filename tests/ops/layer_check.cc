#include "tests/ops/layer_check.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/graph/autodiff.h"
#include "ops/layers/layout.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

double Dot(const Array& a, const Array& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

// The layers as a graph, with random operands.
class LayerGraph {
 public:
  LayerGraph(const LayerCase& c, bool channels_last, std::mt19937_64& random)
      : case_(c), random_(random), model_{.graph = Graph(Builtins())} {
    std::vector<Activation> activations;
    activations.reserve(c.inputs.size());
    for (const Shape& shape : c.inputs) activations.push_back(AddInput(shape, channels_last));
    const LayerContext::Shared shared = {{c.freeze}, c.lora, Mode::kTraining};
    for (LayerSpec spec : c.layers) {
      const LayerDef& def = *Must(Builtins().Find<LayerDef>(spec.type));
      spec.attrs = Must(CompleteAttrs(def.params, spec.attrs));
      spec.name = spec.type;
      LayerContext context(model_, spec, activations, shared);
      activations = {Must(def.build(context))};
    }
    output_ = Must(ToVisibleOrder(model_.graph, activations[0]));
    for (const Variable& variable : model_.variables) AddVariable(variable);
  }

  void Check() {
    Graph& graph = model_.graph;
    const Array expected = case_.expected(operands_);
    ASSERT_EQ(graph.spec(output_).shape, expected.shape);
    const Array upstream = Array::Normal(expected.shape, random_);
    const ValueId upstream_id = graph.Input(graph.spec(output_));
    feed_[upstream_id] = upstream;

    std::vector<ValueId> outputs = {output_};
    const auto gradients = Must(Differentiate(graph, output_, upstream_id, differentiated_));
    for (size_t i = 0; i < gradients.size(); ++i) {
      outputs.push_back(
          Must(ToVisibleOrder(graph, {gradients[i].value(), targets_[i].channels_last})));
    }
    std::vector<Array> first;
    ForEachCpuVariant([&](int threads) {
      const std::vector<Array> results = RunGraph(graph, feed_, outputs, threads);
      EXPECT_TRUE(Close(results[0], expected, 3e-5));
      if (first.empty()) first = results;
      for (size_t i = 1; i < results.size(); ++i) EXPECT_TRUE(Close(results[i], first[i], 2e-4));
    });
    for (size_t i = 0; i < targets_.size(); ++i) {
      const size_t operand = targets_[i].operand;
      SCOPED_TRACE(absl::StrCat("gradient of operand ", operand));
      ExpectGradient(
          first[i + 1], operands_[operand],
          [&](const Array& changed) {
            std::vector<Array> operands = operands_;
            operands[operand] = changed;
            return Dot(case_.expected(operands), upstream);
          },
          random_);
    }
  }

 private:
  struct Target {
    size_t operand;
    bool channels_last;
  };

  void AddOperand(Activation place, const Array& visible, bool has_gradient) {
    if (has_gradient) {
      differentiated_.push_back(place.value);
      targets_.push_back({operands_.size(), place.channels_last});
    }
    operands_.push_back(visible);
    feed_[place.value] = place.channels_last ? reference::ChannelsLast(visible) : visible;
  }

  Activation AddInput(const Shape& shape, bool channels_last) {
    if (const Attrs& attrs = case_.layers[0].attrs; case_.layers[0].type == "embedding") {
      const Activation ids = {model_.graph.Input({DType::kI32, shape})};
      AddOperand(ids,
                 Array::Below(shape, static_cast<int>(attrs.GetInt("num_embeddings")), random_),
                 false);
      return ids;
    }
    // The values are evenly spaced, so no finite difference crosses a kink of relu or of a maximum.
    Array x = Array::Filled(shape, 0);
    const auto count = static_cast<double>(x.values.size());
    std::iota(x.values.begin(), x.values.end(), 0.25 - count / 2);
    std::ranges::shuffle(x.values, random_);
    x = reference::Map(
        x, [&](double v) { return static_cast<float>(4 * case_.input_scale * v / count); });
    // Only the first input changes layout, so layers that join several see a mixture.
    channels_last = channels_last && operands_.empty();
    const Shape stored = channels_last ? reference::ChannelsLast(x).shape : shape;
    const Activation input = {model_.graph.Input({DType::kF32, stored}), channels_last};
    AddOperand(input, x, true);
    return input;
  }

  void AddVariable(const Variable& variable) {
    if (variable.spec.dtype != DType::kF32) return;
    const Shape& shape = variable.spec.shape;
    const double scale = shape.size() > 1 ? 1 / std::sqrt(NumElements(SampleOf(shape))) : 1;
    const bool positive = variable.name.ends_with("running_var");
    AddOperand({variable.value},
               reference::Map(Array::Normal(shape, random_),
                              [&](double v) {
                                return static_cast<float>(positive ? 0.5 + std::abs(v) : v * scale);
                              }),
               variable.is_parameter);
  }

  const LayerCase& case_;
  std::mt19937_64& random_;
  Model model_;
  ValueId output_;
  std::vector<Array> operands_;
  std::map<ValueId, Array> feed_;
  std::vector<ValueId> differentiated_;
  std::vector<Target> targets_;
};

}  // namespace

void ForEachCpuVariant(const std::function<void(int threads)>& body) {
  if (DeviceUnderTest() != "cpu") return body(3);  // With 3 threads, tests use their larger sizes.
  hwy::SetSupportedTargetsForTest(0);
  const int64_t supported = hwy::SupportedTargets();
  int threads = 1;
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_SSE2}) {
    if ((supported & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    SCOPED_TRACE(hwy::TargetName(target));
    body(1);
    if (std::exchange(threads, 3) == 1) body(threads);
  }
  hwy::SetSupportedTargetsForTest(0);
}

double RelativeError(const Array& actual, const Array& expected) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    errors += std::pow(actual.values[i] - expected.values[i], 2);
    squares += std::pow(expected.values[i], 2);
  }
  return std::sqrt(errors / squares);
}

void ExpectGradient(const Array& gradient, const Array& x,
                    const std::function<double(const Array&)>& f, std::mt19937_64& random) {
  ASSERT_EQ(gradient.shape, x.shape);
  const auto slope_along = [&](const Array& direction) {
    constexpr double kStep = 1e-6;
    Array ahead = x;
    Array behind = x;
    for (size_t i = 0; i < x.values.size(); ++i) {
      ahead.values[i] += kStep * direction.values[i];
      behind.values[i] -= kStep * direction.values[i];
    }
    return (f(ahead) - f(behind)) / (2 * kStep);
  };
  const double norm = std::sqrt(Dot(gradient, gradient));
  const Array direction = Array::Normal(x.shape, random);
  EXPECT_NEAR(Dot(gradient, direction), slope_along(direction), 1e-4 * (1 + norm));

  const double typical = norm / std::sqrt(x.values.size());
  for (const size_t i :
       {size_t{0}, x.values.size() - 1, random() % x.values.size(), random() % x.values.size()}) {
    Array unit = Array::Filled(x.shape, 0);
    unit.values[i] = 1;
    EXPECT_NEAR(gradient.values[i], slope_along(unit), 1e-4 * (1 + typical)) << "element " << i;
  }
}

void CheckLayers(const LayerCase& layer_case) {
  auto random = SeededRandom();
  SCOPED_TRACE(layer_case.layers.back().type + " on " + FormatShape(layer_case.inputs[0]));
  LayerGraph(layer_case, /*channels_last=*/false, random).Check();
  if (layer_case.inputs[0].size() < 3) return;
  SCOPED_TRACE("channels-last input");
  LayerGraph(layer_case, /*channels_last=*/true, random).Check();
}

}  // namespace lockstep::test
