// The general ops other than Map.

#include <cmath>
#include <numeric>

#include "core/graph/autodiff.h"
#include "core/graph/lower.h"
#include "core/graph/memory_plan.h"
#include "tests/ops/general_check.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

using testing::IsNan;

GraphBuilder Reducing(const std::string& kind, const Ints& axes) {
  return [=](Graph& graph, const Ids& in) { return Reduce(graph, kind, in[0], axes); };
}

// Folds the products of the operands' elements.
Array FoldByLoops(reference::Operands in, const Ints& axes, double start,
                  double (*combine)(double, double)) {
  Shape whole = in[0].shape;
  std::ranges::transform(whole, in.back().shape, whole.begin(), std::ranges::max);
  Shape shape = whole;
  for (const int64_t axis : axes) shape[axis] = 1;
  Array result = Array::Filled(shape, start);
  ForEachIndex(whole, [&](const Shape& index) {
    double term = 1;
    for (const Array& operand : in) term *= operand.values[BroadcastOffset(operand, index)];
    double& total = result.values[BroadcastOffset(result, index)];
    total = combine(total, term);
  });
  return result;
}

Array SumByLoops(reference::Operands in, const Ints& axes) {
  return FoldByLoops(in, axes, 0, [](double a, double b) { return a + b; });
}

// These reach one stage and several, lanes on kept and on reduced axes, and short last runs.
std::vector<std::pair<Shape, Ints>> ReducedShapes() {
  return {{{20, 5}, {1}},
          {{20, 13}, {1}},
          {{17, 64}, {1}},
          {{16, 77}, {1}},
          {{2, 4500}, {1}},
          {{4200, 2}, {0}},
          {{3, 11, 13, 70}, {1, 2}},
          {{3, 17, 70}, {0, 2}},
          {{70, 17, 9}, {2, 0}},
          {{2, 3, 2, 5, 2, 3}, {0, 2, 4}},
          {{6, 7}, {0, 1}},
          {{5, 1}, {1}}};
}

TEST(GeneralReduce, SumsMatchFloat64) {
  auto random = SeededRandom();
  for (const auto& [shape, axes] : ReducedShapes()) {
    SCOPED_TRACE(FormatShape(shape));
    CheckGeneral(Reducing("sum", axes), {OddSteps(shape, random)},
                 [&](reference::Operands in) { return SumByLoops(in, axes); });
  }
}

TEST(GeneralReduce, SumsOfProductsMatchFloat64) {
  auto random = SeededRandom();
  for (const Shape& other : {Shape{3, 70, 45}, {3, 1, 45}, {1, 70, 1}, {1, 1, 1}}) {
    for (const Ints& axes : {Ints{1}, {0, 2}, {}}) {
      SCOPED_TRACE(FormatShape(other) + FormatShape(axes));
      CheckGeneral([&](Graph& g, const Ids& in) { return SumOfProducts(g, in[0], in[1], axes); },
                   {OddSteps({3, 70, 45}, random), OddSteps(other, random)},
                   [&](reference::Operands in) { return SumByLoops(in, axes); });
    }
  }
}

TEST(GeneralReduce, ExtremesMatchFloat64) {
  auto random = SeededRandom();
  for (const auto& [shape, axes] : ReducedShapes()) {
    SCOPED_TRACE(FormatShape(shape));
    // No two are equal, and none is near 0, which a wrong padding would give.
    Array x = Array::Filled(shape, 0);
    std::iota(x.values.begin(), x.values.end(), 10);
    std::ranges::shuffle(x.values, random);
    x = reference::Map(x, [](double v) { return v / 1024; });
    CheckGeneral(Reducing("min", axes), {x}, [&](reference::Operands in) {
      return FoldByLoops(in, axes, INFINITY, [](double a, double b) { return std::min(a, b); });
    });
    CheckGeneral(
        Reducing("max", axes), {reference::Map(x, std::negate())},
        [&](reference::Operands in) {
          return FoldByLoops(in, axes, -INFINITY,
                             [](double a, double b) { return std::max(a, b); });
        },
        /*differentiated=*/0);
  }
}

TEST(GeneralReduce, ALongSumKeepsItsDigits) {
  constexpr int64_t kCount = 1 << 18;
  const Array sum = RunWithGradients(Reducing("sum", {0}), {Array::Filled({kCount, 1}, 0.1F)})[0];
  EXPECT_NEAR(sum.values[0] / (kCount * double{0.1F}), 1, 2e-6);
}

