// Losses, optimizers, dropout and sums against float64 loops.

#include <bit>
#include <cmath>
#include <numeric>

#include "core/graph/autodiff.h"
#include "core/train/commit.h"
#include "ops/sums.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

using LossReference = std::function<LossTotals(const Array& predictions)>;

void CheckLoss(const std::string& op, const Attrs& attrs, const Array& predictions,
               const Array& targets, const LossReference& reference, std::mt19937_64& random) {
  SCOPED_TRACE(op + " on " + FormatShape(predictions.shape));
  const LossTotals t = reference(predictions);
  const Array expected = {{LossTotals::kCount},
                          {static_cast<double>(predictions.shape[0]), t.targets, t.loss, t.correct,
                           t.absolute_error, t.weight}};
  Graph graph(Builtins());
  const ValueId x = graph.Input({DType::kF32, predictions.shape});
  const ValueId y = graph.Input({op == "cross_entropy" ? DType::kI32 : DType::kF32, targets.shape});
  const auto inputs = op == "sum_losses" ? std::vector{x} : std::vector{x, y};
  const ValueId alone = Must(graph.Apply(op, inputs, attrs.With("gradient", false)));
  const auto both = Must(graph.AddNode(op, inputs, attrs.With("gradient", true)));
  ForEachCpuVariant([&](int threads) {
    const auto out = RunGraph(graph, {{x, predictions}, {y, targets}}, {alone, both[1], both[0]},
                              threads, {{both[0], x}});
    EXPECT_TRUE(Close(out[0], expected, 1e-6));
    EXPECT_EQ(out[1].values, out[0].values);
    ExpectGradient(out[2], predictions, [&](const Array& p) { return reference(p).loss; }, random);
  });
}

LossTotals CrossEntropy(const Array& logits, const Array& targets, double smoothing, double ignored,
                        const Floats& weights = {}) {
  LossTotals totals;
  const int64_t classes = logits.shape.back();
  for (size_t i = 0; i < targets.values.size(); ++i) {
    if (targets.values[i] == ignored) continue;
    const std::span<const double> row(&logits.values[i * classes], classes);
    const auto peak = std::ranges::max_element(row);
    double sum = 0;
    for (const double x : row) sum += std::exp(x - *peak);
    for (int64_t c = 0; c < classes; ++c) {
      const double weight = smoothing / classes + (c == targets.values[i] ? 1 - smoothing : 0);
      totals.loss -= weight * (weights.empty() ? 1 : weights[c]) * (row[c] - *peak - std::log(sum));
    }
    totals.targets += 1;
    if (!weights.empty()) totals.weight += weights[static_cast<size_t>(targets.values[i])];
    totals.correct += peak - row.begin() == targets.values[i] ? 1 : 0;
  }
  return totals;
}

TEST(Losses, CrossEntropy) {
  auto random = SeededRandom();
  for (const Shape& shape : {Shape{1, 1, 2}, Shape{7, 3, 17}, Shape{19, 1, 1031}}) {
    for (const auto& [smoothing, scale] : {std::pair{0.0, 1.0}, {0.25, 1.0}, {0.0, 256.0}}) {
      const Array logits =
          reference::Map(Array::Normal(shape, random), [&](double x) { return x * scale; });
      Array targets = Array::Below({shape[0], shape[1]}, static_cast<int>(shape[2]), random);
      if (shape[0] > 1) targets.values[2] = -100;
      CheckLoss(
          "cross_entropy", {{"ignore_index", -100}, {"label_smoothing", smoothing}}, logits,
          targets, [&](const Array& x) { return CrossEntropy(x, targets, smoothing, -100); },
          random);
    }
  }
}

TEST(Losses, CrossEntropyWithClassWeights) {
  auto random = SeededRandom();
  for (const Shape& shape : {Shape{2, 2, 2}, Shape{7, 3, 17}, Shape{19, 1, 1031}}) {
    for (const double smoothing : {0.0, 0.25}) {
      const Array logits = Array::Normal(shape, random);
      const Floats weights = Array::Below({shape[2]}, 4, random).values;
      Array targets = Array::Below({shape[0], shape[1]}, static_cast<int>(shape[2]), random);
      targets.values[2] = -100;
      CheckLoss(
          "cross_entropy",
          {{"ignore_index", -100}, {"label_smoothing", smoothing}, {"weight", weights}}, logits,
          targets,
          [&](const Array& x) { return CrossEntropy(x, targets, smoothing, -100, weights); },
          random);
    }
  }
}

