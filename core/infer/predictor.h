#ifndef LOCKSTEP_CORE_INFER_PREDICTOR_H_
#define LOCKSTEP_CORE_INFER_PREDICTOR_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/graph/program.h"
#include "core/state/state_layout.h"
#include "core/train/job.h"

namespace lockstep {

// Runs a finished model forward on one device, with no data set and no other ranks.
class Predictor {
 public:
  struct Options {
    std::string device;  // A DeviceDef in the registry.
    int threads = 1;
    Shape sample;  // Of the inputs, without the batch.
  };

  struct Output {
    Shape shape;  // [N, ...], in PyTorch's order.
    std::vector<float> values;
  };

  // Takes the weights that the job's model names. The registry must outlive the predictor.
  // INVALID_ARGUMENT if they, or the sample's shape, do not fit the model.
  static absl::StatusOr<std::unique_ptr<Predictor>> Create(const Registry& registry, const Job& job,
                                                           const Options& options);
  ~Predictor();

  // For one sample. It has no loss, so `task` and `target_rule` mean nothing.
  const Model& model() const { return *model_; }

  // For a model that takes ids.
  absl::Status CheckIds(std::span<const int32_t> ids) const;

  // The last layer's output. `inputs` has `shape`, which starts with the batch, and the type of
  // model().input_rule. A shape other than the last call's takes a while to prepare. Ids that are
  // out of range are INVALID_ARGUMENT, and an output that is not finite is OUT_OF_RANGE.
  absl::StatusOr<Output> Run(const Shape& shape, const void* inputs);

 private:
  // All that depends on the inputs' shape.
  struct Prepared {
    Shape shape;
    Shape output_shape;
    bool is_channels_last = false;
    Program program;
    Region inputs;
    Region output;
    Buffer workspace;
  };

  Predictor(const Registry& registry, ModelSpec spec)
      : registry_(registry), spec_(std::move(spec)) {}
  absl::Status Prepare(const Shape& shape);

  const Registry& registry_;
  const ModelSpec spec_;
  TensorShapes trained_;
  std::optional<Model> model_;
  std::optional<StateLayout> layout_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
  Region weights_;
  std::optional<Prepared> prepared_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_INFER_PREDICTOR_H_
