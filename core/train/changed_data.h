// How the ranks stop together when one of them finds that its data has changed.

#ifndef LOCKSTEP_CORE_TRAIN_CHANGED_DATA_H_
#define LOCKSTEP_CORE_TRAIN_CHANGED_DATA_H_

#include "core/collective/rendezvous.h"

namespace lockstep {

// A collective call, which follows a ballot in which some rank voted that its data has changed.
// `own` is what this rank has found, if anything. Every rank gets the same error.
absl::Status ShareChangedData(Rendezvous& rendezvous, const absl::Status& own);

// Whether the error is ShareChangedData's. The group is then whole, and its state is that of the
// last step on the first data.
bool IsChangedData(const absl::Status& error);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_CHANGED_DATA_H_
