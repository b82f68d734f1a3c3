#include <cmath>

#include "core/graph/autodiff.h"
#include "core/graph/joining.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

const TensorSpec kVector = {DType::kF32, {64}};

TEST(Graph, InfersShapesAndRefusesThoseThatDoNotFit) {
  Graph graph(Builtins());
  const ValueId a = graph.Input({DType::kF32, {2, 3}});
  const Attrs plain = {{"transpose_a", false}, {"transpose_b", false}};
  EXPECT_EQ(graph.spec(Must(graph.Apply("matmul", {a, graph.View(a, {3, 2})}, plain))).shape,
            (Shape{2, 2}));
  EXPECT_TRUE(FailsWith(graph.Apply("matmul", {a, a}, plain).status(), {"[3, 3]", "[2, 3]"}));
  EXPECT_TRUE(FailsWith(graph.Apply("rellu", {a}).status(), {"did you mean 'relu'"}));
}

TEST(Autodiff, SumsOverEveryUseAndViewAndKnowsWhatHasNoGradient) {
  Graph graph(Builtins());
  const std::vector<ValueId> in = {graph.Input({DType::kF32, {2}}),
                                   graph.Input({DType::kF32, {2}})};
  const ValueId column = graph.View(in[0], {2, 1});
  const ValueId square = Must(graph.Apply("mul", {column, column}));
  Must(graph.Apply("relu", {in[1]}));
  const ValueId y = Must(graph.Apply("add", {graph.View(square, {2}), in[0]}));
  const ValueId dy = graph.Input({DType::kF32, {2}});
  const auto gradients = Must(Differentiate(graph, y, dy, in));
  EXPECT_EQ(gradients[1], std::nullopt);
  EXPECT_THAT(
      RunGraph(graph, {{in[0], {{2}, {3, -5}}}, {dy, {{2}, {1, 10}}}}, {*gradients[0]})[0].values,
      ElementsAre(7, -90));
}

TEST(Autodiff, RefusesAnOpWithNoGradient) {
  Graph graph(Builtins());
  const std::vector<ValueId> x = {graph.Input({DType::kF32, {2, 2}})};
  const ValueId y = Must(graph.Apply("sum_rows", x));
  EXPECT_TRUE(FailsWith(Differentiate(graph, y, y, x).status(), {"'sum_rows' has no gradient"}));
}

// The stand-in for a fused kernel is sigmoid's, so the result shows which ran.
TEST(Program, FusesTwoOpsOnlyIfNothingElseNeedsWhatLiesBetween) {
  Registry registry = Builtins();
  registry.Add(KernelName(FusedOp("tanh", "relu"), "cpu"),
               *Must(registry.Find<KernelDef>(KernelName("sigmoid", "cpu"))));
  for (const bool is_needed : {false, true}) {
    Graph graph(registry);
    const ValueId x = graph.Input({DType::kF32, {1}});
    const ValueId between = Must(graph.Apply("tanh", {x}));
    const ValueId y = Must(graph.Apply("relu", {between}));
    const ValueId sum = Must(graph.Apply("add", {y, is_needed ? between : y}));
    EXPECT_EQ(RunGraph(graph, {{x, {{1}, {0}}}}, {sum})[0].values[0], is_needed ? 0 : 1);
  }
}

// The stand-in is mul's kernel.
TEST(Program, FusesAnOpWithOneWhoseOtherInputsAreReadyBeforeIt) {
  Registry registry = Builtins();
  const std::string pair = FusedOp("relu", "add");
  registry.Add(KernelName(pair, "cpu"), *Must(registry.Find<KernelDef>(KernelName("mul", "cpu"))));
  const auto run = [&](bool other_comes_first, bool is_left) {
    Graph graph(registry);
    const ValueId x = graph.Input({DType::kF32, {1}});
    ValueId other = other_comes_first ? Must(graph.Apply("add", {x, x})) : 0;
    const ValueId between = Must(graph.Apply("relu", {x}));
    if (!other_comes_first) other = Must(graph.Apply("add", {x, x}));
    const ValueId sum = Must(
        graph.Apply("add", is_left ? std::vector{between, other} : std::vector{other, between}));
    return RunGraph(graph, {{x, {{1}, {3}}}}, {Must(graph.Apply("relu", {sum}))})[0].values[0];
  };
  for (const bool is_left : {false, true}) {
    EXPECT_EQ(run(true, is_left), 3 * 6);
    EXPECT_EQ(run(false, is_left), 3 + 6);
  }
}

