#ifndef LOCKSTEP_CORE_REDUCE_REDUCER_H_
#define LOCKSTEP_CORE_REDUCE_REDUCER_H_

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "core/graph/program.h"
#include "core/reduce/ordered_tasks.h"
#include "core/reduce/sum_check.h"
#include "core/reduce/tree_exchange.h"

namespace lockstep {

struct ReducerOptions {
  Share share;
  std::set<int64_t> batch_sizes;  // Every batch size that Begin may be given.
  int slots = 1;                  // Room for this many partial sums of each bucket; see SumPlan.
  bool overlaps = false;          // A thread reduces each bucket while backward goes on.
  bool verifies = true;           // See SumCheck.
  BucketSlices slices;
};

// Adds buckets up over a rank's micro-batches and then over all ranks, and checks the result. One
// reduction is
//
//   Begin(); for each of the share's micro-batches, write every bucket to Target() and then call
//   Written(); Finish(); read sum().
//
// The first micro-batch writes straight into the communicator's memory. Outside reproducible mode,
// the others have the same Target, and must add to it. Ranks reduce buckets in index order,
// whatever the order in which they were written.
class Reducer {
 public:
  // This is a collective call.
  static absl::StatusOr<std::unique_ptr<Reducer>> Create(const Registry& registry,
                                                         const RankContext& rank, Stream& stream,
                                                         std::span<const TensorSpec> buckets,
                                                         std::span<const BucketTensor> tensors,
                                                         const ReducerOptions& options);
  // Aborts the communicator if a reduction is unfinished.
  ~Reducer();

  int num_buckets() const { return static_cast<int>(buckets_.size()); }

  absl::Status Begin(int64_t batch_size);
  Region& Target(int bucket, int64_t micro_batch);
  // Call this once all work that writes the Target is queued on the stream.
  absl::Status Written(int bucket, int64_t micro_batch);
  // Waits for the sums and checks them. If `head` is not null, the start of the first bucket's sum
  // is copied to it. That copy shares the check's wait for the device.
  absl::StatusOr<SumVerdict> Finish(Region* head = nullptr);

  Region& sum(int bucket) { return buckets_[bucket].slots.front(); }

 private:
  struct Bucket {
    TensorSpec spec;
    std::vector<Region> slots;
    Program add;
  };

  Reducer(Communicator& communicator, Stream& stream)
      : communicator_(communicator), stream_(stream) {}
  absl::Status AllocateSlots(Device& device, std::span<const TensorSpec> buckets, int slots);
  absl::Status PrepareMerging(const Registry& registry, const RankContext& rank);
  absl::Status Reduce(int bucket);

  Communicator& communicator_;
  Stream& stream_;
  std::vector<Bucket> buckets_;
  Buffer workspace_;
  std::map<int64_t, SumPlan> plans_;    // By batch size.
  std::unique_ptr<TreeExchange> tree_;  // Null if a plain all-reduce is used.
  std::unique_ptr<SumCheck> check_;
  BucketSlices slices_;
  int64_t batch_size_ = 0;
  bool in_reduction_ = false;
  std::optional<OrderedTasks> reductions_;  // One for each bucket.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_REDUCER_H_