TEST(Losses, CrossEntropyCountsOnlyTheFirstOfTiedClassesAsPredicted) {
  auto random = SeededRandom();
  const Array targets = {{3, 1}, {0, 1, 2}};
  CheckLoss(
      "cross_entropy", {{"ignore_index", 2}, {"label_smoothing", 0.0}}, Array::Filled({3, 1, 3}, 1),
      targets, [&](const Array& x) { return CrossEntropy(x, targets, 0, 2); }, random);
}

TEST(Losses, Pointwise) {
  auto random = SeededRandom();
  for (const Shape& shape : {Shape{1, 1}, Shape{5, 19}, Shape{33, 517}}) {
    const Array predictions =
        reference::Map(Array::Normal(shape, random), [](double x) { return 8 * x; });
    const Array targets =
        reference::Map(Array::Below(shape, 5, random), [](double x) { return x / 4; });
    const auto summed = [&](auto add) {
      return [&, add](const Array& p) {
        LossTotals totals = {.targets = static_cast<double>(p.values.size())};
        for (size_t i = 0; i < p.values.size(); ++i) add(totals, p.values[i], targets.values[i]);
        return totals;
      };
    };
    CheckLoss("mse", {}, predictions, targets, summed([](LossTotals& totals, double x, double t) {
                totals.loss += (x - t) * (x - t);
                totals.absolute_error += std::abs(x - t);
              }),
              random);
    CheckLoss("bce_with_logits", {}, predictions, targets,
              summed([](LossTotals& totals, double x, double t) {
                totals.loss += t * std::log1p(std::exp(-x)) + (1 - t) * std::log1p(std::exp(x));
                totals.correct += (x > 0) == (t > 0.5) ? 1 : 0;
              }),
              random);
    CheckLoss("huber", {{"delta", 3.0}}, predictions, targets,
              summed([](LossTotals& totals, double x, double t) {
                const double gap = std::abs(x - t);
                totals.loss += gap < 3 ? gap * gap / 2 : 3 * (gap - 1.5);
                totals.absolute_error += gap;
              }),
              random);
  }
}

// The errors stay away from the kink, except for one that lies right on it and has no slope.
TEST(Losses, AbsoluteError) {
  auto random = SeededRandom();
  const Array targets = Array::Below({5, 19}, 9, random);
  Array predictions =
      reference::Map(Array::Below({5, 19}, 9, random), [](double x) { return x + 0.5; });
  predictions.values[7] = targets.values[7];
  const auto reference = [&](const Array& p) {
    LossTotals totals = {.targets = 95};
    for (size_t i = 0; i < p.values.size(); ++i)
      totals.loss += std::abs(p.values[i] - targets.values[i]);
    totals.absolute_error = totals.loss;
    return totals;
  };
  CheckLoss("l1", {}, predictions, targets, reference, random);
}

TEST(Losses, PositiveWeightsTakeTurnsAlongARow) {
  auto random = SeededRandom();
  const Floats weights = {0.25, 1, 7};
  const Array logits =
      reference::Map(Array::Normal({4, 42}, random), [](double x) { return 8 * x; });
  const Array targets =
      reference::Map(Array::Below({4, 42}, 5, random), [](double x) { return x / 4; });
  for (const int64_t run : {1, 14}) {
    const auto reference = [&](const Array& p) {
      LossTotals totals = {.targets = 168};
      for (size_t i = 0; i < p.values.size(); ++i) {
        const double x = p.values[i];
        const double t = targets.values[i];
        totals.loss +=
            weights[i / run % 3] * t * std::log1p(std::exp(-x)) + (1 - t) * std::log1p(std::exp(x));
        totals.correct += (x > 0) == (t > 0.5) ? 1 : 0;
      }
      return totals;
    };
    CheckLoss("bce_with_logits", {{"pos_weight", weights}, {"pos_weight_run", run}}, logits,
              targets, reference, random);
  }
}

TEST(Losses, AModelsOwnLossesAreSummed) {
  auto random = SeededRandom();
  const Array losses = Array::Normal({37, 1}, random);
  const auto reference = [](const Array& x) {
    return LossTotals{.targets = 37, .loss = std::reduce(x.values.begin(), x.values.end())};
  };
  CheckLoss("sum_losses", {}, losses, losses, reference, random);
}

