#ifndef LOCKSTEP_CORE_TRAIN_REDUCER_H_
#define LOCKSTEP_CORE_TRAIN_REDUCER_H_

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "core/graph/program.h"
#include "core/train/rank_context.h"

namespace lockstep {

struct ReducerOptions {
  bool accumulates = false;  // A rank may have more than one micro-batch.
  bool overlaps = false;     // A thread reduces each bucket while backward goes on.
};

// Adds buckets up over a rank's micro-batches and then over all ranks. One round is
//
//   Begin(n); for each of the n micro-batches, write every bucket to Target() and report it with
//   Written(); Finish(); read sum().
//
// The first micro-batch writes straight into the communicator's memory. Ranks reduce buckets in
// index order, whatever the order in which they were written.
class Reducer {
 public:
  // A collective call.
  static absl::StatusOr<std::unique_ptr<Reducer>> Create(const Registry& registry,
                                                         const RankContext& rank, Stream& stream,
                                                         std::span<const TensorSpec> buckets,
                                                         ReducerOptions options);
  // Aborts the communicator if a round is unfinished.
  ~Reducer();

  int num_buckets() const { return static_cast<int>(buckets_.size()); }

  // A rank with no micro-batch contributes zeros.
  absl::Status Begin(int64_t micro_batches);
  Region& Target(int bucket, int64_t micro_batch);
  // All work that writes the target is queued on the stream.
  absl::Status Written(int bucket, int64_t micro_batch);
  absl::Status Finish();

  Region& sum(int bucket) { return buckets_[bucket].sum; }

 private:
  struct Bucket {
    TensorSpec spec;
    Region sum;
    Region addend;  // A later micro-batch's contribution.
    Program add;
    bool ready = false;  // Guarded by mutex_.
  };

  Reducer(Communicator& communicator, Stream& stream)
      : communicator_(communicator), stream_(stream) {}
  absl::Status PrepareAccumulation(const Registry& registry, Device& device);
  void MarkReady(Bucket& bucket);
  absl::Status Reduce(Bucket& bucket);
  void ReduceInBackground();

  Communicator& communicator_;
  Stream& stream_;
  std::vector<Bucket> buckets_;
  Buffer workspace_;
  int64_t micro_batches_ = 0;
  bool in_round_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  int reduced_ = 0;
  absl::Status status_;
  std::thread thread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_REDUCER_H_
