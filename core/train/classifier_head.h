// The last layer of a classifier. Its outputs must stand for the same classes as the data's numbers
// do.

#ifndef LOCKSTEP_CORE_TRAIN_CLASSIFIER_HEAD_H_
#define LOCKSTEP_CORE_TRAIN_CLASSIFIER_HEAD_H_

#include <optional>

#include "core/state/stored_weights.h"
#include "core/train/job.h"

namespace lockstep {

// Sets the record's num_classes for a family's stored weights, if neither the job, the record nor
// the classes' names give it. Training on the labels 0 to K - 1 takes K. Otherwise the stored head
// is kept. `stored` is empty for a job that resumes.
absl::Status SettleNumClasses(const Registry& registry, const Job& job,
                              const std::optional<StoredWeights>& stored, JobData& data);

// For a head that is kept: refuses class folders whose sorted order might not be the head's.
absl::Status CheckClassOrder(const Job& job, const DataRecord& record, const Model& model,
                             Mode mode);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_CLASSIFIER_HEAD_H_
