#ifndef LOCKSTEP_CORE_INFER_PREDICTOR_H_
#define LOCKSTEP_CORE_INFER_PREDICTOR_H_

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/infer/loaded_model.h"

namespace lockstep {

// Runs a finished model forward on one device, with no data set and no other ranks.
class Predictor {
 public:
  struct Output {
    Shape shape;  // [N, ...], in PyTorch's order.
    std::vector<float> values;
  };

  // Loads the model as LoadedModel::Create does.
  static absl::StatusOr<std::unique_ptr<Predictor>> Create(const Registry& registry, const Job& job,
                                                           const LoadedModel::Options& options);
  explicit Predictor(std::shared_ptr<LoadedModel> loaded) : loaded_(std::move(loaded)) {}
  ~Predictor() { loaded_->Drain(); }

  const Model& model() const { return loaded_->model(); }

  // Returns the last layer's output. `inputs` has `shape`, which starts with the batch, and the
  // type of model().input_rule. A call is slower when its shape differs from the previous call's.
  // Ids that are out of range are INVALID_ARGUMENT, and an output that is not finite is
  // OUT_OF_RANGE. `fields` has the batch's values for each of model().fields, in the type that its
  // graph gives them.
  absl::StatusOr<Output> Run(const Shape& shape, const void* inputs,
                             std::span<const void* const> fields = {});

 private:
  // The program and buffers for one shape of the inputs.
  struct Prepared {
    Shape shape;
    Shape output_shape;
    bool is_channels_last = false;
    std::vector<size_t> offsets;  // See InputOffsets.
    Program program;
    Region inputs;
    Region output;
    Buffer workspace;
  };

  absl::Status Prepare(const Shape& shape);

  std::shared_ptr<LoadedModel> loaded_;
  std::optional<Prepared> prepared_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_INFER_PREDICTOR_H_
