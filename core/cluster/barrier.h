#ifndef LOCKSTEP_CORE_CLUSTER_BARRIER_H_
#define LOCKSTEP_CORE_CLUSTER_BARRIER_H_

#include <optional>
#include <string>
#include <vector>

#include "core/cluster/member.h"

namespace lockstep {

// One rank's arrival at a barrier.
struct Arrival {
  int64_t generation = 0;
  int channel = 0;
  int64_t sequence = 0;  // Counts the channel's barriers, from 1.
  std::string name;
  std::string value;
  absl::Duration timeout;
};

// The barriers of one channel of one group, one after another. Arrivals may be repeated.
class BarrierSequence {
 public:
  struct Trouble {
    std::string kind;
    std::vector<int> ranks;
    absl::Status what;
  };

  explicit BarrierSequence(int ranks = 0) : arrivals_(ranks) {}

  bool IsInTurn(int64_t sequence) const { return sequence > 0 && sequence <= done_ + 1; }
  std::optional<Trouble> Arrive(int rank, const Arrival& arrival, Instant now);
  std::optional<Trouble> CheckDeadline(Instant now) const;
  void Postpone(absl::Duration delay);

  // Returns each rank's value, or null unless `sequence` is the latest complete barrier.
  const std::vector<std::string>* Values(int64_t sequence) const;

 private:
  struct Open {
    std::string name;
    int first_rank;
    absl::Duration timeout;
    Instant deadline;
    size_t arrived = 0;
  };

  std::vector<int> Missing() const;

  std::optional<Open> open_;
  std::vector<std::optional<std::string>> arrivals_;
  int64_t done_ = 0;
  std::vector<std::string> last_values_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_BARRIER_H_
