// Where a model's tensors lie in the flat arenas that the training programs share.

#ifndef LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_
#define LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_

#include <span>
#include <string_view>
#include <vector>

#include "core/data/batch_layout.h"
#include "core/model/model.h"
#include "core/reduce/bucket_tensor.h"

namespace lockstep {

// The ports of every training program. Bucket b is port kFirstBucketPort + b.
inline constexpr int kStatePort = 0;
inline constexpr int kBatchPort = 1;
inline constexpr int kScalarsPort = 2;
inline constexpr int kEvalScoresPort = kScalarsPort;  // An evaluation has no scalars.
inline constexpr int kChecksumsPort = 3;
inline constexpr int kFrozenPort = 4;
inline constexpr int kFirstBucketPort = 5;

// The state arena holds the weights that change: the trained variables, last layer first, then the
// buffers that state updates change. If the job averages the weights, a second copy of that layout
// holds the average. Each kind of optimizer state follows. It repeats the trained part's layout, as
// gradients do.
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
  StateLayout(const Model& model, size_t bucket_bytes, std::string_view device_kind = "");

  // Adds room for the weights' average. It moves the optimizer's state.
  void AddAverage() { average_bytes_ = weights_bytes_; }
  // Adds one copy of the trained part for each of the optimizer's kinds of state.
  void AddOptimizerState(Strings names) { optimizer_state_ = std::move(names); }

  const Strings& optimizer_state() const { return optimizer_state_; }
  // The next five are sizes in the state arena.
  size_t bytes() const { return OptimizerOffset(optimizer_state_.size()); }
  size_t weights_bytes() const { return weights_bytes_; }
  size_t average_bytes() const { return average_bytes_; }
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

  Location Weight(int variable) const { return places_[variable]; }
  bool IsFrozen(int variable) const { return places_[variable].port == kFrozenPort; }
  // The type that the variable has in its arena.
  DType TypeOf(int variable) const { return dtypes_[variable]; }
  // Counters, such as batch norm's, have no average, and nor has a variable that never changes.
  bool IsAveraged(int variable) const {
    return average_bytes_ > 0 && !IsFrozen(variable) && TypeOf(variable) == DType::kF32;
  }
  // The copy that evaluations and files of weights take: the average, if the variable has one.
  Location ResultWeight(int variable) const {
    return IsAveraged(variable) ? Location{kStatePort, weights_bytes_ + places_[variable].offset}
                                : Weight(variable);
  }
  size_t OptimizerOffset(size_t kind) const {
    return weights_bytes_ + average_bytes_ + kind * trained_bytes_;
  }
  Location OptimizerState(int kind, int variable) const {
    return {kStatePort, OptimizerOffset(kind) + places_[variable].offset};
  }
  Location Gradient(int variable) const { return gradients_[variable]; }
  Location Statistics(int update) const { return {kFirstBucketPort, statistics_[update]}; }

  // Binds the model's inputs and stores its results. The model may have any micro-batch size.
  void Attach(Model& model, Mode mode = Mode::kTraining) const;
  // The part of Attach that concerns the variables. The graph must have all its nodes.
  void BindVariables(Model& model, Mode mode = Mode::kTraining) const;

 private:
  std::vector<Location> places_;
  std::vector<DType> dtypes_;
  std::vector<Location> gradients_;
  std::vector<size_t> statistics_;
  std::vector<int> trained_;
  Strings optimizer_state_;
  Specs buckets_;
  TensorSpec evaluation_bucket_;
  std::vector<BucketTensor> tensors_;
  size_t weights_bytes_ = 0;
  size_t average_bytes_ = 0;
  size_t trained_bytes_ = 0;
  size_t buffers_bytes_ = 0;
  size_t frozen_bytes_ = 0;
};

BatchLayout BatchLayoutOf(const Model& model);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_
