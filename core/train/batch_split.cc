#include "core/train/batch_split.h"

#include <algorithm>

namespace lockstep {

BatchSplit BatchSplit::Even(const TrainSpec& train, int64_t samples, int ranks) {
  const int64_t share =
      DivideRoundingUp(std::min(train.batch_size, samples), train.reproducible ? 1 : ranks);
  return {train.reproducible ? Kind::kReproducible : Kind::kEven,
          std::min(MicroBatchLimit(train), share)};
}

BatchSplit BatchSplit::InGroups(const TrainSpec& train, Mode mode, int64_t samples) const {
  if (kind_ == Kind::kReproducible || train.groups_follow_ranks) return *this;
  const int64_t group = std::min(GroupSize(train), samples);
  // An evaluation is one step over all the data, so it has many groups for the ranks to divide.
  const bool is_whole = mode == Mode::kTraining && group == std::min(train.batch_size, samples);
  return {is_whole ? Kind::kOneGroup : Kind::kGroups, group};
}

Share BatchSplit::ShareOf(int rank, int ranks) const {
  return {rank, ranks, MicroBatchSize(ranks), kind_ == Kind::kReproducible, kind_ == Kind::kGroups};
}

int64_t BatchSplit::MicroBatchSize(int ranks) const {
  return is_one_group() ? DivideRoundingUp(size_, ranks) : size_;
}

int64_t GroupSize(const TrainSpec& train) {
  return std::min(train.micro_batch_size.value_or(train.batch_size), train.batch_size);
}

int64_t MicroBatchLimit(const TrainSpec& train) {
  return train.micro_batch_size.value_or(train.auto_micro_batch_size.value_or(train.batch_size));
}

}  // namespace lockstep
