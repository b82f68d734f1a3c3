#ifndef LOCKSTEP_CORE_REDUCE_EXCHANGER_H_
#define LOCKSTEP_CORE_REDUCE_EXCHANGER_H_

#include <memory>
#include <vector>

#include "core/collective/rank_context.h"

namespace lockstep {

// Serves a Program's exchange steps: sums a few float64 values over all ranks in the middle of a
// step, and checks the result. Nothing else may use the communicator meanwhile.
class Exchanger {
 public:
  // `sizes` is as ExchangeSizes gives it.
  static absl::StatusOr<std::unique_ptr<Exchanger>> Create(const RankContext& rank, Stream& stream,
                                                           std::vector<int64_t> sizes);

  // Both are collective calls that allocate nothing. A wrong sum is a bad_reduction fault on this
  // rank alone. Exchange takes values on the device. A rank that has no samples makes one call of
  // ExchangeZeros in place of all of a step's calls of Exchange.
  absl::Status Exchange(double* values, int64_t count);
  absl::Status ExchangeZeros();

 private:
  Exchanger(Communicator& communicator, Stream& stream)
      : communicator_(communicator), stream_(stream) {}
  absl::Status SumStaged(int64_t count);

  Communicator& communicator_;
  Stream& stream_;
  std::vector<int64_t> sizes_;
  Buffer staged_;  // Pinned. It holds one exchange's values, and then their seal.
  int64_t exchanges_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_EXCHANGER_H_
