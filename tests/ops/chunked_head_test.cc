// A head and its loss in chunks, against float64 loops and against the plain graph.

#include "ops/chunked_head.h"

#include <cmath>

#include "core/graph/autodiff.h"
#include "core/graph/device_pass.h"
#include "core/graph/lower.h"
#include "core/graph/work.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace lockstep::test {
namespace {

constexpr int64_t kIgnoredClass = -100;

struct HeadCase {
  int64_t samples = 3;
  int64_t positions = 171;  // Small chunks then have 256, 256 and 1 rows.
  int64_t width = 13;
  int64_t classes = 37;
  bool has_bias = true;
  bool is_transposed = true;
  bool is_tied = false;  // The features are then rows of the weight.
  bool is_frozen = false;
  bool trains = true;
  bool adds = false;
  double smoothing = 0;
  std::function<bool(int64_t row)> ignores = [](int64_t row) { return row % 7 < 3; };
  Precision precision = Precision::kFp32;

  int64_t rows() const { return samples * positions; }
};

// The results are the totals, and then those of these that the case has: the tallies, and the
// gradients of the features, the weight and the bias.
class HeadGraph {
 public:
  HeadGraph(const Registry& registry, const HeadCase& c)
      : graph(registry, {.precision = c.precision}), case_(c) {
    std::mt19937_64 random = SeededRandom();
    const auto input = [&](DType dtype, Array values) {
      const ValueId id = graph.Input({dtype, values.shape});
      feed[id] = std::move(values);
      return id;
    };
    const auto normal = [&](const Shape& shape) {
      return input(DType::kF32, reference::Map(Array::Normal(shape, random), [](double v) {
                     return BFloat16::From(static_cast<float>(v / 2)).ToFloat();
                   }));
    };
    weight_ = normal(c.is_transposed ? Shape{c.classes, c.width} : Shape{c.width, c.classes});
    features_ = c.is_tied ? input(DType::kI32,
                                  Array::Below({c.rows()}, static_cast<int>(c.classes), random))
                          : normal({c.rows(), c.width});
    std::vector<ValueId> operands = {features_, weight_};
    if (c.is_tied)
      operands[0] = Must(graph.Apply("embedding", operands, {{"num_embeddings", c.classes}}));
    if (c.has_bias) operands.push_back(bias_ = normal({c.classes}));
    Array classes = Array::Below({c.samples, c.positions}, static_cast<int>(c.classes), random);
    for (int64_t row = 0; row < c.rows(); ++row) {
      if (c.ignores(row)) classes.values[row] = kIgnoredClass;
    }
    targets_ = input(DType::kI32, classes);

    logits =
        graph.View(Must(graph.Apply("matmul", operands,
                                    {{"transpose_a", false}, {"transpose_b", c.is_transposed}})),
                   {c.samples, c.positions, c.classes});
    const Attrs ignoring = {{"ignore_index", kIgnoredClass}};
    const auto loss = Must(
        graph.AddNode("cross_entropy", {logits, targets_},
                      ignoring.With("gradient", c.trains).With("label_smoothing", c.smoothing)));
    results = {loss.back()};
    if (!c.trains) {
      results.push_back(Must(graph.Apply("tally_classes", {logits, targets_}, ignoring)));
      return;
    }
    if (c.is_frozen) operands.erase(operands.begin() + 1);
    if (c.is_tied) operands.erase(operands.begin());
    for (const auto& gradient : Must(Differentiate(graph, logits, loss[0], operands)))
      results.push_back(*gradient);
  }

  // With `adds`, each result's location starts as ones, which are then taken off again.
  std::vector<Array> RunOn(Device& device) {
    if (case_.is_frozen && case_.precision == Precision::kBf16) {
      std::vector<DType> dtypes;
      for (const Value& value : graph.values()) dtypes.push_back(value.spec.dtype);
      dtypes[weight_] = DType::kBF16;
      graph.SetTypes(dtypes);
    }
    if (!case_.adds) return RunGraphOn(device, graph, feed, results);
    for (const ValueId result : results) {
      const TensorSpec spec = graph.spec(result);
      graph.AddTo(result, {static_cast<int>(feed.size())});
      feed[graph.Input(spec)] = Array::Filled(spec.shape, 1);
    }
    std::vector<Array> sums = RunGraphOn(device, graph, feed, {});
    for (Array& sum : sums) sum = reference::Map(sum, [](double v) { return v - 1; });
    return sums;
  }

