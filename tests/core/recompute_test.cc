#include "core/graph/recompute.h"

#include "core/graph/autodiff.h"
#include "core/graph/lower.h"
#include "core/train/memory_estimate.h"
#include "tests/core/training.h"

namespace lockstep::test {
namespace {

class Recomputation : public Training {
 protected:
  void UseResidualNetwork() {
    std::vector<LayerSpec>& layers = job_.model.layers;
    const Attrs filters = {{"out_channels", 16}, {"kernel_size", 3}, {"padding", 1}};
    layers = {{"conv2d", filters, "sum0"}};
    for (int block = 0; block < 4; ++block) {
      const std::string branch = absl::StrCat("branch", block);
      layers.insert(
          layers.end(),
          {{"conv2d", filters},
           {"batch_norm2d"},
           {"relu"},
           {"dropout", {{"p", 0.3}}},
           {"conv2d", filters, branch},
           {"add", {}, absl::StrCat("sum", block + 1), {absl::StrCat("sum", block), branch}}});
    }
    layers.insert(layers.end(), {{"global_avg_pool2d"}, {"linear", {{"out_features", 5}}}});
    job_.optimizer = {"adamw"};
    job_.train.steps = 4;
  }

  // GPT-2 has dropout by default.
  void UseTransformer(const std::string& family, int layers, int width = 32, int length = 16) {
    auto random = SeededRandom();
    WriteNpy("x.npy", Array::Below({23, length}, 64, random), DType::kI64);
    WriteNpy("y.npy", Array::Below({23, length}, 64, random), DType::kI64);
    job_.model = {.family = family, .config = {{"vocab_size", 64}}};
    const bool is_gpt2 = family == "gpt2";
    job_.model.config.Set(is_gpt2 ? "n_layer" : "num_hidden_layers", layers);
    job_.model.config.Set(is_gpt2 ? "n_embd" : "hidden_size", width);
    job_.model.config.Set(is_gpt2 ? "n_head" : "num_attention_heads", 2);
    if (!is_gpt2) job_.model.config.Set("intermediate_size", width * 3);
    job_.optimizer = {"adamw"};
    job_.train.steps = 3;
  }

  std::unique_ptr<JobPlan> Plan(bool recomputes, int ranks = 1) {
    job_.train.recompute = recomputes;
    InputFiles files;
    return Must(JobPlan::Create(Builtins(), job_, {ranks}, files));
  }

  Graph Lowered(bool recomputes, int ranks = 1) {
    return Lower(Plan(recomputes, ranks)->model().graph, "cpu");
  }

  double ShareOfActivations() {
    return static_cast<double>(EstimateMemory(*Plan(true), "cpu").activations) /
           static_cast<double>(EstimateMemory(*Plan(false), "cpu").activations);
  }

  static int64_t Count(const Graph& graph, std::string_view op) {
    return std::ranges::count_if(graph.LiveNodes(),
                                 [&](int node) { return graph.nodes()[node].op == op; });
  }

  void ExpectSameBits(int ranks, std::string_view repeated_op) {
    for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
      SCOPED_TRACE(PrecisionName(precision));
      job_.train.precision = precision;
      ASSERT_GT(Count(Lowered(true, ranks), repeated_op),
                Count(Lowered(false, ranks), repeated_op));
      job_.train.recompute = false;
      const Trained plain = Train({.ranks = ranks});
      job_.train.recompute = true;
      const Trained lean = Train({.ranks = ranks});
      EXPECT_TRUE(Close(lean.weights, plain.weights, 0));
      EXPECT_GT(Distance(lean.weights, lean.initial), 0);
      EXPECT_EQ(lean.steps.back().grad_norm, plain.steps.back().grad_norm);
    }
  }
};

TEST_F(Recomputation, ChangesNoBitWithDropoutAndBatchNormOverTwoRanks) {
  UseResidualNetwork();
  ExpectSameBits(2, "dropout");
  const std::vector<int64_t> exchanges = ExchangeSizes(Lowered(false, 2));
  EXPECT_EQ(exchanges.size(), 8);
  EXPECT_EQ(ExchangeSizes(Lowered(true, 2)), exchanges);
}

TEST_F(Recomputation, ChangesNoBitOfTransformersThatAccumulate) {
  job_.train.micro_batch_size = 2;
  for (const char* family : {"gpt2", "llama"}) {
    UseTransformer(family, 3);
    ExpectSameBits(2, "attention");
  }
}

TEST_F(Recomputation, CutsTheActivationsOfTwelveLayersToAFifth) {
  for (const char* family : {"gpt2", "llama"}) {
    UseTransformer(family, 12, /*width=*/256, /*length=*/128);
    for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
      job_.train.precision = precision;
      EXPECT_LE(ShareOfActivations(), 0.2) << family << " " << PrecisionName(precision);
      EXPECT_LE(Count(Lowered(true), "attention"), 2 * 12);
    }
  }
}

TEST_F(Recomputation, SegmentsGrowWithTheDepth) {
  UseTransformer("gpt2", 200);
  EXPECT_LT(ShareOfActivations(), 0.05);
}

TEST_F(Recomputation, FrozenLayersAtTheStartRunOnce) {
  UseTransformer("gpt2", 8);
  job_.model.freeze = {{"transformer.w*", "transformer.h.0.*", "transformer.h.1.*",
                        "transformer.h.2.*", "transformer.h.3.*"}};
  EXPECT_LT(ShareOfActivations(), 0.6);
  EXPECT_LE(Count(Lowered(true), "attention"), 8 + 4);
}