// Updates one weight by the algorithms in the documentation of torch.optim.
struct ReferenceWeight {
  void Step(const std::string& type, const Attrs& a, double g, double lr, int t) {
    if (a.GetBool("maximize")) g = -g;
    if (type == "adamw") {
      w -= lr * a.GetFloat("weight_decay") * w;
    } else {
      g += a.GetFloat("weight_decay") * w;
    }
    if (type == "sgd") {
      const double momentum = a.GetFloat("momentum");
      m = t == 1 ? g : momentum * m + (1 - a.GetFloat("dampening")) * g;
      w -= lr * (momentum == 0 ? g : a.GetBool("nesterov") ? g + momentum * m : m);
      return;
    }
    const Floats& betas = a.GetFloats("betas");
    m = betas[0] * m + (1 - betas[0]) * g;
    v = betas[1] * v + (1 - betas[1]) * g * g;
    peak = a.GetBool("amsgrad") ? std::max(peak, v) : v;
    w -= lr * m / (1 - std::pow(betas[0], t)) /
         (std::sqrt(peak / (1 - std::pow(betas[1], t))) + a.GetFloat("eps"));
  }

  double w, m = 0, v = 0, peak = 0;
};

// The terms of core/device/checksum.h modulo 2^32, for an array that starts at word `first`.
uint32_t ChecksumTerms(const Array& array, int64_t first) {
  uint32_t sum = 0;
  for (const double value : array.values)
    sum +=
        std::bit_cast<uint32_t>(static_cast<float>(value)) * static_cast<uint32_t>(2 * first++ + 1);
  return sum;
}

void CheckOptimizer(const std::string& type, const Attrs& given, int threads) {
  auto random = SeededRandom();
  const Shape shape = {threads > 1 ? 16411 : 37};
  const OptimizerDef& def = *Must(Builtins().Find<OptimizerDef>(type));
  const Attrs attrs = Must(CompleteAttrs(def.params, given));
  Graph graph(Builtins());
  std::vector<ValueId> in = {graph.Input({DType::kF32, shape}), graph.Input({DType::kF32, shape}),
                             graph.Input({DType::kF64, {3}})};
  std::map<ValueId, Array> feed = {{in[0], Array::Normal(shape, random)}};
  for (size_t i = Must(def.state(attrs)).size(); i > 0; --i) {
    feed[in.emplace_back(graph.Input({DType::kF32, shape}))] = Array::Filled(shape, 0);
  }
  Graph checked = graph;
  constexpr int64_t kFirst = (int64_t{1} << 31) - 5;
  const auto checked_out =
      Must(checked.AddNode(def.checksumming_op, in, attrs.With("first", kFirst)));
  const auto out = Must(graph.AddNode(def.op, in, attrs));
  std::map<ValueId, ValueId> in_place;
  for (size_t i = 0; i < out.size(); ++i) in_place[out[i]] = in[i == 0 ? 0 : i + 2];

  std::vector<ReferenceWeight> weights;
  for (const double w : feed[in[0]].values) weights.push_back({w});
  Array expected = feed[in[0]];
  for (int step = 1; step <= 4; ++step) {
    const double lr = 0.1 / step;
    feed[in[1]] = Array::Normal(shape, random);
    feed[in[2]] = {{3}, {lr, 0.25, static_cast<double>(step)}};
    const auto results = RunGraph(graph, feed, out, threads, in_place);
    const auto checked_results = RunGraph(checked, feed, checked_out, threads, in_place);
    uint32_t read = 0;
    uint32_t written = 0;
    for (size_t i = 0; i < out.size(); ++i) {
      EXPECT_EQ(checked_results[i].values, results[i].values);
      read += ChecksumTerms(feed[in_place[out[i]]], kFirst);
      written += ChecksumTerms(results[i], kFirst);
      feed[in_place[out[i]]] = results[i];
    }
    EXPECT_THAT(checked_results.back().values,
                ElementsAre(static_cast<int32_t>(read), static_cast<int32_t>(written)));
    for (size_t i = 0; i < weights.size(); ++i) {
      weights[i].Step(type, attrs, 0.25 * feed[in[1]].values[i], lr, step);
      expected.values[i] = weights[i].w;
    }
  }
  EXPECT_TRUE(Close(feed[in[0]], expected, 2e-5)) << type;
}

TEST(Optimizers, FollowPyTorchsFormulasAndChecksumWhatTheyReadAndWrite) {
  ForEachCpuVariant([](int threads) {
    CheckOptimizer("sgd", {}, threads);
    CheckOptimizer("sgd", {{"momentum", 0.9}, {"dampening", 0.3}, {"weight_decay", 0.1}}, threads);
    CheckOptimizer("sgd", {{"momentum", 0.5}, {"nesterov", true}, {"maximize", true}}, threads);
    CheckOptimizer("adam", {{"weight_decay", 0.2}, {"eps", 0.01}}, threads);
    CheckOptimizer("adam", {{"betas", Floats{0.5, 0.3}}, {"amsgrad", true}, {"maximize", true}},
                   threads);
    CheckOptimizer("adamw", {{"weight_decay", 0.2}}, threads);
  });
}