TEST(GeneralReduce, TiesShareTheGradientAndTheFirstWins) {
  Array x = Array::Filled({3, 70}, 0);
  x.at({0, 5}) = x.at({0, 66}) = 2;
  x.at({1, 3}) = INFINITY;
  x.at({1, 40}) = x.at({1, 69}) = NAN;
  x.at({2, 69}) = -1;
  ForEachCpuVariant([&](int) {
    const auto largest = RunWithGradients(Reducing("max", {1}), {x});
    EXPECT_THAT(largest[0].values, ElementsAre(2, IsNan(), 0));
    EXPECT_THAT((Floats{largest[1].at({0, 5}), largest[1].at({0, 66}), largest[1].at({0, 6})}),
                ElementsAre(0.5, 0.5, 0));
    EXPECT_THAT(RunWithGradients(Reducing("min", {1}), {x})[0].values, ElementsAre(0, IsNan(), -1));
    const auto places = RunWithGradients(Reducing("argmax", {1}), {x});
    EXPECT_THAT(places[0].values, ElementsAre(5, 40, 0));
    EXPECT_EQ(places.size(), 1) << "it has no gradient";
    EXPECT_THAT(RunWithGradients(Reducing("argmin", {1}), {x})[0].values, ElementsAre(0, 40, 69));
    EXPECT_EQ(RunWithGradients(Reducing("argmin", {0}), {x})[0].values[66], 1);
  });
}

TEST(GeneralReduce, CumulativeSumsMatchFloat64) {
  auto random = SeededRandom();
  for (const int64_t axis : {0, 1, 2}) {
    CheckGeneral([&](Graph& graph, const Ids& in) { return CumulativeSum(graph, in[0], axis); },
                 {OddSteps({3, 9, 37}, random)},
                 [&](reference::Operands in) {
                   Array sums = in[0];
                   ForEachIndex(sums.shape, [&](const Shape& index) {
                     Shape before = index;
                     if (before[axis]-- > 0) sums.at(index) += sums.at(before);
                   });
                   return sums;
                 });
  }
}

Array ViewByLoops(const Array& x, const StridedView& view) {
  Array result = {view.shape};
  ForEachIndex(view.shape, [&](const Shape& index) {
    result.values.push_back(x.values.at(
        std::inner_product(index.begin(), index.end(), view.strides.begin(), view.offset)));
  });
  return result;
}

TEST(GeneralStrided, CopiesEachKindOfView) {
  auto random = SeededRandom();
  // Each is a view of [4, 6, 40], with the ops that copy it.
  for (const auto& [view, ops] : std::vector<std::pair<StridedView, Strings>>{
           {{{24, 1, 40}, {40, 7, 1}}, {}},
           {{{4, 40, 6}, {240, 1, 40}}, {"transpose"}},
           {{{40, 4, 6}, {1, 240, 40}}, {"transpose"}},
           {{{6, 4, 40}, {40, 240, 1}}, {"copy_strided"}},
           {{{40, 6, 4}, {1, 40, 240}}, {"copy_strided"}},
           {{{4, 40}, {240, 1}, 80}, {"copy_strided"}},
           {{{3, 6, 13}, {240, 40, 3}, 242}, {"copy_strided"}},
           {{{4, 30, 240}, {240, 0, 1}}, {"copy_strided"}},
           {{{4, 240}, {240, 0}, 5}, {"copy_strided"}},
           {{{}, {}, 959}, {"copy_strided"}}}) {
    SCOPED_TRACE(FormatShape(view.shape));
    CheckGeneral([&](Graph& graph, const Ids& in) { return CopyStrided(graph, in[0], view); },
                 {OddSteps({4, 6, 40}, random)},
                 [&](reference::Operands in) { return ViewByLoops(in[0], view); });
    Graph graph(Builtins());
    graph.Store(Must(CopyStrided(graph, graph.Input({DType::kF32, {4, 6, 40}}), view)), {0});
    EXPECT_EQ(LiveOps(graph), ops);
  }
}