TEST(JoinNodes, MovesAnOpForwardOnlyIfThatChangesNothing) {
  Registry registry = Builtins();
  registry.Add(KernelName(JoinedOp("tanh", "mul"), "cpu"), KernelDef());
  enum Hazard { kNone, kLateInput, kUpdatedInput, kOverwritesInput };
  for (const Hazard hazard : {kNone, kLateInput, kUpdatedInput, kOverwritesInput}) {
    Graph graph(registry);
    const ValueId x = graph.Input(kVector, Location{0});
    ValueId other = Must(graph.Apply("relu", {graph.Input(kVector, Location{1})}));
    if (hazard == kUpdatedInput) graph.Store(other, {1});
    const ValueId between = Must(graph.Apply("tanh", {x}));
    graph.Store(between, {2});
    graph.Store(Must(graph.Apply("gelu", {x})), {3});
    if (hazard == kLateInput) other = Must(graph.Apply("relu", {other}));
    graph.Store(Must(graph.Apply("mul", {between, other})), {hazard == kOverwritesInput ? 0 : 4});

    const Graph joined = JoinNodes(graph, "cpu");
    const Node& node = joined.nodes()[1];
    EXPECT_EQ(node.op, hazard == kNone ? "tanh&mul" : "tanh") << hazard;
    EXPECT_EQ(node.inputs, hazard == kNone ? (std::vector{x, other}) : std::vector{x});
    EXPECT_EQ(node.outputs.size(), node.inputs.size());
  }
}

TEST(MemoryPlan, AChainRunsInPlaceAndDeadNodesDoNotRun) {
  Graph graph(Builtins());
  const ValueId x = graph.Input(kVector, Location{0});
  Must(graph.Apply("gelu", {x}));
  ValueId y = x;
  for (int i = 0; i < 10; ++i) y = Must(graph.Apply("tanh", {y}));
  graph.Store(y, {1});
  const MemoryPlan plan = PlanMemory(graph);
  EXPECT_EQ(plan.nodes.size(), 10);
  EXPECT_EQ(plan.workspace_bytes, kVector.bytes());
}

TEST(MemoryPlan, ReusesMemoryBetweenOpsThatCannotRunInPlace) {
  Graph graph(Builtins());
  ValueId y = graph.Input({DType::kF32, {1, 8, 8}}, Location{0});
  for (int i = 0; i < 10; ++i) y = Must(graph.Apply("transpose", {y}));
  graph.Store(y, {1});
  EXPECT_EQ(PlanMemory(graph).workspace_bytes, 2 * kVector.bytes());
}

// Values that wrongly shared memory would differ from the same arithmetic on separate arrays.
TEST(Program, RandomGraphsComputeWhatSeparateArraysDo) {
  auto random = SeededRandom();
  for (int round = 0; round < 100; ++round) {
    Graph graph(Builtins());
    const ValueId input = graph.Input({DType::kF32, {1, 67}});
    std::vector<std::pair<ValueId, Array>> pool = {{input, Array::Normal({1, 67}, random)}};
    for (int node = 0; node < 30; ++node) {
      const auto [a, x] = pool[random() % pool.size()];
      const auto [b, other] = pool[random() % pool.size()];
      Array y = x;
      if (x.shape == other.shape && random() % 2 == 0) {
        std::ranges::transform(x.values, other.values, y.values.begin(), std::plus<>());
        pool.emplace_back(Must(graph.Apply("add", {a, b})), y);
      } else if (x.shape[1] + other.shape[1] < 300 && random() % 3 == 0) {
        y.values.insert(y.values.end(), other.values.begin(), other.values.end());
        y.shape[1] += other.shape[1];
        pool.emplace_back(Must(graph.Apply("concat_columns", {a, b})), y);
      } else {
        for (double& value : y.values) value = std::tanh(value);
        pool.emplace_back(
            graph.View(Must(graph.Apply("tanh", {graph.View(a, {x.shape[1]})})), x.shape), y);
      }
    }
    const std::vector<size_t> picks = {30, 29, 28, random() % 31, random() % 31};
    std::vector<ValueId> outputs;
    outputs.reserve(picks.size());
    for (const size_t pick : picks) outputs.push_back(pool[pick].first);
    const std::vector<Array> results = RunGraph(graph, {pool[0]}, outputs);
    for (size_t i = 0; i < picks.size(); ++i) {
      ASSERT_TRUE(Close(results[i], pool[picks[i]].second, 1e-4));
    }
  }
}

TEST(Program, AsksForEachPortAtItsFirstUseAndReleasesItAfterItsLast) {
  Graph graph(Builtins());
  const ValueId early = Must(graph.Apply("relu", {graph.Input(kVector, Location{0})}));
  const ValueId middle = Must(graph.Apply("relu", {graph.Input(kVector, Location{1})}));
  graph.Store(Must(graph.Apply("relu", {early})), {2});
  graph.Store(early, {3});
  graph.Store(middle, {4});
  const auto device = OpenCpu();
  std::array<Region, 5> regions;
  std::vector<Region*> ports;
  ports.reserve(regions.size());
  for (Region& region : regions) {
    ports.push_back(&(region = Must(Region::OnDevice(*device, kVector.bytes()))));
  }
  std::vector<int> released;
  const auto release = [&](int port) {
    released.push_back(port);
    return absl::OkStatus();
  };
  std::vector<int> needed;
  const auto need = [&](int port) {
    needed.push_back(port);
    EXPECT_THAT(released, Not(testing::Contains(port)));
    return absl::OkStatus();
  };
  const auto exchange = [](double*, int64_t) { return absl::InternalError("there is none"); };
  ASSERT_OK(Must(Program::Compile(graph, *device))
                .Run(*Must(device->NewStream("test")), {}, ports, need, release, exchange));
  EXPECT_THAT(needed, testing::UnorderedElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(released, ElementsAre(0, 1, 4, 2, 3));
}

}  // namespace
}  // namespace lockstep::test
