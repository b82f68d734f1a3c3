#ifndef LOCKSTEP_CORE_REDUCE_TREE_EXCHANGE_H_
#define LOCKSTEP_CORE_REDUCE_TREE_EXCHANGE_H_

#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "core/collective/rank_context.h"
#include "core/graph/program.h"
#include "core/reduce/sum_plan.h"

namespace lockstep {

// Finishes the tree of sum_plan.h across ranks. A bucket is taken one window at a time, so that
// the memory needed is small on any number of ranks. Each rank owns one slice of a window: it
// collects that slice of all the partial sums, adds them as the tree says, and sends the result to
// all. The communicator only moves bytes, so it cannot change the result.
class TreeExchange {
 public:
  static absl::StatusOr<std::unique_ptr<TreeExchange>> Create(const Registry& registry,
                                                              const RankContext& rank,
                                                              std::span<const TensorSpec> buckets,
                                                              const Share& share,
                                                              const std::set<int64_t>& batch_sizes);

  // Returns the size that a bucket's regions must have, so that all its slices are equal.
  static size_t PaddedBytes(const TensorSpec& bucket, int ranks);

  // The most partial sums that any rank has.
  int most_parts() const { return most_parts_; }

  // This collective call takes this rank's partial sums in `slots`, and leaves the total in the
  // first slot. Allocates nothing.
  absl::Status Reduce(const TensorSpec& bucket, int64_t batch_size, std::span<Region> slots);

 private:
  // The plan of the exchange for one batch size.
  struct Layout {
    std::vector<std::vector<Range>> parts;  // By rank.
    int passes = 0;                         // Each rank sends its `i`th part in pass `i`.
    std::vector<Range> inbox;               // The parts in the order in which they arrive.
    // The programs that add up the inbox, by the slice's type and size in bytes.
    std::map<std::pair<DType, size_t>, Program> finish;
  };

  explicit TreeExchange(Communicator& communicator)
      : communicator_(communicator), sent_(communicator.size()), received_(communicator.size()) {}
  static Layout Arrange(Share share, int64_t batch_size);
  // Returns the size of one slice of the window that starts at `offset`, or 0 at the bucket's end.
  size_t SliceBytes(const TensorSpec& bucket, size_t offset) const;
  absl::Status Collect(const Layout& layout, std::span<Region> slots, size_t offset, size_t slice);

  Communicator& communicator_;
  std::map<int64_t, Layout> layouts_;
  int most_parts_ = 1;
  std::unique_ptr<Stream> stream_;
  Region inbox_;
  Region outbox_;
  Buffer workspace_;
  std::vector<size_t> sent_;
  std::vector<size_t> received_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_TREE_EXCHANGE_H_
