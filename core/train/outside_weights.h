// What a job must respect, or say, about the weights that it starts from.

#ifndef LOCKSTEP_CORE_TRAIN_OUTSIDE_WEIGHTS_H_
#define LOCKSTEP_CORE_TRAIN_OUTSIDE_WEIGHTS_H_

#include "core/data/data_record.h"
#include "core/model/model.h"
#include "core/train/job.h"

namespace lockstep {

// Names the job's overrides of a pretrained model, if it has any.
Strings NotesOnOverrides(const ModelSpec& spec);

// Refuses to read text as bytes for a model that was, or is to be, trained on other tokens.
absl::Status CheckTextSuitsWeights(const Job& job, const DataRecord& record, const Model& model);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_OUTSIDE_WEIGHTS_H_
