#ifndef LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_INPUTS_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_INPUTS_H_

#include <memory>
#include <vector>

#include "core/data/dataset.h"
#include "core/infer/predictor.h"

namespace lockstep {

// A data set's columns, in the order in which a model from BuildForward takes its inputs.
class PredictionInputs {
 public:
  // A graph's inputs are found by name, as they are in training.
  static absl::StatusOr<PredictionInputs> Match(const ModelSpec& spec, const Dataset& data);

  const Shape& sample() const { return sample_; }  // Of the first input.

  // Reads all the values, and refuses the first that the model cannot take.
  absl::Status Check(const Model& model) const;
  absl::StatusOr<Predictor::Output> Run(Predictor& predictor, Range samples) const;

 private:
  Shape sample_;
  std::vector<std::shared_ptr<const Column>> columns_;  // A null one stands for zeros.
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_INPUTS_H_