  // Gives each input and result a port of its own.
  Graph Attached() const {
    Graph attached = graph;
    int port = 0;
    for (const auto& [id, values] : feed) attached.Bind(id, {port++});
    for (const ValueId id : results)
      case_.adds ? attached.AddTo(id, {port++}) : attached.Store(id, {port++});
    return attached;
  }

  std::vector<Array> Expected() const {
    const HeadCase& c = case_;
    const Array& weight = feed.at(weight_);
    const auto place = [&](int64_t k, int64_t d) {
      return c.is_transposed ? k * c.width + d : d * c.classes + k;
    };
    Array totals = {{6}, {static_cast<double>(c.samples), 0, 0, 0, 0, 0}};
    Array tallies = Array::Filled({c.classes, 4}, 0);
    Array dx = Array::Filled({c.rows(), c.width}, 0);
    Array dw = Array::Filled(weight.shape, 0);
    Array db = Array::Filled({c.classes}, 0);
    for (int64_t row = 0; row < c.rows(); ++row) {
      if (c.ignores(row)) continue;
      const auto target = static_cast<int64_t>(feed.at(targets_).values[row]);
      const int64_t first =
          c.width * (c.is_tied ? static_cast<int64_t>(feed.at(features_).values[row]) : row);
      const double* x = &(c.is_tied ? weight : feed.at(features_)).values[first];
      double* row_dx = &(c.is_tied ? dw : dx).values[first];
      std::vector<double> z = c.has_bias ? feed.at(bias_).values : std::vector<double>(c.classes);
      double sum = 0;
      for (int64_t k = 0; k < c.classes; ++k) {
        for (int64_t d = 0; d < c.width; ++d) z[k] += x[d] * weight.values[place(k, d)];
        sum += std::exp(z[k]);
      }
      const int64_t choice = std::ranges::max_element(z) - z.begin();
      ++totals.values[1];
      totals.values[3] += choice == target ? 1 : 0;
      ++tallies.at({target, 0});
      ++tallies.at({choice, 1});
      for (int64_t k = 0; k < c.classes; ++k) {
        const double wanted =
            c.smoothing / static_cast<double>(c.classes) + (k == target ? 1 - c.smoothing : 0);
        totals.values[2] -= wanted * (z[k] - std::log(sum));
        const double dz = std::exp(z[k]) / sum - wanted;
        db.values[k] += dz;
        for (int64_t d = 0; d < c.width; ++d) {
          row_dx[d] += dz * weight.values[place(k, d)];
          dw.values[place(k, d)] += dz * x[d];
        }
      }
    }
    if (!c.trains) return {totals, tallies};
    std::vector<Array> expected = {totals};
    if (!c.is_tied) expected.push_back(dx);
    if (!c.is_frozen) expected.push_back(dw);
    if (c.has_bias) expected.push_back(db);
    return expected;
  }

  Graph graph;
  std::map<ValueId, Array> feed;
  std::vector<ValueId> results;
  ValueId logits = -1;

