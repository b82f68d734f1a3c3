#ifndef LOCKSTEP_CORE_INFER_LOADED_MODEL_H_
#define LOCKSTEP_CORE_INFER_LOADED_MODEL_H_

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/graph/program.h"
#include "core/state/state_layout.h"
#include "core/state/tensor_source.h"
#include "core/train/job.h"

namespace lockstep {

// A finished model's weights on one device, from which programs for any shape of inputs are made.
class LoadedModel {
 public:
  // Whether a node's kernel on the host's processor takes this input as bf16 in a float32 graph.
  using Widens = std::function<bool(const Node&, size_t input)>;

  struct Options {
    std::string device;  // A DeviceDef in the registry.
    int threads = 1;
    Shape sample;  // The shape of one input sample, without the batch axis.
    // If this is set, the host's processor computes in float32 whatever the job's precision. It
    // holds a weight as bf16 if that changes none of its numbers, and all its readers widen it.
    Widens widens;
  };

  // Loads the weights that the job's model names. The registry must outlive the result. Returns
  // INVALID_ARGUMENT if the weights or the sample's shape do not fit the model.
  static absl::StatusOr<std::unique_ptr<LoadedModel>> Create(const Registry& registry,
                                                             const Job& job,
                                                             const Options& options);
  ~LoadedModel() { Drain(); }

  // Returns the model as built for one sample. It has no loss, so `task` and `target_rule` mean
  // nothing.
  const Model& model() const { return *model_; }
  Device& device() { return *device_; }
  Stream& stream() { return *stream_; }
  Region& weights() { return weights_; }  // What a program needs at kFrozenPort.

  // Checks that the ids are in range. The model must be one that takes ids.
  absl::Status CheckIds(std::span<const int32_t> ids) const;

  // Builds the model for inputs of `shape`, which starts with the batch. Its DrawPosition lies at
  // kBatchPort, and its inputs and fields follow at their InputOffsets.
  absl::StatusOr<Model> Build(const Shape& shape) const;
  // The model comes from Build, and its graph must have all its nodes and results.
  absl::StatusOr<Program> Compile(Model& model);

  // Waits for queued work, which may use memory that is about to be freed.
  void Drain();

 private:
  LoadedModel(const Registry& registry, ModelSpec spec)
      : registry_(registry), spec_(std::move(spec)) {}
  absl::Status Load(const TensorSources& weights, const Widens& widens);

  const Registry& registry_;
  const ModelSpec spec_;
  Precision precision_ = Precision::kFp32;
  TensorShapes trained_;
  std::optional<Model> model_;
  std::optional<StateLayout> layout_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
  Region weights_;
};

// Gives where the model's inputs start in a batch, then where each field does, and then the end.
std::vector<size_t> InputOffsets(const Model& model);

// Refuses a model's output that is not finite, as OUT_OF_RANGE.
absl::Status CheckOutputIsFinite(std::span<const float> output);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_INFER_LOADED_MODEL_H_
