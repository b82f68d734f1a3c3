// F1, AUC, top 5 and the confusion matrix, against their definitions in float64 loops.

#include <cmath>
#include <numeric>

#include "lockstep/training.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

// The share of pairs of a positive and a negative that are in the right order.
double AucByPairs(const Floats& scores, const std::vector<bool>& is_positive) {
  double points = 0;
  double pairs = 0;
  for (size_t i = 0; i < scores.size(); ++i) {
    for (size_t j = 0; j < scores.size(); ++j) {
      if (!is_positive[i] || is_positive[j]) continue;
      ++pairs;
      points += scores[i] == scores[j] ? 0.5 : static_cast<double>(scores[i] > scores[j]);
    }
  }
  return points / pairs;
}

double F1ByRates(const std::vector<bool>& is_chosen, const std::vector<bool>& is_positive) {
  double hits = 0;
  for (size_t i = 0; i < is_chosen.size(); ++i) hits += is_chosen[i] && is_positive[i] ? 1 : 0;
  const double precision = hits / static_cast<double>(std::ranges::count(is_chosen, true));
  const double recall = hits / static_cast<double>(std::ranges::count(is_positive, true));
  return hits == 0 ? 0 : 2 * precision * recall / (precision + recall);
}

// The model multiplies by 1 and never changes, so its logits are the inputs.
class Metrics : public InTempFolder {
 protected:
  static constexpr int64_t kSamples = 157;

  absl::StatusOr<TrainedModel> Attempt(const Array& logits, const Array& targets, int ranks) {
    NoteRanks(ranks);
    const int64_t classes = logits.shape[1];
    Array identity = Array::Filled({classes, classes}, 0);
    for (int64_t c = 0; c < classes; ++c) identity.at({c, c}) = 1;
    WriteWeights("identity.safetensors", {{"0.weight", identity}});
    WriteNpy("x.npy", logits);
    WriteNpy("y.npy", targets);
    job_.data = {.train = {"npy", "x.npy", "y.npy"}, .eval = DataSource{"npy", "x.npy", "y.npy"}};
    job_.model = {{{"linear", {{"out_features", classes}, {"bias", false}}}},
                  "identity.safetensors"};
    return TrainOnThreads(Builtins(), job_,
                          {.ranks = {.count = ranks, .device = DeviceUnderTest()}});
  }

  EvalReport Evaluate(const Array& logits, const Array& targets, int ranks) {
    return Must(Attempt(logits, targets, ranks)).eval.value();
  }

  std::mt19937_64 random_ = SeededRandom();
  Job job_ = {.loss = {"cross_entropy"},
              .optimizer = {"sgd", {{"lr", 0.0}}},
              .train = {.batch_size = 16, .steps = 1, .metrics = {"f1", "auc"}}};
};

// Rows repeat, and a row's logits too, so there are ties. The last class is never a target.
TEST_F(Metrics, ManyClassesGiveMacroMeansAndAMatrixOfTheMostConfused) {
  job_.train.metrics.emplace_back("top5");
  for (const int64_t classes : {7, 24}) {
    Array logits = Array::Normal({kSamples, classes}, random_);
    for (int64_t n = 0; n < kSamples; ++n) {
      for (int64_t c = 0; c < classes; ++c) logits.at({n, c}) = logits.at({n % 40, c - c % 2});
    }
    Array targets = Array::Below({kSamples}, static_cast<int>(classes) - 1, random_);
    std::iota(targets.values.begin(), targets.values.begin() + classes - 1, 0);
    targets.values.back() = -100;

    const int64_t counted = kSamples - 1;
    Array matrix = Array::Filled({classes, classes}, 0);
    std::vector<Floats> scores(classes);
    std::vector<std::vector<bool>> chosen(classes);
    std::vector<std::vector<bool>> positive(classes);
    double in_top = 0;
    for (int64_t n = 0; n < counted; ++n) {
      const std::span<const double> row(&logits.at({n, 0}), classes);
      const auto target = static_cast<int64_t>(targets.values[n]);
      const int64_t choice = std::ranges::max_element(row) - row.begin();
      ++matrix.at({target, choice});
      Ints order(classes);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, [&](int64_t c) { return row[c]; });
      in_top += static_cast<double>(std::count(order.end() - 5, order.end(), target));
      double total = 0;
      for (const double logit : row) total += std::exp(logit);
      for (int64_t c = 0; c < classes; ++c) {
        scores[c].push_back(std::exp(row[c]) / total);
        chosen[c].push_back(c == choice);
        positive[c].push_back(c == target);
      }
    }
    double f1 = 0;
    double auc = 0;
    for (int64_t c = 0; c + 1 < classes; ++c) {
      f1 += F1ByRates(chosen[c], positive[c]);
      auc += AucByPairs(scores[c], positive[c]) / static_cast<double>(classes - 1);
    }
    f1 /= static_cast<double>(classes - 1 + (std::ranges::count(chosen.back(), true) > 0 ? 1 : 0));

    for (const int ranks : {1, 3}) {
      const EvalReport eval = Evaluate(logits, targets, ranks);
      EXPECT_NEAR(eval.f1.value(), f1, 1e-12);
      EXPECT_NEAR(eval.auc.value(), auc, 1e-12);
      EXPECT_NEAR(eval.top5.value(), in_top / counted, 1e-12);
      const ConfusionMatrix& found = eval.confusion.value();
      EXPECT_EQ(found.other_classes, std::max<int64_t>(classes - 20, 0));
      const auto place = [&](int64_t c) {
        return std::ranges::find(found.classes, absl::StrCat(c)) - found.classes.begin();
      };
      Ints expected(found.size() * found.size());
      for (int64_t i = 0; i < classes * classes; ++i) {
        expected.at(place(i / classes) * found.size() + place(i % classes)) +=
            std::llround(matrix.values[i]);
      }
      EXPECT_EQ(found.counts, expected);
    }
  }
}

