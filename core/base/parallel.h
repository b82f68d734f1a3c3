#ifndef LOCKSTEP_CORE_BASE_PARALLEL_H_
#define LOCKSTEP_CORE_BASE_PARALLEL_H_

#include "absl/functional/function_ref.h"
#include "core/base/status.h"

namespace lockstep {

// Calls `work` for 0 to count - 1, and returns the error of the lowest index that failed. With one
// thread this is a plain loop.
absl::Status ParallelFor(int64_t count, int threads, absl::FunctionRef<absl::Status(int64_t)> work);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_PARALLEL_H_
