#ifndef LOCKSTEP_CORE_TRAIN_GATHERED_WEIGHTS_H_
#define LOCKSTEP_CORE_TRAIN_GATHERED_WEIGHTS_H_

#include <memory>
#include <optional>
#include <vector>

#include "core/graph/program.h"
#include "core/reduce/checked_communicator.h"
#include "core/reduce/ordered_tasks.h"
#include "core/reduce/sum_check.h"
#include "core/state/replica.h"

namespace lockstep {

// The copies of the trained weights that programs read in a sharded job. They are gathered from the
// shards when a program needs them, so they are no part of the state, and end with the group.
//
// Both owners of a shard put its weights into their copies, and then one sends them to all. Check
// finds a copy that differs from another rank's, or from what an owner had put there.
class GatheredWeights {
 public:
  // A collective call. The model, the replica and its present shards must outlive it. A group that
  // does not train gets ordinary memory, so that a lack of it leaves the communicator usable.
  static absl::StatusOr<std::unique_ptr<GatheredWeights>> Create(const Model& model,
                                                                 Replica& replica,
                                                                 const RankContext& rank,
                                                                 bool trains, bool overlaps);
  // Aborts the communicator if a gather is unfinished.
  ~GatheredWeights();

  // Who gets which sums of the gradient. Only in a group that trains.
  BucketSlices GradientSlices() const;
  // Adds the ports of the copies, after those of the buckets.
  void AddPorts(std::vector<Region*>& ports);

  // A collective call, which begins to gather the weights that programs of that mode read, unless
  // they are here. The communicator is in use until Finish. No call here allocates.
  absl::Status Begin(Mode mode);
  // Waits for the copies at that port, if it has any. The first layers come first.
  absl::Status Await(int port);
  absl::Status Finish();

  // A collective call, to be made after the copies have been used.
  absl::Status Check();

 private:
  // Takes one array of this rank's shards into its copies.
  struct Filling {
    struct Copy {
      Location target;
      const char* source;
      size_t bytes;
    };

    Program casts;
    std::vector<Copy> copies;
  };
  struct Bucket {
    Region region;
    std::vector<Range> own;  // The bytes that come from this rank's shards.
    // Each rank's bytes, for each collective. A rank sends several shards only after a loss.
    std::vector<std::vector<Range>> passes;
  };

  GatheredWeights(Replica& replica, Communicator& communicator)
      : replica_(replica),
        layout_(replica.layout()),
        set_(replica.shards()->set()),
        stream_(replica.stream()),
        communicator_(communicator) {}
  Range BytesOf(const Model& model, int bucket, int shard) const;
  void PlanBucket(const Model& model, int bucket);
  absl::Status PrepareFilling(const Model& model, const RankContext& rank, int array);
  absl::Status Fill(Filling& filling);
  absl::Status QueueChecksums(int row);
  absl::Status Gather(int bucket);
  int BucketOfTask(int task) const { return static_cast<int>(buckets_.size()) - 1 - task; }

  Replica& replica_;
  const StateLayout& layout_;
  ShardSet& set_;
  Stream& stream_;
  Communicator& communicator_;
  std::vector<Bucket> buckets_;
  std::vector<Region*> ports_;
  std::vector<Filling> fillings_;  // For the weights, and for their average.
  Buffer workspace_;
  // Pinned. The checksums of all Bucket::own as they were filled, of the same as they are now, and
  // of each whole bucket.
  Region checksums_;
  size_t own_count_ = 0;
  std::vector<uint64_t> findings_;  // Two for each rank, and room for a seal.
  CheckedCommunicator checked_{communicator_};
  std::optional<std::pair<int, int64_t>> gathered_;  // The array, and after how many commits.
  bool is_gathering_ = false;
  std::optional<OrderedTasks> gathers_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_GATHERED_WEIGHTS_H_