TEST_F(Recomputation, AWideModelRepeatsItsNormsAndActivationsUnasked) {
  for (const auto& [family, norm] : {std::pair{"gpt2", "layer_norm"}, {"llama", "rms_norm"}}) {
    SCOPED_TRACE(family);
    UseTransformer(family, 2);
    const Graph narrow = Lowered(false);
    EXPECT_EQ(Count(narrow, norm), 5);
    UseTransformer(family, 2, /*width=*/768, /*length=*/4);
    const Graph wide = Lowered(false);
    EXPECT_EQ(Count(wide, norm), 10);
    for (const char* op : {"matmul", "attention", "dropout"})
      EXPECT_EQ(Count(wide, op), Count(narrow, op)) << op;
  }
}

// Tied layers give enough products to pay for the copies, with few weights.
TEST_F(Recomputation, RepeatingCheapOpsChangesNoBit) {
  const Attrs wide = {{"out_features", 256}};
  std::vector<LayerSpec>& layers = job_.model.layers;
  layers = {{"flatten"},
            {"linear", wide},
            {"layer_norm"},
            {"linear", wide, "gate"},
            {"silu", {}, "silu"},
            {"linear", wide, "up", {"gate"}},
            {"mul", {}, "", {"silu", "up"}}};
  layers.insert(
      layers.begin(),
      {{"conv2d", {{"out_channels", 2}, {"kernel_size", 3}}}, {"batch_norm2d"}, {"relu"}});
  layers.insert(layers.end(), 40, {"linear", wide.With("tie_to", "up")});
  layers.insert(layers.end(), {{"rms_norm"}, {"linear", {{"out_features", 5}}}});
  job_.optimizer = {"adamw"};
  job_.train.steps = 2;
  const Graph graph = Lowered(false);
  EXPECT_EQ(Count(graph, "layer_norm"), 2);
  EXPECT_EQ(Count(graph, "rms_norm"), 2);
  EXPECT_EQ(Count(graph, "silu+mul"), 3);  // One is part of the gradient.
  EXPECT_EQ(Count(graph, "batch_norm+relu"), 2);
  for (const int ranks : {1, 2}) ExpectSameBits(ranks, "matmul");
}

TEST_F(Recomputation, ACheapOpIsRepeatedOnlyFromWhatIsKeptAnyway) {
  const auto count = [](const std::string& op, double spare_bytes_per_flop) {
    Graph graph(Builtins());
    const Attrs plain = {{"transpose_a", false}, {"transpose_b", false}};
    const ValueId weight = graph.Input({DType::kF32, {64, 64}}, Location{0});
    ValueId x = graph.Input({DType::kF32, {256, 64}}, Location{1});
    const ValueId seed = graph.Input({DType::kF32, {256, 64}}, Location{2});
    for (int layer = 0; layer < 4; ++layer)
      x = Must(graph.Apply("matmul", {Must(graph.Apply(op, {x})), weight}, plain));
    graph.Store(*Must(Differentiate(graph, x, seed, std::array{weight})).front(), {3});
    return Count(RecomputeCheapValues(graph, spare_bytes_per_flop), op);
  };
  EXPECT_EQ(count("silu", 1), 7);  // Only backward reads the last one.
  EXPECT_EQ(count("silu", 1e-3), 4);
  // Its gradient reads its output, so nothing keeps its input but for the graph's own.
  EXPECT_EQ(count("tanh", 1), 5);
}

TEST_F(Recomputation, AGraphWithNothingToGainStaysAsItIs) {
  job_.model.layers = {{"flatten"}, {"linear", {{"out_features", 5}}}};
  EXPECT_EQ(Lowered(true).LiveNodes().size(), Lowered(false).LiveNodes().size());
}

TEST_F(Recomputation, AnInputThatIsUpdatedInPlaceIsNotReadAgain) {
  auto random = SeededRandom();
  const Array values = Array::Normal({256}, random);
  const auto run = [&](bool recomputes) {
    Graph graph(Builtins(), {.recomputes = recomputes});
    const ValueId x = graph.Input({DType::kF32, {256}});
    const ValueId seed = graph.Input({DType::kF32, {256}});
    ValueId y = Must(graph.Apply("tanh", {x}));
    const ValueId updated = Must(graph.Apply("relu", {x}));
    for (int layer = 0; layer < 20; ++layer) y = Must(graph.Apply("tanh", {y}));
    const ValueId gradient = *Must(Differentiate(graph, y, seed, std::array{x})).front();
    return RunGraph(graph, {{x, values}, {seed, values}}, {gradient, updated}, 1, {{updated, x}});
  };
  EXPECT_TRUE(Close(run(true).front(), run(false).front(), 0));
}

TEST_F(Recomputation, TheEstimateIsTheWorkspaceOfTheCompiledProgram) {
  UseResidualNetwork();
  job_.data.eval.reset();
  const auto device = OpenCpu();
  for (const bool recomputes : {false, true}) {
    const auto plan = Plan(recomputes);
    const MemoryEstimate memory = EstimateMemory(*plan, "cpu", device.get());
    EXPECT_GT(memory.scratch, 0);
    EXPECT_EQ(memory.activations + memory.scratch,
              Must(Program::Compile(plan->model().graph, *device)).workspace_bytes());
  }
}

// The second micro-batch is the smaller, but holds a filter's gradient until it has added that.
TEST_F(Recomputation, TheEstimateCountsAShortMicroBatchThatAdds) {
  const Attrs filters = {{"out_channels", 256}, {"kernel_size", 3}, {"padding", 1}};
  job_.model.layers = {{"conv2d", filters},
                       {"conv2d", filters},
                       {"global_avg_pool2d"},
                       {"linear", {{"out_features", 5}}}};
  job_.train.batch_size = 3;
  job_.train.micro_batch_size = 2;
  EXPECT_GT(EstimateMemory(*Plan(false), "cpu").activations, 256 * 256 * 9 * sizeof(float));
}

}  // namespace
}  // namespace lockstep::test