// The logits are so large that a float64 sigmoid would make ties of them.
TEST_F(Metrics, TwoClassesOneLogitAndLabelsScoreThePositiveClass) {
  Array logits = Array::Below({kSamples, 3}, 9, random_);
  for (double& logit : logits.values) logit = 50 * (logit - 4);
  const Array labels = Array::Below({kSamples, 3}, 2, random_);
  Floats f1s;
  Floats aucs;
  for (int64_t label = 0; label < 3; ++label) {
    Floats scores;
    std::vector<bool> chosen;
    std::vector<bool> positive;
    for (int64_t n = 0; n < kSamples; ++n) {
      scores.push_back(logits.at({n, label}));
      chosen.push_back(scores.back() > 0);
      positive.push_back(labels.at({n, label}) == 1);
    }
    f1s.push_back(F1ByRates(chosen, positive));
    aucs.push_back(AucByPairs(scores, positive));
  }
  Array one = Array::Filled({kSamples, 1}, 0);
  Array two = Array::Filled({kSamples, 2}, 0);
  Array targets = Array::Filled({kSamples}, 0);
  for (int64_t n = 0; n < kSamples; ++n) {
    one.at({n, 0}) = two.at({n, 1}) = logits.at({n, 0});
    targets.at({n}) = labels.at({n, 0});
  }
  for (const int ranks : {1, 3}) {
    job_.loss = {"cross_entropy"};
    const EvalReport pair = Evaluate(two, targets, ranks);
    job_.loss = {"bce_with_logits"};
    const EvalReport single = Evaluate(one, targets, ranks);
    for (const EvalReport& eval : {pair, single}) {
      EXPECT_NEAR(eval.f1.value(), f1s[0], 1e-12);
      EXPECT_NEAR(eval.auc.value(), aucs[0], 1e-12);
    }
    EXPECT_EQ(single.confusion.value().counts, pair.confusion.value().counts);
    const EvalReport several = Evaluate(logits, labels, ranks);
    EXPECT_NEAR(several.f1.value(), (f1s[0] + f1s[1] + f1s[2]) / 3, 1e-12);
    EXPECT_NEAR(several.auc.value(), (aucs[0] + aucs[1] + aucs[2]) / 3, 1e-12);
    EXPECT_FALSE(several.confusion);
  }
}

TEST_F(Metrics, ARankWithNoSamplesTakesPart) {
  const EvalReport eval = Evaluate({{2, 2}, {0, 1, 0, 2}}, {{2}, {0, 1}}, 3);
  EXPECT_EQ(eval.auc, 1);
  EXPECT_THAT(eval.confusion.value().counts, ElementsAre(0, 1, 0, 1));
}

TEST_F(Metrics, BalancedWeightsMakeTheLossAMeanOverClassesAndLeaveTheAccuracy) {
  job_.loss.attrs = {{"weight", "balanced"}};
  const Array logits = {{5, 3}, {1, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0}};
  const EvalReport eval = Evaluate(logits, {{5}, {0, 0, 0, 2, -100}}, 3);
  EXPECT_NEAR(eval.loss, std::log(std::exp(1) + 2) - 0.5, 1e-6);
  EXPECT_EQ(eval.accuracy, 0.75);
}

TEST_F(Metrics, OneThatTheTaskOrTheDataCannotGiveIsRefused) {
  const Array logits = Array::Normal({4, 3}, random_);
  const Array targets = {{4}, {1, 1, -100, 1}};
  EXPECT_TRUE(FailsWith(Attempt(logits, targets, 1).status(), {"auc needs two classes"}));
  job_.train.metrics = {"top5"};
  EXPECT_TRUE(FailsWith(Attempt(logits, targets, 1).status(), {"always 1 with 3 classes"}));
  job_.train.metrics = {"f1_score"};
  EXPECT_TRUE(FailsWith(Attempt(logits, targets, 1).status(), {"unknown metric 'f1_score'"}));
  job_.train.metrics = {"f1"};
  job_.loss = {"huber"};
  EXPECT_TRUE(FailsWith(Attempt(logits, logits, 1).status(), {"huber gives no f1", "mae or rmse"}));
}

}  // namespace
}  // namespace lockstep::test