TEST(GeneralStrided, TheGradientsOfSlicesShareOneTensor) {
  const auto slice = [](int64_t step) { return StridedView{{4, 80}, {512, 1}, 64 * step}; };
  const auto build = [&](Graph& graph, const Ids& in) {
    ValueId y = Must(CopyStrided(graph, in[0], slice(0)));
    for (int64_t step = 1; step < 7; ++step)
      y = Must(Map(graph, "sub", {Must(CopyStrided(graph, in[0], slice(step))), y}));
    return y;
  };
  auto random = SeededRandom();
  CheckGeneral(build, {OddSteps({4, 512}, random)}, [&](reference::Operands in) {
    Array y = ViewByLoops(in[0], slice(0));
    for (int64_t step = 1; step < 7; ++step) {
      std::ranges::transform(ViewByLoops(in[0], slice(step)).values, y.values, y.values.begin(),
                             std::minus());
    }
    return y;
  });

  Graph graph(Builtins());
  const ValueId x = graph.Input({DType::kF32, {4, 512}}, Location{0});
  const ValueId y = build(graph, {Must(Map(graph, "abs", {x}))});
  const ValueId dy = graph.Input(graph.spec(y), Location{1});
  graph.Store(*Must(Differentiate(graph, y, dy, Ids{x}))[0], {2});
  graph = Lower(graph, DeviceUnderTest());
  const MemoryPlan plan = PlanMemory(graph);
  int in_place = 0;
  for (const int index : plan.nodes) {
    const Node& node = graph.nodes()[index];
    in_place += node.op == "place_strided+add" &&
                plan.locations[node.inputs[1]] == plan.locations[node.outputs[0]];
  }
  EXPECT_EQ(in_place, 6);
}

TEST(GeneralResample, MatchesADenseProduct) {
  auto random = SeededRandom();
  // One row is empty, one names a column twice, and none names column 2.
  const SparseMatrix matrix = {
      {0, 1, 3, 3, 6, 7, 8}, {4, 0, 1, 3, 0, 3, 1, 4}, {1, 0.75, 0.25, -2, 0.5, 1, 1, 3}};
  for (const auto& [shape, axis] : std::vector<std::pair<Shape, int64_t>>{
           {{5}, 0}, {{45, 5}, 1}, {{9, 5, 3}, 1}, {{8, 5, 7, 70}, 1}}) {
    SCOPED_TRACE(FormatShape(shape));
    CheckGeneral([&](Graph& graph, const Ids& in) { return Resample(graph, in[0], axis, matrix); },
                 {OddSteps(shape, random)},
                 [&](reference::Operands in) {
                   Array y = {shape};
                   y.shape[axis] = 6;
                   ForEachIndex(y.shape, [&](Shape index) {
                     const int64_t row = index[axis];
                     double& sum = y.values.emplace_back();
                     for (int64_t k = matrix.starts[row]; k < matrix.starts[row + 1]; ++k) {
                       index[axis] = matrix.columns[k];
                       sum += matrix.weights[k] * in[0].at(index);
                     }
                   });
                   return y;
                 });
  }
}

GraphBuilder Gathering(int64_t axis) {
  return [=](Graph& graph, const Ids& in) { return Gather(graph, in[0], axis, in[1]); };
}

TEST(GeneralGather, MatchesFloat64) {
  auto random = SeededRandom();
  for (const auto& [shape, indices] :
       std::vector<std::pair<Shape, Shape>>{{{3, 7, 37}, {3, 11, 37}},
                                            {{3, 7, 37}, {3, 1, 1}},
                                            {{1, 7, 70}, {30, 11, 1}},
                                            {{3, 7, 1}, {1, 11, 5}},
                                            {{3, 1, 9}, {3, 4, 9}}}) {
    SCOPED_TRACE(FormatShape(shape) + FormatShape(indices));
    const auto by_loops = [&](reference::Operands in) {
      Array y = {{std::max(shape[0], indices[0]), indices[1], std::max(shape[2], indices[2])}};
      ForEachIndex(y.shape, [&](Shape index) {
        index[1] = static_cast<int64_t>(in[1].values[BroadcastOffset(in[1], index)]);
        y.values.push_back(in[0].values[BroadcastOffset(in[0], index)]);
      });
      return y;
    };
    CheckGeneral(
        Gathering(1),
        {OddSteps(shape, random), Array::Below(indices, static_cast<int>(shape[1]), random)},
        by_loops, /*differentiated=*/1);
  }
}

