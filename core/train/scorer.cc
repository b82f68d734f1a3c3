#include "core/train/scorer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

constexpr int64_t kTopClasses = 5;

// Among equal scores, scikit-learn puts the later class first.
bool IsInTop(std::span<const float> logits, int64_t target) {
  const float own = logits[target];
  const int64_t ahead =
      std::ranges::count_if(logits.first(target), [&](float x) { return x > own; }) +
      std::ranges::count_if(logits.subspan(target + 1), [&](float x) { return x >= own; });
  return ahead < kTopClasses;
}

// Adds up exp(logit - peak) over all but the peak. The sum is in fixed point, with 80 bits after
// the point, so that rows with the same logits in another order stay tied.
double SumOtherPowers(std::span<const float> logits, int64_t peak_at) {
  constexpr double kUnit = 0x1p40;
  int64_t high = 0;
  int64_t low = 0;
  for (int64_t c = 0; c < std::ssize(logits); ++c) {
    const double scaled = kUnit * std::exp(double{logits[c]} - logits[peak_at]);
    if (c == peak_at || !(scaled <= kUnit)) continue;  // A NaN fails the evaluation later.
    const double whole = std::floor(scaled);
    high += static_cast<int64_t>(whole);
    low += static_cast<int64_t>((scaled - whole) * kUnit);
  }
  return (static_cast<double>(high) + static_cast<double>(low) / kUnit) / kUnit;
}

double RatioOf(uint64_t part, uint64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

}  // namespace

// Beside its own scores, a rank holds all ranks' positives of one class, in two forms.
uint64_t ScorerOptions::KeptBytes(int64_t own, int64_t samples) const {
  if (!auc) return 0;
  return (own * (is_binary() ? 1 : classes) + 2 * samples) * positions * sizeof(double);
}

// One label is scored as a choice between two classes, of which the first has the logit 0.
Scorer::Scorer(ScorerOptions options)
    : options_(std::move(options)),
      counts_(options_.is_binary() ? 2 : options_.classes),
      scores_(!options_.auc          ? 0
              : options_.is_binary() ? 1
                                     : options_.classes) {}

void Scorer::Add(int64_t samples, const float* scores, const void* targets) {
  const int64_t classes = options_.classes;
  const int64_t positions = options_.positions;
  if (options_.chooses_class) {
    for (int64_t row = 0; row < samples * positions; ++row) {
      const int64_t target = static_cast<const int32_t*>(targets)[row];
      if (target != options_.ignored && target >= 0 && target < classes)
        AddChoice(std::span(scores + row * classes, classes), target);
    }
    return;
  }
  for (int64_t i = 0; i < samples * classes * positions; ++i) {
    const bool is_set = static_cast<const float*>(targets)[i] > 0.5F;
    if (classes == 1) {
      AddChoice(std::array{0.0F, scores[i]}, is_set ? 1 : 0);
    } else {
      AddLabel(i / positions % classes, scores[i], is_set);
    }
  }
}

void Scorer::AddChoice(std::span<const float> logits, int64_t target) {
  const int64_t choice = std::ranges::max_element(logits) - logits.begin();
  ++targets_;
  ++counts_[target].occurrences;
  ++counts_[choice].predictions;
  ++(choice == target ? counts_[target].hits : mistakes_[target * std::ssize(logits) + choice]);
  if (options_.top5 && IsInTop(logits, target)) ++in_top5_;
  if (options_.auc) KeepScores(logits, target, choice);
}

// Only the scores' order matters. Logarithms keep it where probabilities would round to 0 or 1.
void Scorer::KeepScores(std::span<const float> logits, int64_t target, int64_t choice) {
  if (options_.is_binary()) {
    Scores& kept = scores_.front();
    (target == 1 ? kept.positives : kept.negatives).push_back(double{logits[1]} - logits[0]);
    return;
  }
  const double peak = logits[choice];
  const double log_total = std::log1p(SumOtherPowers(logits, choice));
  for (int64_t c = 0; c < std::ssize(logits); ++c) {
    (c == target ? scores_[c].positives : scores_[c].negatives)
        .push_back(logits[c] - peak - log_total);
  }
}

void Scorer::AddLabel(int64_t label, float logit, bool is_set) {
  Counts& counts = counts_[label];
  targets_ += label == 0 ? 1 : 0;
  counts.occurrences += is_set ? 1 : 0;
  counts.predictions += logit > 0 ? 1 : 0;
  counts.hits += is_set && logit > 0 ? 1 : 0;
  if (options_.auc) (is_set ? scores_[label].positives : scores_[label].negatives).push_back(logit);
}

absl::Status Scorer::Finish(CheckedCommunicator communicator, EvalReport& report) && {
  LS_TRY(SumCounts(communicator));
  if (options_.f1) report.f1 = F1();
  if (options_.top5) report.top5 = RatioOf(in_top5_, targets_);
  if (options_.chooses_class || options_.is_binary()) {
    LS_TRY_ASSIGN(report.confusion, Confusion(communicator));
  }
  if (options_.auc) {
    LS_TRY_ASSIGN(report.auc, Auc(communicator));
  }
  return absl::OkStatus();
}

