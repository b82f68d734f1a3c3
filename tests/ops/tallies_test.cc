// The ops that give an evaluation's tallies, against plain loops.

#include <cmath>

#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

Array RunTallies(const std::string& op, const Attrs& attrs, const Array& outputs,
                 const Array& targets, DType target_type, int threads) {
  Graph graph(Builtins());
  const ValueId x = graph.Input({DType::kF32, outputs.shape});
  const ValueId y = graph.Input({target_type, targets.shape});
  const ValueId tallies = Must(graph.Apply(op, {x, y}, attrs));
  return RunGraph(graph, {{x, outputs}, {y, targets}}, {tallies}, threads).front();
}

TEST(Tallies, CountEachClassAndSkipIgnoredTargets) {
  auto random = SeededRandom();
  constexpr int64_t kIgnored = 1;
  for (const Shape& shape : {Shape{1, 1, 2}, Shape{7, 3, 5}, Shape{9, 5, 70}}) {
    const int64_t classes = shape[2];
    const Array logits = Array::Below(shape, 40, random);  // Some rows have equal peaks.
    const Array targets = Array::Below({shape[0], shape[1]}, static_cast<int>(classes), random);
    Array expected = Array::Filled({classes, 4}, 0);
    for (int64_t row = 0; row < std::ssize(targets.values); ++row) {
      const auto target = static_cast<int64_t>(targets.values[row]);
      if (target == kIgnored) continue;
      int64_t peak = 0;
      for (int64_t c = 0; c < classes; ++c) {
        if (logits.values[row * classes + c] > logits.values[row * classes + peak]) peak = c;
      }
      ++expected.at({target, 0});
      ++expected.at({peak, 1});
    }
    const Attrs attrs = {{"ignore_index", kIgnored}};
    EXPECT_TRUE(
        Close(RunTallies("tally_classes", attrs, logits, targets, DType::kI32, 2), expected, 0));
  }
}

TEST(Tallies, AddUpEachColumnWithTheSameBitsOnAnyNumberOfThreads) {
  auto random = SeededRandom();
  for (const Shape& shape : {Shape{1, 1, 1}, Shape{13, 3, 1}, Shape{40, 5, 333}}) {
    const Array outputs = Array::Normal(shape, random);
    const Array targets = Array::Normal(shape, random);
    Array expected = Array::Filled({shape[1], 4}, 0);
    for (int64_t i = 0; i < NumElements(shape); ++i) {
      const int64_t column = i / shape[2] % shape[1];
      const double error = outputs.values[i] - targets.values[i];
      expected.at({column, 0}) += targets.values[i] > 0.5 ? 1 : 0;
      expected.at({column, 1}) += outputs.values[i] > 0 ? 1 : 0;
      expected.at({column, 2}) += std::abs(error);
      expected.at({column, 3}) += error * error;
    }
    const Array alone = RunTallies("tally_columns", {}, outputs, targets, DType::kF32, 1);
    EXPECT_TRUE(Close(alone, expected, 1e-6));
    EXPECT_TRUE(Close(RunTallies("tally_columns", {}, outputs, targets, DType::kF32, 3), alone, 0));
  }
}

}  // namespace
}  // namespace lockstep::test