TEST(GeneralGather, AnIndexOutOfRangeGivesNanAndNoGradient) {
  const auto results =
      RunWithGradients(Gathering(0), {{{3}, {7, 8, 9}}, {{7}, {2, -1, 3, NAN, 1e30, 2, 0}}});
  EXPECT_THAT(results[0].values, ElementsAre(9, IsNan(), IsNan(), IsNan(), IsNan(), 9, 7));
  EXPECT_THAT(results[1].values, ElementsAre(1, 0, 2));
  EXPECT_THAT(results[2].values, testing::Each(0));
}

TEST(GeneralIndices, AreClampedToTheirRange) {
  Graph graph(Builtins());
  const ValueId x = graph.Input({DType::kF32, {8}});
  const ValueId y = Must(FromIndices(graph, Must(ToIndices(graph, x, 1001))));
  EXPECT_THAT(
      RunGraph(graph, {{x, {{8}, {0, 999, 1000, 1001, -1, NAN, INFINITY, -1e30}}}}, {y})[0].values,
      ElementsAre(0, 999, 1000, 1000, 0, 0, 1000, 0));
}

// `position` is the seed, the step and the first sample.
Floats Drawn(const std::string& kind, const Shape& shape, const Floats& position, int64_t layer = 0,
             bool per_sample = true, int threads = 1) {
  Graph graph(Builtins());
  const ValueId at = graph.Input({DType::kI64, {3}});
  const ValueId y = Must(Draw(graph, kind, shape, at, layer, per_sample));
  return RunGraph(graph, {{at, {{3}, position}}}, {y}, threads)[0].values;
}

TEST(GeneralDraw, DependsOnlyOnThePosition) {
  for (const std::string kind : {"uniform", "normal"}) {
    const Floats whole = Drawn(kind, {5, 5000}, {1, 2, 0});
    ForEachCpuVariant([&](int threads) {
      EXPECT_TRUE(Drawn(kind, {4, 5000}, {1, 2, 1}, 0, true, threads) ==
                  Floats(whole.begin() + 5000, whole.end()));
    });
    const Floats one_each = Drawn(kind, {40}, {1, 2, 0});
    EXPECT_EQ(Drawn(kind, {1}, {1, 2, 39})[0], one_each[39]);
    EXPECT_NE(one_each[0], one_each[1]);
    EXPECT_NE(Drawn(kind, {40}, {2, 2, 0}), one_each);
    EXPECT_NE(Drawn(kind, {40}, {1, 3, 0}), one_each);
    EXPECT_NE(Drawn(kind, {40}, {1, 2, 0}, /*layer=*/1), one_each);
    EXPECT_EQ(Drawn(kind, {4, 9}, {1, 2, 0}, 0, false), Drawn(kind, {4, 9}, {1, 2, 8}, 0, false));
  }
}

// Kolmogorov and Smirnov's test, at a level of one in a thousand.
TEST(GeneralDraw, HasItsDistribution) {
  for (const std::string kind : {"uniform", "normal"}) {
    Floats values = Drawn(kind, {40, 1000}, {7, 0, 0});
    std::ranges::sort(values);
    double gap = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const double share = kind == "uniform" ? values[i] : std::erfc(-values[i] / std::sqrt(2)) / 2;
      gap = std::max(gap, std::abs(share - (static_cast<double>(i) + 0.5) / 40000));
    }
    EXPECT_LT(gap, 1.95 / std::sqrt(40000)) << kind;
  }
}

TEST(GeneralConstant, GoesThroughEveryPass) {
  std::vector<float> numbers(1000);
  std::iota(numbers.begin(), numbers.end(), -500.0F);
  for (const GraphOptions options : {GraphOptions{}, {Precision::kBf16, /*recomputes=*/true}}) {
    Graph graph(Builtins(), options);
    const ValueId x = graph.Input({DType::kF32, {1000}});
    ValueId y = x;
    for (int layer = 0; layer < 8; ++layer) {
      const ValueId factors = Must(Constant(graph, {1000}, numbers));
      y = Must(Map(graph, "sin", {Must(Map(graph, "mul", {y, factors}))}));
    }
    const ValueId constant = Must(Constant(graph, {1000}, numbers));
    const ValueId dx = *Must(Differentiate(graph, y, constant, Ids{x}))[0];
    const auto results = RunGraph(graph, {{x, Array::Filled({1000}, 0)}}, {constant, dx});
    EXPECT_EQ(results[0].values, Floats(numbers.begin(), numbers.end()));
    EXPECT_TRUE(Close(results[1],
                      reference::Map(results[0], [](double c) { return std::pow(c, 9); }), 1e-5));
  }
}