absl::Status Scorer::Sum(CheckedCommunicator& communicator, Words& words) {
  words.push_back(0);
  LS_TRY(communicator.SumExactly(words, "an evaluation's counts"));
  words.pop_back();
  return absl::OkStatus();
}

absl::Status Scorer::SumCounts(CheckedCommunicator& communicator) {
  Words words = {targets_, in_top5_};
  for (const Counts& counts : counts_)
    words.insert(words.end(), {counts.occurrences, counts.predictions, counts.hits});
  LS_TRY(Sum(communicator, words));
  auto next = words.begin();
  targets_ = *next++;
  in_top5_ = *next++;
  for (Counts& counts : counts_) counts = {*next++, *next++, *next++};
  return absl::OkStatus();
}

// As in scikit-learn, the mean leaves out a class that is neither a target nor a prediction, but
// takes 0 for such a label.
double Scorer::F1() const {
  double sum = 0;
  int64_t count = 0;
  for (const auto& [occurrences, predictions, hits] :
       std::span(counts_).subspan(options_.is_binary() ? 1 : 0)) {
    sum += RatioOf(2 * hits, occurrences + predictions);
    count += occurrences + predictions > 0 || !options_.chooses_class ? 1 : 0;
  }
  return count > 0 ? sum / static_cast<double>(count) : 0;
}

absl::StatusOr<ConfusionMatrix> Scorer::Confusion(CheckedCommunicator& communicator) {
  const int64_t classes = std::ssize(counts_);
  Ints shown(classes);
  std::iota(shown.begin(), shown.end(), 0);
  std::ranges::stable_sort(shown, std::greater<>(), [&](int64_t c) {
    const auto& [occurrences, predictions, hits] = counts_[c];
    return std::pair(occurrences + predictions - 2 * hits, occurrences);
  });
  shown.resize(std::min(classes, ConfusionMatrix::kMostClasses));
  std::ranges::sort(shown);

  ConfusionMatrix matrix = {.other_classes = classes - std::ssize(shown)};
  Ints places(classes, std::ssize(shown));
  const Strings& names = options_.class_names;
  for (const int64_t c : shown) {
    places[c] = std::ssize(matrix.classes);
    matrix.classes.push_back(c < std::ssize(names) ? names[c] : absl::StrCat(c));
  }
  const int64_t size = matrix.size();
  Words cells(size * size);
  for (const auto& [pair, count] : mistakes_)
    cells[places[pair / classes] * size + places[pair % classes]] += count;
  LS_TRY(Sum(communicator, cells));
  for (int64_t c = 0; c < classes; ++c) cells[places[c] * (size + 1)] += counts_[c].hits;
  matrix.counts.assign(cells.begin(), cells.end());
  return matrix;
}

// Gives all ranks' positives in ascending order. `sizes` has each rank's number of them.
absl::StatusOr<Floats> Scorer::GatherPositives(CheckedCommunicator& communicator, const Scores& own,
                                               std::span<const uint64_t> sizes) {
  const uint64_t total = std::reduce(sizes.begin(), sizes.end());
  const auto before = std::reduce(sizes.begin(), sizes.begin() + communicator.rank());
  Words bits;
  bits.reserve(total + 1);
  bits.resize(total);
  std::ranges::transform(own.positives, bits.data() + before,
                         [](double score) { return std::bit_cast<uint64_t>(score); });
  LS_TRY(Sum(communicator, bits));
  Floats all(total);
  std::ranges::transform(bits, all.begin(),
                         [](uint64_t word) { return std::bit_cast<double>(word); });
  std::ranges::sort(all);
  return all;
}

// A class's AUC is the share of its pairs of a positive and a negative in which the positive has
// the higher score, where a tie counts half. Each rank counts the pairs of its own negatives.
absl::StatusOr<std::optional<double>> Scorer::Auc(CheckedCommunicator& communicator) {
  const size_t ranks = communicator.size();
  Words sizes(scores_.size() * ranks);
  for (size_t c = 0; c < scores_.size(); ++c)
    sizes[c * ranks + communicator.rank()] = scores_[c].positives.size();
  LS_TRY(Sum(communicator, sizes));
  Words pairs;
  Words half_points;
  for (size_t c = 0; c < scores_.size(); ++c) {
    const uint64_t occurrences = counts_[options_.is_binary() ? 1 : c].occurrences;
    if (occurrences == 0 || occurrences == targets_) continue;
    LS_TRY_ASSIGN(
        const Floats positives,
        GatherPositives(communicator, scores_[c], std::span(sizes).subspan(c * ranks, ranks)));
    pairs.push_back(occurrences * (targets_ - occurrences));
    uint64_t& points = half_points.emplace_back();
    for (const double negative : scores_[c].negatives) {
      const auto [first_equal, first_higher] = std::ranges::equal_range(positives, negative);
      points += (positives.end() - first_equal) + (positives.end() - first_higher);
    }
  }
  if (pairs.empty()) return std::nullopt;
  LS_TRY(Sum(communicator, half_points));
  double sum = 0;
  for (size_t i = 0; i < pairs.size(); ++i) sum += RatioOf(half_points[i], 2 * pairs[i]);
  return sum / static_cast<double>(pairs.size());
}

}  // namespace lockstep