 private:
  HeadCase case_;
  ValueId features_ = -1;
  ValueId weight_ = -1;
  ValueId bias_ = -1;
  ValueId targets_ = -1;
};

Registry WithChunks(Registry registry, const std::string& kind, HeadChunks chunks) {
  registry.Replace(kind,
                   DevicePass{[=](Graph graph) { return ChunkHeads(std::move(graph), chunks); }});
  return registry;
}

Strings LoweredOps(const Graph& source, const std::string& kind) {
  const Graph graph = Lower(source, kind);
  Strings ops;
  for (const int index : graph.LiveNodes()) ops.push_back(graph.nodes()[index].op);
  return ops;
}

void CheckHeadOn(Device& device, const Registry& builtins, const HeadCase& c) {
  const std::string& kind = device.info().kind;
  SCOPED_TRACE(absl::StrCat(kind, " in ", PrecisionName(c.precision), c.adds ? ", adding" : ""));
  const int64_t multiple = kind == "cuda" ? kGpuHeadChunks.class_multiple : 1;
  const Registry chunking =
      WithChunks(builtins, kind, {.rows = 128, .min_classes = 2, .class_multiple = multiple});
  HeadGraph head(chunking, c);
  ASSERT_THAT(LoweredOps(head.Attached(), kind),
              testing::Contains(testing::StartsWith(std::string(kChunkedHeadOp))));
  const std::vector<Array> expected = head.Expected();
  const std::vector<Array> chunked = head.RunOn(device);
  const std::vector<Array> plain = HeadGraph(builtins, c).RunOn(device);
  ASSERT_EQ(chunked.size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    SCOPED_TRACE(absl::StrCat("result ", i));
    if (c.precision == Precision::kFp32 || expected[0].values[1] == 0) {
      EXPECT_TRUE(Close(chunked[i], expected[i], 2e-5));
      EXPECT_TRUE(Close(chunked[i], plain[i], 2e-5));
    } else {
      EXPECT_LT(RelativeError(chunked[i], expected[i]), 6e-3);
      EXPECT_LT(RelativeError(plain[i], expected[i]), 6e-3);
    }
  }
  EXPECT_EQ(chunked[0].values[0], c.samples);
  EXPECT_EQ(chunked[0].values[1], expected[0].values[1]);
}

// The simulated device takes the GPU's way, with no skipping, and has no fused kernels.
void CheckHead(HeadCase c) {
  const Registry with_sim = WithSim({});
  for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
    c.precision = precision;
    const auto device = OpenDeviceUnderTest({.threads = 2, .precision = precision});
    for (const bool adds : {false, true}) {
      c.adds = adds;
      CheckHeadOn(*device, Builtins(), c);
      if (DeviceUnderTest() == "cpu") CheckHeadOn(*OpenSim(with_sim, 0), with_sim, c);
    }
  }
}

TEST(ChunkedHead, WithABiasAndSmoothedLabels) { CheckHead({.smoothing = 0.1}); }

TEST(ChunkedHead, WithAnUntransposedWeightAndNothingIgnored) {
  CheckHead({.positions = 101, .has_bias = false, .is_transposed = false, .ignores = [](int64_t) {
               return false;
             }});
}

TEST(ChunkedHead, Tied) { CheckHead({.positions = 101, .has_bias = false, .is_tied = true}); }

TEST(ChunkedHead, Frozen) { CheckHead({.positions = 101, .is_frozen = true}); }

TEST(ChunkedHead, InEvaluationWithTallies) { CheckHead({.positions = 101, .trains = false}); }

TEST(ChunkedHead, WithOneRow) {
  CheckHead(
      {.samples = 1, .positions = 1, .classes = 131, .ignores = [](int64_t) { return false; }});
}

// A GPU's team then goes through a row in several rounds.
TEST(ChunkedHead, WithManyClasses) {
  CheckHead({.samples = 1, .positions = 5, .classes = 20011, .smoothing = 0.1});
}

// A GPU then multiplies the last classes apart.
TEST(ChunkedHead, LargeAndWithAnOddNumberOfClasses) {
  const HeadCase c = {.samples = 1,
                      .positions = 128,
                      .width = 128,
                      .classes = 8209,
                      .adds = true,
                      .precision = Precision::kBf16};
  CheckHeadOn(*OpenDeviceUnderTest({.threads = 2, .precision = c.precision}), Builtins(), c);
}

TEST(ChunkedHead, WithAWholeChunkIgnored) {
  CheckHead({.positions = 101, .ignores = [](int64_t row) { return row < 260; }});
}

TEST(ChunkedHead, WithEveryTargetIgnored) {
  CheckHead({.positions = 101, .ignores = [](int64_t) { return true; }});
}

// The features of an ignored row would make every gradient NaN, if they were multiplied.
TEST(ChunkedHead, SkipsIgnoredRowsOnTheCpuAndGivesTheSameBitsOnAnyNumberOfThreads) {
  const HeadCase c = {.positions = 400, .classes = 2051, .precision = Precision::kBf16};
  HeadGraph head(Builtins(), c);
  const std::vector<Array> clean = head.RunOn(*OpenCpu());
  Array& features = std::next(head.feed.begin())->second;
  for (int64_t row = 0; row < c.rows(); ++row) {
    if (c.ignores(row)) features.at({row, 0}) = NAN;
  }
  const std::vector<Array> spoiled = head.RunOn(*OpenCpu(/*threads=*/3));
  for (size_t i = 0; i < clean.size(); ++i) EXPECT_TRUE(clean[i].values == spoiled[i].values) << i;
}

