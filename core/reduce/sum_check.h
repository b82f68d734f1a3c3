// Checks each step's reduction, and takes the gradient's norm on the same pass. It has the device
// project the buckets, and a CheckedCommunicator judge the projections.

#ifndef LOCKSTEP_CORE_REDUCE_SUM_CHECK_H_
#define LOCKSTEP_CORE_REDUCE_SUM_CHECK_H_

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/collective/rank_context.h"
#include "core/graph/program.h"
#include "core/reduce/bucket_tensor.h"
#include "core/reduce/checked_communicator.h"

namespace lockstep {

// The buckets whose sums are scattered, with each rank's slice. A slice consists of whole pieces.
// All ranks get the whole sum of any other bucket.
using BucketSlices = std::map<int, std::vector<TwinnedSlice>>;

struct SumCheckOptions {
  bool verifies = true;  // If false, only the norm is computed.
  int most_parts = 1;    // The most partial sums of a bucket that one rank has.
  int depth = 1;  // The most additions that an element goes through on its way between ranks.
  BucketSlices slices;
};

struct SumVerdict {
  double squared_norm = 0;  // The squared norm of the float32 buckets.
  // `own_nonfinite` names the first tensor that is not finite in this rank's own sums. `overflowed`
  // names the first that is not finite in the result, if the ranks' sums were large enough to
  // overflow or if verification is off. Each is null if there is no such tensor.
  const std::string* own_nonfinite = nullptr;
  const std::string* overflowed = nullptr;
  // True if part of the result could not be checked. That is legitimate only if some rank's sums
  // are not finite.
  bool is_incomplete = false;
};

class SumCheck {
 public:
  // `tensors` must be in the order of their buckets.
  static absl::StatusOr<std::unique_ptr<SumCheck>> Create(const Registry& registry,
                                                          const RankContext& rank, Stream& stream,
                                                          std::span<const TensorSpec> buckets,
                                                          std::span<const BucketTensor> tensors,
                                                          SumCheckOptions options);

  // Queues the projection of one of this rank's partial sums. Call it before that sum is sent.
  absl::Status NoteOwn(int bucket, int part, Region& sums);
  // Queues the projection of a bucket's sum over all ranks.
  absl::Status NoteResult(int bucket, Region& sums);

  // Compares the projections. This is a collective call, to be made after NoteResult, and NoteOwn
  // for `parts` parts, on every bucket. A wrong sum is a bad_reduction fault on this rank alone.
  // Allocates nothing.
  absl::StatusOr<SumVerdict> Judge(int parts);

 private:
  struct Piece {
    std::string tensor;
    DType dtype;
    int64_t elements;
    std::optional<size_t> row;  // Of its sum's projection, if this rank gets the sum.
    bool is_counted;            // Whether this rank adds its norm.
  };
  // A row of the projection op's output.
  struct Sums {
    double signed_sum;
    double size;  // The L1 norm of own sums, and the squared norm of a result.
  };

  SumCheck(Communicator& communicator, Stream& stream, SumCheckOptions options)
      : communicator_(communicator), stream_(stream), options_(std::move(options)) {}
  absl::Status PrepareBucket(const Registry& registry, const RankContext& rank, int index,
                             const TensorSpec& bucket, std::span<const BucketTensor> tensors);
  absl::Status AddUpClaims(int parts, SumVerdict& verdict);
  absl::StatusOr<PieceVerdict> JudgePiece(size_t index) const;
  absl::StatusOr<double> AddUpNorms();

  CheckedCommunicator communicator_;
  Stream& stream_;
  SumCheckOptions options_;
  std::vector<Piece> pieces_;
  size_t total_pieces_ = 0;
  // Each bucket has one program for the result, then one for each part.
  std::vector<std::vector<Program>> programs_;
  Buffer workspace_;
  Region sums_;  // The result's rows, then each part's.
  std::vector<Sums> host_sums_;
  std::vector<Claim> claims_;
  std::vector<uint64_t> norms_;  // The bits of each piece's squared norm, and room for a seal.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_SUM_CHECK_H_
