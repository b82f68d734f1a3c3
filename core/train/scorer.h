// The figures of a classifier that its tallies cannot give, from each target's scores in host
// memory. Ranks add up only whole numbers, so no figure depends on how they share the data.

#ifndef LOCKSTEP_CORE_TRAIN_SCORER_H_
#define LOCKSTEP_CORE_TRAIN_SCORER_H_

#include <cstdint>
#include <deque>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/reduce/checked_communicator.h"
#include "core/train/evaluation.h"

namespace lockstep {

struct ScorerOptions {
  // If true, a sample has the scores [positions, classes] and an int32 class for each position.
  // Otherwise it has a logit and a float target for each of [classes, positions], and each of its
  // classes is a label of its own.
  bool chooses_class = true;
  int64_t classes = 0;
  int64_t positions = 1;
  int64_t ignored = -1;  // A class number that does not count.
  Strings class_names;   // A class without one goes by its number.
  bool f1 = false;
  bool auc = false;
  bool top5 = false;

  int64_t sample_scores() const { return classes * positions; }
  // Two classes, or one label, have one F1 and one AUC: those of the class 1.
  bool is_binary() const { return classes == (chooses_class ? 2 : 1); }
  // The most that a rank keeps, if it scores `own` of all the `samples`.
  uint64_t KeptBytes(int64_t own, int64_t samples) const;
};

// Serves one rank in one evaluation.
class Scorer {
 public:
  explicit Scorer(ScorerOptions options);

  void Add(int64_t samples, const float* scores, const void* targets);

  // A collective call, which adds the figures to the report. No score may have been NaN. The AUC
  // leaves out classes that all targets are, or none, and is absent if that leaves no class.
  absl::Status Finish(CheckedCommunicator communicator, EvalReport& report) &&;

 private:
  using Words = std::vector<uint64_t>;
  struct Counts {
    uint64_t occurrences = 0;
    uint64_t predictions = 0;
    uint64_t hits = 0;
  };
  // One class's scores, for the targets that are this class and for the others.
  struct Scores {
    std::deque<double> positives;
    std::deque<double> negatives;
  };

  void AddChoice(std::span<const float> logits, int64_t target);
  void KeepScores(std::span<const float> logits, int64_t target, int64_t choice);
  void AddLabel(int64_t label, float logit, bool is_set);
  static absl::Status Sum(CheckedCommunicator& communicator, Words& words);
  absl::Status SumCounts(CheckedCommunicator& communicator);
  double F1() const;
  absl::StatusOr<ConfusionMatrix> Confusion(CheckedCommunicator& communicator);
  absl::StatusOr<Floats> GatherPositives(CheckedCommunicator& communicator, const Scores& own,
                                         std::span<const uint64_t> sizes);
  absl::StatusOr<std::optional<double>> Auc(CheckedCommunicator& communicator);

  ScorerOptions options_;
  std::vector<Counts> counts_;
  uint64_t targets_ = 0;  // For labels, those of each.
  uint64_t in_top5_ = 0;
  std::unordered_map<int64_t, uint64_t> mistakes_;  // By target * classes + prediction.
  std::vector<Scores> scores_;                      // Only for the AUC.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_SCORER_H_
