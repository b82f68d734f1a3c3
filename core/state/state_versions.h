// How the ranks of a new group find out which of them holds the latest copy of something.

#ifndef LOCKSTEP_CORE_STATE_STATE_VERSIONS_H_
#define LOCKSTEP_CORE_STATE_STATE_VERSIONS_H_

#include <optional>
#include <string_view>
#include <vector>

#include "core/collective/rendezvous.h"
#include "core/state/running_checksum.h"

namespace lockstep {

// What early stopping knows of a run's evaluations.
struct Plateau {
  int64_t best_step = 0;  // Of the last evaluation that was an improvement, or 0 before the first.
  double best = 0;
  int64_t evaluations = 0;  // Those since then.
  int64_t last_step = 0;    // Of the last evaluation that was counted.
};

// How far a run has come. Like the weights, it is the same on every rank.
struct RunPosition {
  void CountStep() {
    ++steps;
    settled = audited = false;
  }

  int64_t steps = 0;
  bool settled = true;         // The evaluation and the save that follow this step are done.
  std::optional<double> best;  // Of the metric that checkpoint.best names.
  int64_t skipped = 0;         // Steps that changed nothing, because they were not finite.
  bool audited = true;         // No step has been made since the last audit, or the last load.
  Plateau plateau;
};

// A copy of the training state that a rank holds.
struct StateVersion {
  RunPosition position;
  uint64_t hash = 0;
  StateChecksums checksums;
};

struct StateVersions {
  std::vector<std::optional<StateVersion>> by_rank;
  std::optional<int> leader;  // The lowest rank of those that are furthest, if any holds a copy.

  const StateVersion& latest() const { return *by_rank[*leader]; }
  bool Lags(int rank) const {
    return !by_rank[rank] || by_rank[rank]->position.steps < latest().position.steps;
  }
};

// A collective call. DATA_LOSS if copies of the latest step differ.
absl::StatusOr<StateVersions> CompareVersions(Rendezvous& rendezvous, std::string_view name,
                                              const std::optional<StateVersion>& own,
                                              absl::Duration timeout);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_STATE_VERSIONS_H_