TEST(GeneralOps, TakeEmptyTensors) {
  const Array empty = {{3, 0}};
  EXPECT_THAT(RunWithGradients(Reducing("sum", {1}), {empty})[0].values, ElementsAre(0, 0, 0));
  EXPECT_EQ(RunWithGradients(Reducing("sum", {0}), {empty})[0].shape, (Shape{1, 0}));
  const auto divide = [](Graph& graph, const Ids& in) { return Map(graph, "div", {in[0], in[1]}); };
  EXPECT_THAT(RunWithGradients(divide, {empty, Array::Filled({3, 1}, 1)})[2].values,
              ElementsAre(0, 0, 0));
  const auto cut = [](Graph& graph, const Ids& in) {
    return CopyStrided(graph, in[0], {{0}, {1}, 2});
  };
  EXPECT_THAT(RunWithGradients(cut, {Array::Filled({2}, 1)})[1].values, ElementsAre(0, 0));
  EXPECT_THAT(RunWithGradients(Gathering(1), {Array::Filled({3, 1}, 1), empty})[1].values,
              ElementsAre(0, 0, 0));
}

TEST(GeneralOps, RefuseWrongArguments) {
  Graph g(Builtins());
  const ValueId x = g.Input({DType::kF32, {2, 3}});
  const ValueId position = g.Input({DType::kI64, {3}});
  for (const auto& [result, message] : std::vector<std::pair<absl::StatusOr<ValueId>, std::string>>{
           {Reduce(g, "mean", x, {0}), "no reduction 'mean'"},
           {Reduce(g, "sum", x, {2}), "[2, 3] has no axis 2"},
           {Reduce(g, "sum", x, {1, 1}), "named twice"},
           {Reduce(g, "sum", position, {0}), "int64"},
           {Reduce(g, "argmax", x, {0, 1}), "one axis"},
           {Reduce(g, "max", g.Input({DType::kF32, {0}}), {0}), "is empty"},
           {Reduce(g, "argmin", g.Input({DType::kF32, {1 << 25}}), {0}), "cannot name"},
           {SumOfProducts(g, x, g.View(x, {3, 2}), {0}), "do not broadcast"},
           {CumulativeSum(g, x, -1), "no axis -1"},
           {CopyStrided(g, x, {{2}, {}}), "one stride for each axis"},
           {CopyStrided(g, x, {{-2}, {1}}), "negative size"},
           {CopyStrided(g, x, {{2}, {3}, 3}), "within 6 elements"},
           {CopyStrided(g, x, {{2}, {-1}, 3}), "within 6 elements"},
           {CopyStrided(g, x, {{1}, {1}, -1}), "within 6 elements"},
           {CopyStrided(g, x, {{5}, {INT64_MAX / 2 + 1}}), "within 6 elements"},
           {CopyStrided(g, x, {{2, 3}, {2, 1}}), "overlap"},
           {Resample(g, x, 2, {{0}}), "no axis 2"},
           {Resample(g, x, 1, {}), "must start in order"},
           {Resample(g, x, 1, {{0, 2, 1}, {0}, {1}}), "must start in order"},
           {Resample(g, x, 1, {{0, 1}, {0}, {}}), "must start in order"},
           {Resample(g, x, 1, {{0, 1}, {3}, {1}}), "element 3 of an axis of 3"},
           {Gather(g, x, 2, x), "no axis 2"},
           {Gather(g, x, 1, g.View(x, {3, 2})), "do not broadcast"},
           {Draw(g, "poisson", {2}, position, 0, true), "no distribution"},
           {Draw(g, "normal", {}, position, 0, true), "batch axis"},
           {Draw(g, "normal", {2}, x, 0, true), "int64 [3]"},
           {Constant(g, {2}, std::array{1.0F}), "cannot have 1 numbers"},
           {ToIndices(g, x, 0), "cannot name 0"},
           {FromIndices(g, x), "int32"}}) {
    EXPECT_TRUE(FailsWith(result.status(), {message}));
    EXPECT_TRUE(absl::IsInvalidArgument(result.status())) << message;
  }
}

}  // namespace
}  // namespace lockstep::test
