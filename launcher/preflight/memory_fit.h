// Whether a job fits in memory, and which settings would make it fit.

#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_MEMORY_FIT_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_MEMORY_FIT_H_

#include "launcher/preflight/preflight.h"

namespace lockstep {

// Plans jobs for the devices and the data files of `setup`, which must outlive it.
class MemoryFitter {
 public:
  // `options` are for the setup's own number of ranks.
  MemoryFitter(const Registry& registry, CheckedSetup& setup, const PlanOptions& options,
               Scratch scratch)
      : registry_(registry), setup_(setup), options_(options), scratch_(scratch) {}

  // Plans `job` as it stands, with `ranks` ranks on this machine.
  absl::StatusOr<PlannedJob> Plan(const Job& job, int ranks) const;

  // Plans the setup's job, and settles `auto` in train.recompute and train.shard.
  absl::StatusOr<PlannedJob> Fit() const;

  // Gives an error if the job does not fit. It names only settings that have been planned to fit.
  absl::Status Judge(const PlannedJob& planned) const;

 private:
  // What may be changed to need less memory.
  struct Remedy {
    std::optional<int> ranks;
    bool recomputes = false;
    bool shards = false;
    bool takes_bf16 = false;
    std::optional<int64_t> micro_batch_size;
  };

  bool is_planned_gpu() const;
  MemoryEstimate Estimate(const JobPlan& plan, const MemoryRoom& room) const;
  bool Fits(const Remedy& remedy, double share) const;
  std::vector<int> OtherRankCounts(const MemoryRoom::Shortage& shortage) const;
  std::vector<Remedy> FindRemedies(const PlannedJob& planned) const;
  std::string Describe(const Remedy& remedy, const JobPlan& plan) const;

  const Registry& registry_;
  CheckedSetup& setup_;
  const PlanOptions options_;
  const Scratch scratch_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_MEMORY_FIT_H_