TEST(ChunkedHead, LeavesAloneASmallHeadAndLogitsThatAreNeededWhole) {
  const auto is_chunked = [](const Graph& graph) {
    return std::ranges::count(LoweredOps(graph, DeviceUnderTest()), kChunkedHeadOp) > 0;
  };
  EXPECT_FALSE(is_chunked(HeadGraph(Builtins(), {.classes = 1000}).Attached()));
  const HeadGraph large(Builtins(), {.classes = 5000});
  EXPECT_TRUE(is_chunked(large.Attached()));
  for (const bool is_result : {false, true}) {
    Graph graph = large.Attached();
    graph.Store(is_result ? large.logits : Must(graph.Apply("tanh", {large.logits})), {99});
    EXPECT_FALSE(is_chunked(graph));
  }
}

TEST(ChunkedHead, ASmallHeadInBf16HasFloat32LogitsAndABf16Gradient) {
  const Graph graph =
      Lower(HeadGraph(Builtins(), {.precision = Precision::kBf16}).Attached(), DeviceUnderTest());
  const Node& loss = *std::ranges::find(graph.nodes(), "cross_entropy", &Node::op);
  EXPECT_EQ(graph.spec(loss.inputs[0]).dtype, DType::kF32);
  EXPECT_EQ(graph.spec(loss.outputs[0]).dtype, DType::kBF16);
}

TEST(ChunkedHead, CountsTheFlopsOfThePlainGraph) {
  for (const HeadCase& c : {HeadCase{.classes = 5000}, HeadCase{.classes = 5000, .is_frozen = true},
                            HeadCase{.classes = 5000, .trains = false}}) {
    const int products = !c.trains ? 1 : c.is_frozen ? 2 : 3;
    EXPECT_EQ(CountWork(HeadGraph(Builtins(), c).Attached(), DeviceUnderTest()).flops,
              2 * products * c.rows() * c.width * c.classes);
  }
}

TEST(ChunkedHead, CountsTheBytesOfEachChunkAndOnlyTheRowsThatAreLookedUp) {
  const HeadCase c = {.classes = 5000, .has_bias = false, .is_tied = true};
  const Registry registry = WithChunks(Builtins(), DeviceUnderTest(), {.rows = 200});
  constexpr int64_t kChunks = 2;
  // The product writes the logits, the loss turns them into their gradient, and two products read
  // that.
  const int64_t logits = 5 * c.rows() * c.classes;
  // Two products read the weight. Each chunk writes its gradient, and the later ones read that too.
  const int64_t weight = (3 * kChunks + kChunks - 1) * c.classes * c.width;
  // The lookup takes 2 passes over the features or their gradient, the products 3, and the
  // lookup's gradient 3.
  const int64_t features = 8 * c.rows() * c.width;
  const int64_t ids = 3 * c.rows();
  EXPECT_NEAR(CountWork(HeadGraph(registry, c).Attached(), DeviceUnderTest()).bytes_moved,
              4 * (logits + weight + features + ids), 1000);
}

TEST(ChunkedHead, TheWorkspaceDoesNotGrowWithRowsTimesClasses) {
  const auto device = OpenDeviceUnderTest();
  for (const bool trains : {true, false}) {
    const auto bytes = [&](int64_t samples) {
      const HeadGraph head(
          Builtins(),
          {.samples = samples, .positions = 4096, .width = 4, .classes = 20000, .trains = trains});
      return Must(Program::Compile(head.Attached(), *device)).workspace_bytes();
    };
    EXPECT_LE(bytes(8), bytes(2));
  }
}

TEST(ChunkedHead, ATiedTableHasNoSecondCopyOfItsGradient) {
  for (const bool adds : {false, true}) {
    const HeadCase c = {.samples = 1,
                        .positions = 8,
                        .width = 64,
                        .classes = 4096,
                        .has_bias = false,
                        .is_tied = true,
                        .adds = adds};
    const Graph graph = Lower(HeadGraph(Builtins(), c).Attached(), DeviceUnderTest());
    EXPECT_LT(PlanMemory(graph).workspace_bytes, c.width * c.classes * sizeof(float) / 10);
  }
}

}  // namespace
}  // namespace lockstep::test
