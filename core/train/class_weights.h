// A loss's `weight: balanced`, which stands for weights that follow from the training data.

#ifndef LOCKSTEP_CORE_TRAIN_CLASS_WEIGHTS_H_
#define LOCKSTEP_CORE_TRAIN_CLASS_WEIGHTS_H_

#include <optional>

#include "core/model/model.h"
#include "core/train/job.h"

namespace lockstep {

// Gives the loss without its weights if it asks for balanced ones, and else nothing.
std::optional<Component> WithoutBalancing(const Component& loss);

// Gives the job's loss with scikit-learn's weights: targets / (classes * a class's targets), over
// the classes that occur in training. Any other class has the weight 1. `model` has the loss
// without them. If `data` has no training set, this opens one.
absl::StatusOr<Component> BalanceLoss(const Job& job, const JobData& data, const Model& model,
                                      InputFiles& files);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_CLASS_WEIGHTS_H_
