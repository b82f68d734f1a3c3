// Finds a device that computes wrongly.
//
// In an audit, every rank computes one and the same micro-batch of the step that was just made, on
// the present weights, and the ranks compare their gradients. Ranks outside the majority are at
// fault. Such faults persist and depend on the data, so real work finds what a self-test misses.
// An audit needs nothing from the step itself, so it can come whenever the ranks decide to save.

#ifndef LOCKSTEP_CORE_TRAIN_AUDITOR_H_
#define LOCKSTEP_CORE_TRAIN_AUDITOR_H_

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "core/train/batch_runner.h"

namespace lockstep {

// Whether a group holds audits. A lone rank has nobody to compare with.
inline bool HasAudits(const JobPlan& plan, const RankContext& rank) {
  return plan.job().checks.audit_every_steps > 0 && rank.communicator.size() > 1;
}

class Auditor {
 public:
  // `are_alike` says that all ranks have the same DescribePlatform. The auditor
  // uses the programs and the buckets of `runner`, or has its own if that is null. The arguments
  // must outlive it.
  static absl::StatusOr<std::unique_ptr<Auditor>> Create(const JobPlan& plan, Replica& replica,
                                                         const RankContext& rank, bool are_alike,
                                                         BatchRunner* runner,
                                                         GatheredWeights* weights);

  size_t workspace_bytes() const;

  // A collective call between steps, after at least one. It overwrites the buckets. A wrong result
  // is the same bad_compute fault on every rank, which names all ranks if there is no majority.
  absl::Status Run(const Buffer& workspace);

 private:
  // What a rank has computed.
  struct Digest {
    uint64_t state;   // Stands for the weights that it computed on.
    uint64_t result;  // A checksum of all the buckets.
    // For a comparison within rounding. Each element of `sketch` is a part of the gradient
    // projected onto fixed signs, so the distance between two sketches estimates that between the
    // gradients.
    double norm;
    std::array<double, 64> sketch;
    uint64_t is_present;  // 0 if the rank could not read the samples.
    // Hashes of what decides the dropout masks, and of which kernels are fall-backs.
    uint64_t masks;
    uint64_t fallbacks;
  };

  Auditor(const JobPlan& plan, Replica& replica, const RankContext& rank, const Share& first);
  absl::Status PrepareBuckets(BatchRunner* runner);
  absl::Status PrepareSketch();
  absl::Status Load(int attempt);
  absl::StatusOr<Digest> Compute(const Buffer& workspace);
  absl::Status AddSketch(const Buffer& workspace, Digest& digest);
  absl::StatusOr<std::vector<Digest>> Gather(const Digest& own);
  double Distance(const Digest& a, const Digest& b) const;
  absl::StatusOr<double> MeasureNoise(const Buffer& workspace, std::span<const Digest> digests);
  std::vector<int> FindOutvoted(std::span<const Digest> digests, double noise) const;

  const JobPlan& plan_;
  Replica& replica_;
  GatheredWeights* weights_ = nullptr;  // Null unless the job is sharded.
  Stream& stream_;
  const RankContext rank_;
  const BatchLoader::Source source_;
  const int64_t samples_;            // In the micro-batch.
  std::optional<double> tolerance_;  // Empty if results are compared exactly.
  bool are_alike_ = true;

  Program* program_ = nullptr;
  Program own_program_;
  std::vector<Region> own_buckets_;
  std::vector<Region*> ports_;
  Region pinned_batch_;
  Region batch_;
  Region checksums_;  // Pinned, one for each bucket.
  Program project_;
  Region projections_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_AUDITOR_H_
