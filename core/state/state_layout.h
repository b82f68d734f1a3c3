// Where a model's tensors lie in the flat arenas that the training programs share.

#ifndef LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_
#define LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_

#include <span>
#include <vector>

#include "core/data/batch_loader.h"
#include "core/model/model.h"
#include "core/reduce/bucket_tensor.h"

namespace lockstep {

// The ports of every training program. Bucket b is port kFirstBucketPort + b.
inline constexpr int kStatePort = 0;
inline constexpr int kBatchPort = 1;
inline constexpr int kScalarsPort = 2;
inline constexpr int kChecksumsPort = 3;
inline constexpr int kFirstBucketPort = 4;

// The state arena holds the weights: the trained variables, last layer first, then the buffers
// that state updates change, then the constants. Each kind of optimizer state follows. It repeats
// the trained part's layout, as gradients do.
//
// A bucket is something that ranks add up with one collective. Bucket 0 holds the LossTotals and
// the statistics of the state updates; the others are consecutive slices of the gradient, in the
// order in which backward finishes them. Gaps between tensors are zero.
class StateLayout {
 public:
  // A bucket is closed once it holds `bucket_bytes`; no variable is split.
  StateLayout(const Model& model, size_t bucket_bytes);

  // Adds one copy of the trained part for each of the optimizer's kinds of state.
  void AddOptimizerState(Strings names) { optimizer_state_ = std::move(names); }

  const Strings& optimizer_state() const { return optimizer_state_; }
  size_t bytes() const { return weights_bytes_ + optimizer_state_.size() * trained_bytes_; }
  size_t weights_bytes() const { return weights_bytes_; }
  size_t trained_bytes() const { return trained_bytes_; }
  size_t buffers_bytes() const { return buffers_bytes_; }
  std::span<const TensorSpec> buckets() const { return buckets_; }
  // All that the buckets hold, in order. The LossTotals come first.
  std::span<const BucketTensor> tensors() const { return tensors_; }
  // An evaluation has only this bucket: the LossTotals, and the tallies from kTalliesOffset on.
  const TensorSpec& evaluation_bucket() const { return evaluation_bucket_; }
  static constexpr size_t kTalliesOffset = kTensorAlignment;
  // Indices into Model::variables, in the arena's order.
  std::span<const int> trained() const { return trained_; }

  Location Weight(int variable) const { return {kStatePort, offsets_[variable]}; }
  Location OptimizerState(int kind, int variable) const {
    return {kStatePort, weights_bytes_ + kind * trained_bytes_ + offsets_[variable]};
  }
  Location Gradient(int variable) const { return gradients_[variable]; }
  Location Statistics(int update) const { return {kFirstBucketPort, statistics_[update]}; }

  // Binds the model's inputs and stores its results. The model may have any micro-batch size, and
  // may be built for evaluation.
  void Attach(Model& model) const;

 private:
  std::vector<size_t> offsets_;
  std::vector<Location> gradients_;
  std::vector<size_t> statistics_;
  std::vector<int> trained_;
  Strings optimizer_state_;
  Specs buckets_;
  TensorSpec evaluation_bucket_;
  std::vector<BucketTensor> tensors_;
  size_t weights_bytes_ = 0;
  size_t trained_bytes_ = 0;
  size_t buffers_bytes_ = 0;
};

BatchLayout BatchLayoutOf(const Model& model);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_STATE_LAYOUT_H_