struct Dropped {
  Array y;
  Array dx;
};

// Applies dropout to ones, with ones for dy, so both results are the mask times its scale.
Dropped Dropout(const Shape& shape, double p, const Floats& position, int64_t layer = 0,
                int threads = 1) {
  Graph graph(Builtins());
  const std::vector<ValueId> x = {graph.Input({DType::kF32, shape})};
  const ValueId at = graph.Input({DType::kI64, {3}});
  const ValueId y = Must(graph.Apply("dropout", {x[0], at}, {{"p", p}, {"layer", layer}}));
  const ValueId dx = *Must(Differentiate(graph, y, x[0], x))[0];
  const auto out =
      RunGraph(graph, {{x[0], Array::Filled(shape, 1)}, {at, {{3}, position}}}, {y, dx}, threads);
  return {out[0], out[1]};
}

TEST(Dropout, KeepsTheRightShareScaledAndItsGradientUsesTheSameMask) {
  const Shape shape = {7, 10007};
  const Dropped first = Dropout(shape, 0.75, {1, 2, 0});
  const auto kept = std::ranges::count(first.y.values, 4.0);
  EXPECT_EQ(kept + std::ranges::count(first.y.values, 0.0), NumElements(shape));
  EXPECT_NEAR(static_cast<double>(kept) / NumElements(shape), 0.25, 0.007);
  EXPECT_EQ(first.dx.values, first.y.values);
  ForEachCpuVariant([&](int threads) {
    EXPECT_EQ(Dropout(shape, 0.75, {1, 2, 0}, 0, threads).y.values, first.y.values);
  });
  EXPECT_EQ(Dropout({2, 3}, 1, {1, 2, 0}).y.values, Floats(6, 0));
}

TEST(Dropout, MasksAreIndependentAcrossSeedStepSampleAndLayer) {
  const Shape shape = {1, 10000};
  const Array base = Dropout(shape, 0.5, {1, 1, 0}).y;
  for (const Dropped& other : {Dropout(shape, 0.5, {2, 1, 0}), Dropout(shape, 0.5, {1, 2, 0}),
                               Dropout(shape, 0.5, {1, 1, 1}), Dropout(shape, 0.5, {1, 1, 0}, 1)}) {
    const int same =
        std::inner_product(base.values.begin(), base.values.end(), other.y.values.begin(), 0,
                           std::plus<>(), std::equal_to<>());
    EXPECT_NEAR(same, 5000, 250);
  }
}

TEST(Sums, ProjectMatchesFloat64AndNeitherOverflowsNorVanishes) {
  auto random = SeededRandom();
  const Ints bounds = {0, 1, 3, 22, 22, 9157};
  for (const auto& [dtype, scale] : {std::pair{DType::kF32, 1.0},
                                     {DType::kF32, 0x1p100},
                                     {DType::kF32, 0x1p-100},
                                     {DType::kF64, 1.0}}) {
    for (const bool squares : {false, true}) {
      const Array x =
          reference::Map(Array::Normal({9160}, random), [&](double v) { return v * scale; });
      Array expected = Array::Filled({3, 2}, 0);
      for (int64_t piece = 0; piece < 3; ++piece) {
        for (int64_t i = bounds[2 * piece]; i < bounds[2 * piece + 1]; ++i) {
          expected.at({piece, 0}) += x.values[i] * ProjectionSign(i - bounds[2 * piece]);
          expected.at({piece, 1}) += std::pow(std::abs(x.values[i]), squares ? 2 : 1);
        }
      }
      Graph graph(Builtins());
      const ValueId in = graph.Input({dtype, x.shape});
      const ValueId sums = Must(graph.Apply(
          "project", {in}, {{"bounds", bounds}, {"signs", true}, {"squares", squares}}));
      ForEachCpuVariant([&](int threads) {
        const Array actual = RunGraph(graph, {{in, x}}, {sums}, threads)[0];
        for (size_t i = 0; i < actual.values.size(); ++i)
          EXPECT_NEAR(actual.values[i] / expected.values[i], 1, 1e-10);
      });
    }
  }
}

TEST(Ops, EveryOpRefusesWrongInputs) {
  for (const std::string& op : Builtins().Names<OpDef>()) {
    EXPECT_FALSE(Graph(Builtins()).Apply(op, {}).ok()) << op;
  }
}

}  // namespace
}  // namespace lockstep::test
