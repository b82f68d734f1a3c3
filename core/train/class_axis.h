// Which axis of a classifier's output counts the classes: the last, or PyTorch's axis 1.

#ifndef LOCKSTEP_CORE_TRAIN_CLASS_AXIS_H_
#define LOCKSTEP_CORE_TRAIN_CLASS_AXIS_H_

#include <cstdint>

#include "core/model/model.h"
#include "core/train/job.h"

namespace lockstep {

// The setting of cross_entropy. Trained weights also have it in their metadata, if it was 1.
inline constexpr const char* kClassAxis = "class_axis";

// Refuses a job that leaves the axis open, if both fit its targets and the last is not plainly
// the one that is meant. A run that has begun keeps its axis.
absl::Status CheckClassAxis(const Job& job, const Column& targets, const Model& model, Mode mode);

// Gives the job's axis, 1 or -1, for a model that was built without its loss. If neither the job
// nor its weights tell, this looks at the shape of the job's targets.
absl::StatusOr<int64_t> FindClassAxis(const Job& job, const Model& model);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_CLASS_AXIS_H_
