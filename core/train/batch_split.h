#ifndef LOCKSTEP_CORE_TRAIN_BATCH_SPLIT_H_
#define LOCKSTEP_CORE_TRAIN_BATCH_SPLIT_H_

#include "core/base/share.h"
#include "core/model/model.h"
#include "core/train/job.h"

namespace lockstep {

// How a job's batches are divided among the ranks and cut into micro-batches, in one mode.
//
// A layer such as batch norm mixes the samples of a *group*. The groups belong to the job, and
// never to the number of ranks: each is a run of train.micro_batch_size samples if the user gave
// that, and otherwise a whole batch.
class BatchSplit {
 public:
  // For a model that takes each sample alone, so that any division gives the same result.
  static BatchSplit Even(const TrainSpec& train, int64_t samples, int ranks);
  // Returns the split for a model that mixes samples. `samples` is the size of the mode's data.
  BatchSplit InGroups(const TrainSpec& train, Mode mode, int64_t samples) const;

  Share ShareOf(int rank, int ranks) const;
  // The most samples that one of `ranks` ranks computes at once.
  int64_t MicroBatchSize(int ranks) const;
  // Whether each batch is one group. Every rank then computes its whole share at once, and the
  // ranks exchange their sums.
  bool is_one_group() const { return kind_ == Kind::kOneGroup; }

 private:
  enum class Kind { kEven, kReproducible, kGroups, kOneGroup };

  BatchSplit(Kind kind, int64_t size) : kind_(kind), size_(size) {}

  Kind kind_;
  int64_t size_;  // Of a micro-batch, or for kOneGroup of the largest batch.
};

// Returns the most samples in a group.
int64_t GroupSize(const TrainSpec& train);
// Returns the size of micro-batch that the user gave or the run began with, or else the batch size.
int64_t MicroBatchLimit(const TrainSpec& train);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_BATCH_SPLIT_H_
