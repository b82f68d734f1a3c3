// Public: values that are summed over the ranks, or mirrored on all of them. Every call here is
// collective: all ranks make it, in the same order.

#ifndef LOCKSTEP_LOCKSTEP_VARIABLE_H_
#define LOCKSTEP_LOCKSTEP_VARIABLE_H_

#include <memory>
#include <span>
#include <vector>

#include "lockstep/ranks.h"

namespace lockstep {

class MirroredVariables;

// Returns the elementwise sum of the ranks' `values`, with the same bits on every rank.
absl::StatusOr<std::vector<float>> SumOverRanks(const RankContext& rank,
                                                std::span<const float> values);

// Numbers of which every rank holds an equal copy on its device. It belongs to one rank's thread,
// and must not outlive that rank's context.
class MirroredVariable {
 public:
  // Every copy gets rank 0's `values`. The other ranks must pass the same number of values.
  static absl::StatusOr<std::unique_ptr<MirroredVariable>> Create(const RankContext& rank,
                                                                  std::span<const float> values);
  ~MirroredVariable();

  // Reads this rank's copy from its device. Returns DATA_LOSS if the ranks' copies differ.
  absl::StatusOr<std::vector<float>> Read();

  // Adds the sum of the ranks' `changes` to every copy.
  absl::Status AddSum(std::span<const float> changes);

 private:
  MirroredVariable(const RankContext& rank, std::unique_ptr<Stream> stream, size_t size);

  const RankContext rank_;
  const size_t size_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<MirroredVariables> copy_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LOCKSTEP_VARIABLE_H_
