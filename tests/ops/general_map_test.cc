#include <cmath>

#include "core/graph/autodiff.h"
#include "core/graph/lower.h"
#include "core/graph/memory_plan.h"
#include "tests/ops/general_check.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

constexpr double kInf = INFINITY;
constexpr double kNan = NAN;

struct MapFormula {
  std::string name;
  size_t operands;
  double (*value)(double a, double b, double c);
  bool is_smooth = true;        // True if it has a gradient.
  bool needs_positive = false;  // For its first operand.
};

double NanOr(double a, double b, double result) {
  return std::isnan(a) || std::isnan(b) ? kNan : result;
}
double Clamped(double x, double low, double high) {
  return NanOr(x, low, NanOr(x, high, std::min(std::max(x, low), high)));
}
double FlooredRemainder(double a, double b, double) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

std::vector<MapFormula> MapFormulas() {
#define FORMULA(expression)                                                                       \
  []([[maybe_unused]] double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { \
    return expression;                                                                            \
  }
  return {{"abs", 1, FORMULA(std::abs(a))},
          {"sign", 1, FORMULA((a > 0) - (a < 0)), false},
          {"exp", 1, FORMULA(std::exp(a))},
          {"expm1", 1, FORMULA(std::expm1(a))},
          {"log", 1, FORMULA(std::log(a)), true, true},
          {"log1p", 1, FORMULA(std::log1p(a)), true, true},
          {"sqrt", 1, FORMULA(std::sqrt(a)), true, true},
          {"rsqrt", 1, FORMULA(1 / std::sqrt(a)), true, true},
          {"sin", 1, FORMULA(std::sin(a))},
          {"cos", 1, FORMULA(std::cos(a))},
          {"erf", 1, FORMULA(std::erf(a))},
          {"floor", 1, FORMULA(std::floor(a)), false},
          {"ceil", 1, FORMULA(std::ceil(a)), false},
          {"round", 1, FORMULA(std::nearbyint(a)), false},
          {"trunc", 1, FORMULA(std::trunc(a)), false},
          {"softplus", 1, FORMULA(a > 20 ? a : std::log1p(std::exp(a)))},
          {"hardswish", 1, FORMULA(a * Clamped(a + 3, 0, 6) / 6)},
          {"hardsigmoid", 1, FORMULA(Clamped(a + 3, 0, 6) / 6)},
          {"whole", 1, FORMULA(std::abs(a) > 0x1p24 ? kNan : a + 0.0), false},
          {"detach", 1, FORMULA(a), false},
          {"atan2", 2, FORMULA(std::atan2(a, b))},
          {"add", 2, FORMULA(a + b)},
          {"sub", 2, FORMULA(a - b)},
          {"mul", 2, FORMULA(a * b)},
          {"div", 2, FORMULA(a / b)},
          {"pow", 2, FORMULA(std::pow(a, b)), true, true},
          {"remainder", 2, FlooredRemainder},
          {"minimum", 2, FORMULA(NanOr(a, b, std::min(a, b)))},
          {"maximum", 2, FORMULA(NanOr(a, b, std::max(a, b)))},
          {"leaky_relu", 2, FORMULA(a > 0 ? a : a * b)},
          {"eq", 2, FORMULA(a == b), false},
          {"ne", 2, FORMULA(a != b), false},
          {"lt", 2, FORMULA(a < b), false},
          {"le", 2, FORMULA(a <= b), false},
          {"where", 3, FORMULA(a != 0 ? b : c)},
          {"clamp", 3, Clamped},
          {"hardtanh", 3, Clamped},
          {"mul_add", 3, FORMULA(a * b + c)}};
#undef FORMULA
}

// An operand without a number is the next input.
using Numbers = std::vector<std::optional<double>>;

GraphBuilder MapOf(const std::string& name, const Numbers& numbers) {
  return [=](Graph& graph, const Ids& inputs) {
    std::vector<Operand> operands;
    auto next = inputs.begin();
    for (const auto& number : numbers)
      operands.push_back(number ? Operand(*number) : Operand(*next++));
    return Map(graph, name, operands);
  };
}

Array MapByLoops(const MapFormula& formula, const Numbers& numbers, reference::Operands inputs) {
  Array result = {inputs[0].shape};
  for (const Array& input : inputs)
    std::ranges::transform(result.shape, input.shape, result.shape.begin(), std::ranges::max);
  ForEachIndex(result.shape, [&](const Shape& index) {
    std::array<double, 3> x = {};
    const Array* next = inputs.data();
    for (size_t k = 0; k < numbers.size(); ++k) {
      x[k] = numbers[k] ? *numbers[k] : next->values[BroadcastOffset(*next, index)];
      if (!numbers[k]) ++next;
    }
    result.values.push_back(formula.value(x[0], x[1], x[2]));
  });
  return result;
}

void CheckMap(const MapFormula& formula, const Numbers& numbers, const std::vector<Shape>& shapes) {
  SCOPED_TRACE(formula.name + " on " + testing::PrintToString(shapes));
  auto random = SeededRandom();
  std::vector<Array> inputs;
  // Each operand has its own grid of numbers, so no two are equal or multiples of each other.
  const auto draw = [&](size_t k) {
    if (k == 0) return 4 * OddSteps({}, random).values[0];
    const double size = k == 1 ? static_cast<double>(random() % 32 * 2 + 65) / 64
                               : static_cast<double>(random() % 32 * 2 + 129) / 128;
    return random() % 2 == 0 ? size : -size;
  };
  for (size_t k = 0; k < numbers.size(); ++k) {
    if (numbers[k]) continue;
    inputs.push_back(reference::Map(Array::Filled(shapes[inputs.size()], 0), [&](double) {
      const double x = draw(k);
      return k == 0 && formula.needs_positive ? std::abs(x) / 4 + 0.25 : x;
    }));
  }
  CheckGeneral(
      MapOf(formula.name, numbers), inputs,
      [&](reference::Operands in) { return MapByLoops(formula, numbers, in); },
      formula.is_smooth ? SIZE_MAX : 0);
}

MapFormula FormulaNamed(const std::string& name) {
  const std::vector<MapFormula> all = MapFormulas();
  return *std::ranges::find(all, name, &MapFormula::name);
}

TEST(GeneralMap, EachFunctionMatchesFloat64) {
  for (const MapFormula& formula : MapFormulas()) {
    if (formula.name == "remainder") continue;  // Finite differences would step over its jumps.
    const Numbers values(formula.operands);
    CheckMap(formula, values, {{3, 45}, {3, 45}, {3, 45}});
    if (formula.operands > 1) CheckMap(formula, values, {{4, 1, 37}, {4, 5, 1}, {1, 5, 37}});
  }
  CheckMap(FormulaNamed("remainder"), {std::nullopt, 0.7071}, {{3, 45}});
  CheckMap(FormulaNamed("remainder"), {7.071, std::nullopt}, {{3, 45}});
}

TEST(GeneralMap, AnyOperandMayBeANumber) {
  for (const MapFormula& formula : MapFormulas()) {
    if (formula.name == "remainder") continue;
    for (unsigned which = 1; which + 1 < 1U << formula.operands; ++which) {
      SCOPED_TRACE(which);
      Numbers numbers(formula.operands);
      for (size_t k = 0; k < numbers.size(); ++k) {
        if ((which >> k & 1) != 0) numbers[k] = 0.3 + 0.4 * static_cast<double>(k);
      }
      CheckMap(formula, numbers, {{2, 41}, {2, 41}});
    }
  }
  for (const double exponent : {2.0, 3.0, 0.5, -0.5, -1.0, 1.0, 0.0, -2.0})
    CheckMap(FormulaNamed("pow"), {std::nullopt, exponent}, {{70}});
  CheckMap(FormulaNamed("div"), {std::nullopt, -8.0}, {{70}});
  CheckMap(FormulaNamed("leaky_relu"), {std::nullopt, -0.5}, {{70}});
}

TEST(GeneralMap, BroadcastsAnyAxes) {
  for (const std::vector<Shape>& shapes : std::vector<std::vector<Shape>>{
           {{}, {}, {}},
           {{3, 7, 9, 96}, {3, 1, 1, 96}, {1, 1, 1, 96}},  // Large enough for threads.
           {{2, 50, 3}, {1, 1, 3}, {2, 50, 1}},
           {{1, 1}, {6, 1}, {1, 33}},
           {{2, 1, 3, 1, 2, 1, 2, 1}, {1, 2, 1, 2, 1, 3, 1, 2}, {1, 1, 1, 1, 1, 1, 1, 1}}}) {
    CheckMap(FormulaNamed("mul_add"), Numbers(3), shapes);
  }
}

// Passes if the numbers differ by a few roundings of float32, also near zero.
testing::AssertionResult SameFloat(double actual, double expected) {
  const auto rounded = static_cast<float>(expected);
  if (actual == rounded || (std::isnan(actual) && std::isnan(rounded)) ||
      (std::isfinite(rounded) && std::abs(actual - rounded) <= 2e-6 * std::abs(rounded) + 1e-37)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << actual << " is not " << rounded;
}

TEST(GeneralMap, ValuesAreRightForAnyArgument) {
  Floats edges = {0, kNan};
  for (const double size : {0x1p-130, 0x1p-60, 0x1p-20, 0.25, 0.5, 1.0, 2.5, 3.0, 15.0, 21.0, 88.0,
                            89.0, 200.0, 0x1p24, 0x1p24 + 2, 0x1p60, kInf}) {
    edges.insert(edges.end(), {size, -size});
  }
  const int64_t count = std::ssize(edges);
  for (const MapFormula& formula : MapFormulas()) {
    if (formula.name == "mul_add") continue;  // Its product is rounded.
    std::vector<Array> inputs = {
        {{count, 1, 1}, edges}, {{1, count, 1}, edges}, {{1, 1, 4}, {-kInf, 0, 1, kNan}}};
    inputs.resize(formula.operands);
    const Numbers values(formula.operands);
    const Array expected = MapByLoops(formula, values, inputs);
    ForEachCpuVariant([&](int) {
      const Array y = RunWithGradients(MapOf(formula.name, values), inputs)[0];
      for (size_t i = 0; i < y.values.size(); ++i)
        ASSERT_TRUE(SameFloat(y.values[i], expected.values[i])) << formula.name << " at " << i;
    });
  }
}

// The gradients are those of PyTorch 2.10.
TEST(GeneralMap, GradientsAtKinksAndTiesArePyTorchs) {
  struct Kink {
    std::string function;
    Floats operands;
    Floats gradients;
  };
  for (const auto& [function, operands, gradients] :
       std::vector<Kink>{{"abs", {0}, {0}},
                         {"abs", {kNan}, {0}},
                         {"sqrt", {0}, {kInf}},
                         {"rsqrt", {0}, {-kInf}},
                         {"log", {0}, {kInf}},
                         {"softplus", {kInf}, {1}},
                         {"softplus", {-kInf}, {0}},
                         {"hardswish", {-3}, {0}},
                         {"hardswish", {3}, {1}},
                         {"hardsigmoid", {3}, {0}},
                         {"leaky_relu", {0, 0.25}, {0.25, 0}},
                         {"maximum", {1, 1}, {0.5, 0.5}},
                         {"minimum", {1, 1}, {0.5, 0.5}},
                         {"maximum", {kNan, 1}, {1, 1}},
                         {"pow", {0, 0}, {0, 0}},
                         {"pow", {0, 2}, {0, 0}},
                         {"pow", {-2, 2}, {-4, kNan}},
                         {"div", {1, 0}, {kInf, -kInf}},
                         {"remainder", {-7, 2}, {1, 4}},
                         {"where", {0, kNan, 1}, {0, 0, 1}},
                         {"clamp", {1, 1, 2}, {1, 0, 0}},
                         {"clamp", {2, 1, 2}, {1, 0, 0}},
                         {"clamp", {0, 2, 1}, {0, 0, 1}},
                         {"clamp", {kNan, 1, 2}, {0, 0, 0}},
                         {"hardtanh", {1, 1, 2}, {0, 0, 0}}}) {
    SCOPED_TRACE(function + testing::PrintToString(operands));
    std::vector<Array> inputs;
    for (const double operand : operands) inputs.push_back({{1}, {operand}});
    const auto results = RunWithGradients(MapOf(function, Numbers(inputs.size())), inputs);
    for (size_t k = 0; k < inputs.size(); ++k)
      EXPECT_TRUE(SameFloat(results.at(1 + k).values[0], gradients[k])) << "operand " << k;
  }
}

TEST(GeneralMap, StepsAndComparisonsHaveNoGradient) {
  for (const MapFormula& formula : MapFormulas()) {
    const std::vector inputs(formula.operands, Array::Filled({2}, 1));
    EXPECT_EQ(RunWithGradients(MapOf(formula.name, Numbers(inputs.size())), inputs).size(),
              formula.is_smooth ? 1 + inputs.size() : 1)
        << formula.name;
  }
}

TEST(GeneralMap, UsesTheOpsThatKernelsFuse) {
  Graph graph(Builtins());
  const ValueId x = graph.Input({DType::kF32, {4, 8}});
  ValueId y = Must(Map(graph, "silu", {x}));
  y = Must(Map(graph, "mul", {y, x}));
  y = Must(Map(graph, "add", {x, y}));
  y = Must(Map(graph, "sub", {1.0, y}));
  y = Must(Map(graph, "div", {y, 8.0}));
  graph.Store(Must(Map(graph, "div", {y, 3.0})), {0});
  EXPECT_THAT(LiveOps(graph), ElementsAre("silu", "mul", "add", "affine", "affine", "map"));
}

TEST(GeneralMap, OverwritesOnlyAnOperandOfItsOwnShape) {
  const auto workspace = [](const Shape& first, const Shape& second) {
    Graph graph(Builtins());
    const ValueId a = Must(Map(graph, "abs", {graph.Input({DType::kF32, first}, Location{0})}));
    const ValueId y = Must(Map(graph, "div", {graph.Input({DType::kF32, second}, Location{1}), a}));
    graph.Store(Must(Map(graph, "abs", {y})), {2});
    std::vector dtypes(graph.values().size(), DType::kF32);
    if (first != Shape{2, 1024}) dtypes[y] = DType::kBF16;  // It then has as many bytes as `a`.
    graph.SetTypes(dtypes);
    return PlanMemory(graph).workspace_bytes;
  };
  EXPECT_EQ(workspace({2, 1024}, {2, 1}), 8192);
  EXPECT_EQ(workspace({1, 1024}, {2, 1}), 8192);
}

TEST(GeneralMap, UnderBf16IntegersAndExponentialsStayFloat32) {
  const auto type_of = [](const GraphBuilder& build) {
    Graph graph(Builtins(), {.precision = Precision::kBf16});
    const ValueId x = graph.Input({DType::kF32, {8, 8}}, Location{0});
    const ValueId product =
        Must(graph.Apply("matmul", {x, x}, {{"transpose_a", false}, {"transpose_b", false}}));
    const ValueId y = Must(build(graph, {product, x}));
    graph.Store(Must(Reduce(graph, "sum", y, {0})), {1});
    return Lower(graph, DeviceUnderTest()).spec(y).dtype;
  };
  EXPECT_EQ(type_of(MapOf("hardswish", Numbers(1))), DType::kBF16);
  EXPECT_EQ(type_of([](Graph& g, const Ids& in) { return Map(g, "where", {in[1], in[0], 0.0}); }),
            DType::kBF16);
  EXPECT_EQ(type_of(MapOf("where", {std::nullopt, 1001.0, 0.0})), DType::kF32);
  EXPECT_EQ(type_of(MapOf("pow", {std::nullopt, 2.0})), DType::kF32);
  for (const char* name : {"exp", "log", "rsqrt", "softplus", "floor", "whole"})
    EXPECT_EQ(type_of(MapOf(name, Numbers(1))), DType::kF32) << name;
}

TEST(GeneralMap, RefusesWrongOperands) {
  Graph graph(Builtins());
  const auto floats = [&](const Shape& shape) { return graph.Input({DType::kF32, shape}); };
  const auto status = [&](const char* name, const std::vector<Operand>& operands) {
    return Map(graph, name, operands).status();
  };
  const ValueId x = floats({2, 3});
  EXPECT_TRUE(FailsWith(status("gamma", {x}), {"no elementwise function 'gamma'"}));
  EXPECT_TRUE(FailsWith(status("add", {x}), {"add takes 2 operands, not 1"}));
  EXPECT_TRUE(FailsWith(status("relu", {1.0}), {"must be a tensor"}));
  EXPECT_TRUE(FailsWith(status("add", {1.0, 2.0}), {"must be a tensor"}));
  EXPECT_TRUE(FailsWith(status("add", {x, floats({3})}), {"[2, 3] and [3] do not broadcast"}));
  EXPECT_TRUE(FailsWith(status("add", {x, floats({2, 2})}), {"do not broadcast"}));
  EXPECT_TRUE(FailsWith(status("exp", {graph.Input({DType::kI32, {2}})}), {"int32"}));
  EXPECT_TRUE(FailsWith(status("exp", {floats(Shape(9, 2))}), {"more than 8 axes"}));
  EXPECT_TRUE(FailsWith(status("div", {floats({1LL << 40, 1}), floats({1, 1LL << 40})}),
                        {"too many elements"}));
}

}  // namespace
}  // namespace lockstep::test
