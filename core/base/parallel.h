#ifndef LOCKSTEP_CORE_BASE_PARALLEL_H_
#define LOCKSTEP_CORE_BASE_PARALLEL_H_

#include "absl/functional/function_ref.h"
#include "core/base/status.h"

namespace lockstep {

// Calls `work` on 0 to count - 1, and gives the error of the lowest index that has one. With one
// thread it is a plain loop.
absl::Status ParallelFor(int64_t count, int threads, absl::FunctionRef<absl::Status(int64_t)> work);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_PARALLEL_H_
