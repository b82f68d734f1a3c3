// Where a model's tensors lie in the flat arenas that the training programs share.

#ifndef LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_
#define LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/data/batch_layout.h"
#include "core/model/model.h"
#include "core/reduce/bucket_tensor.h"

namespace lockstep {

// The ports of every training program. Bucket b is port kFirstBucketPort + b, and those of
// the gathered weights follow.
inline constexpr int kStatePort = 0;
inline constexpr int kBatchPort = 1;
inline constexpr int kScalarsPort = 2;
inline constexpr int kEvalScoresPort = kScalarsPort;  // An evaluation has no scalars.
inline constexpr int kChecksumsPort = 3;
inline constexpr int kFrozenPort = 4;
inline constexpr int kShardsPort = kFrozenPort;  // A commit reads no frozen weights.
inline constexpr int kFirstBucketPort = 5;

// The state arena holds the weights that change: the trained variables, last layer first, then the
// buffers that state updates change. If the job averages the weights, a second copy of that layout
// holds the average. Each kind of optimizer state follows. It repeats the trained part's layout, as
// gradients do. Those repeats are the arena's *arrays*.
//
// In a sharded job the buffers and their average come first, and only they are on every rank. The
// arrays are cut up by a ShardMap, and programs read *gathered* copies of the trained variables. A
// copy is bf16 if all its readers would round it.
//
// The frozen arena holds all other variables, which in evaluation is every one. If the graph's
// precision is bf16, it holds as bf16 those that only products read, and the lookup tables that the
// job has frozen.
//
// A bucket is something that ranks add up with one collective. Bucket 0 holds the LossTotals and
// the statistics of the state updates; the others are consecutive slices of the gradient, in the
// order in which backward finishes them. Gaps between tensors are zero.
class StateLayout {
 public:
  // A bucket is closed once it holds `bucket_bytes`; no variable is split. The frozen arena has no
  // bf16 unless `device_kind` has kernels for it.
  StateLayout(const Model& model, size_t bucket_bytes, std::string_view device_kind = "",
              bool is_sharded = false);

  // Adds room for the weights' average. It moves the optimizer's state.
  void AddAverage() { copies_ = 2; }
  // Adds one copy of the trained part for each of the optimizer's kinds of state.
  void AddOptimizerState(Strings names) { optimizer_state_ = std::move(names); }

  const Strings& optimizer_state() const { return optimizer_state_; }
  bool has_average() const { return copies_ > 1; }
  bool is_sharded() const { return is_sharded_; }
  // The weights, their average if there is one, and then the optimizer's kinds of state.
  int num_arrays() const { return copies_ + static_cast<int>(optimizer_state_.size()); }
  int OptimizerArray(int kind) const { return copies_ + kind; }
  // The array that evaluations and files of weights take.
  int result_array() const { return copies_ - 1; }
  size_t ArrayOffset(int array) const {
    return array * trained_bytes_ +
           (is_sharded_ ? copies_ : std::min(array, copies_)) * buffers_bytes_;
  }
  // `copy` is 0, or result_array().
  size_t BuffersOffset(int copy) const {
    return copy * buffers_bytes_ + (is_sharded_ ? 0 : copy + 1) * trained_bytes_;
  }
  // The next five are sizes in the state arena, whose mirrored part comes first.
  size_t bytes() const { return ArrayOffset(num_arrays()); }
  size_t mirrored_bytes() const { return is_sharded_ ? ArrayOffset(0) : bytes(); }
  size_t weights_bytes() const { return trained_bytes_ + buffers_bytes_; }
  size_t trained_bytes() const { return trained_bytes_; }
  size_t buffers_bytes() const { return buffers_bytes_; }
  size_t frozen_bytes() const { return frozen_bytes_; }
  std::span<const TensorSpec> buckets() const { return buckets_; }
  // All that the buckets hold, in order. The LossTotals come first.
  std::span<const BucketTensor> tensors() const { return tensors_; }
  // An evaluation has only this bucket: the LossTotals, and the tallies from kTalliesOffset on.
  const TensorSpec& evaluation_bucket() const { return evaluation_bucket_; }
  static constexpr size_t kTalliesOffset = kTensorAlignment;
  // Indices into Model::variables, in the arena's order.
  std::span<const int> trained() const { return trained_; }

  // Where a trained variable lies in each array, in bytes and with the gap after it.
  Range InArray(int variable) const { return spans_[variable]; }
  Location Weight(int variable) const { return CopyOf(variable, 0); }
  bool IsFrozen(int variable) const { return is_frozen_[variable]; }
  // The type that the variable has in its arena.
  DType TypeOf(int variable) const { return dtypes_[variable]; }
  // Counters, such as batch norm's, have no average, and nor has a variable that never changes.
  bool IsAveraged(int variable) const {
    return has_average() && !IsFrozen(variable) && TypeOf(variable) == DType::kF32;
  }
  // The copy that evaluations and files of weights take: the average, if the variable has one.
  Location ResultWeight(int variable) const {
    return CopyOf(variable, IsAveraged(variable) ? result_array() : 0);
  }
  Location Gradient(int variable) const { return *gradients_[variable]; }
  int BucketOf(int variable) const { return Gradient(variable).port - kFirstBucketPort; }
  Location Statistics(int update) const { return {kFirstBucketPort, statistics_[update]}; }

  // These three are for a sharded job. The gathered copies have a port for each bucket.
  struct Gathered {
    Location place;
    DType dtype;
  };
  const Gathered& GatheredCopy(int variable) const { return *gathered_[variable]; }
  int GatheredPort(int bucket) const {
    return kFirstBucketPort + static_cast<int>(buckets_.size()) + bucket;
  }
  // Has one for each bucket.
  std::span<const size_t> gathered_bytes() const { return gathered_bytes_; }

  // Binds the model's inputs and stores its results. The model may have any micro-batch size.
  void Attach(Model& model, Mode mode = Mode::kTraining) const;
  // The part of Attach that concerns the variables. The graph must have all its nodes.
  void BindVariables(Model& model, Mode mode = Mode::kTraining) const;

 private:
  Location CopyOf(int variable, int copy) const;
  void PlaceGathered(const Model& model, std::string_view device_kind);

  bool is_sharded_;
  // The next five are indexed by variable.
  std::vector<Range> spans_;  // In the arrays, among the buffers, or in the frozen arena.
  std::vector<bool> is_frozen_;
  std::vector<DType> dtypes_;
  std::vector<std::optional<Location>> gradients_;
  std::vector<std::optional<Gathered>> gathered_;
  std::vector<size_t> gathered_bytes_;
  std::vector<size_t> statistics_;
  std::vector<int> trained_;
  Strings optimizer_state_;
  Specs buckets_;
  TensorSpec evaluation_bucket_;
  std::vector<BucketTensor> tensors_;
  int copies_ = 1;  // Of the weights.
  size_t trained_bytes_ = 0;
  size_t buffers_bytes_ = 0;
  size_t frozen_bytes_ = 0;
};

BatchLayout BatchLayoutOf(const Model& model);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_
