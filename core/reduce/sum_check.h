// Checks each step's reduction, and takes the gradient's norm on the same pass.
//
// A fixed projection onto +1 and -1 is linear, so that of the result must be the sum of the ranks'
// own, but for rounding, which their L1 norms bound. That sees a lost contribution which reaches
// all replicas alike, as comparing replicas cannot. It is done in float64 and piece by piece: over
// a whole gradient, the bound would be large enough to hide a rank.

#ifndef LOCKSTEP_CORE_REDUCE_SUM_CHECK_H_
#define LOCKSTEP_CORE_REDUCE_SUM_CHECK_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/collective/rank_context.h"
#include "core/graph/program.h"
#include "core/reduce/bucket_tensor.h"

namespace lockstep {

struct SumCheckOptions {
  bool verifies = true;  // Otherwise it only takes the norm.
  int most_parts = 1;    // Partial sums of a bucket on one rank.
  int depth = 1;  // The most additions that an element goes through on its way between ranks.
};

struct SumVerdict {
  double squared_norm = 0;  // Of the float32 buckets.
  // The first tensor that is not finite in this rank's own sums; and in the result, if the ranks'
  // sums were large enough to overflow or were not looked at.
  const std::string* own_nonfinite = nullptr;
  const std::string* overflowed = nullptr;
  // Some of the result could not be checked, which is right only if a rank's sums are not finite.
  bool is_incomplete = false;
};

class SumCheck {
 public:
  static constexpr int64_t kPieceElements = 1 << 16;

  // `tensors` must be in the order of their buckets.
  static absl::StatusOr<std::unique_ptr<SumCheck>> Create(const Registry& registry,
                                                          const RankContext& rank, Stream& stream,
                                                          std::span<const TensorSpec> buckets,
                                                          std::span<const BucketTensor> tensors,
                                                          SumCheckOptions options);

  // Queues a look at one of this rank's partial sums, before it goes to the other ranks.
  absl::Status NoteOwn(int bucket, int part, Region& sums);
  // Queues a look at what came back.
  absl::Status NoteResult(int bucket, Region& sums);

  // A collective call, once every bucket's result and `parts` own sums are noted. A wrong sum is a
  // bad_reduction fault, on this rank alone. Allocates nothing.
  absl::StatusOr<SumVerdict> Judge(int parts);

 private:
  struct Piece {
    std::string tensor;
    DType dtype;
    int64_t elements;
  };
  // A row of the projection op's output.
  struct Sums {
    double signed_sum;
    double size;  // The L1 norm of own sums, and the squared norm of a result.
  };
  // What ranks add up for each piece.
  struct Claim {
    double signed_sum;
    double l1_norm;
    double canary;  // Changes with the round, so that neither zeros nor stale data pass.
  };

  SumCheck(Communicator& communicator, Stream& stream, SumCheckOptions options)
      : communicator_(communicator), stream_(stream), options_(options) {}
  absl::Status PrepareBucket(const Registry& registry, const RankContext& rank,
                             const TensorSpec& bucket, std::span<const BucketTensor> tensors);
  absl::Status AddUpClaims(int parts, double canary, SumVerdict& verdict);
  absl::Status JudgePiece(size_t index, double canary, SumVerdict& verdict) const;

  Communicator& communicator_;
  Stream& stream_;
  SumCheckOptions options_;
  std::vector<Piece> pieces_;
  size_t total_pieces_ = 0;
  std::vector<std::vector<Program>> programs_;  // By bucket: for the result, then for each part.
  Buffer workspace_;
  Region sums_;  // The result's rows, then each part's.
  std::vector<Sums> host_sums_;
  std::vector<Claim> claims_;
  int64_t round_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_SUM_CHECK_H_
