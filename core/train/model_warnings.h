#ifndef LOCKSTEP_CORE_TRAIN_MODEL_WARNINGS_H_
#define LOCKSTEP_CORE_TRAIN_MODEL_WARNINGS_H_

#include "core/model/model.h"
#include "core/train/job.h"

namespace lockstep {

// Notes on a model and data that can be trained together, but were probably not meant to be.
Strings ModelWarnings(const Job& job, const Dataset& data, const Model& model);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_MODEL_WARNINGS_H_
