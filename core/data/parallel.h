#ifndef LOCKSTEP_CORE_DATA_PARALLEL_H_
#define LOCKSTEP_CORE_DATA_PARALLEL_H_

#include "absl/functional/function_ref.h"
#include "core/data/dataset.h"

namespace lockstep {

// How many threads are worth having to read `column`.
int ThreadsFor(const Column& column);

// Calls `work` on 0 to count - 1, and gives the error of the lowest index that has one. With one
// thread it is a plain loop.
absl::Status ParallelFor(int64_t count, int threads, absl::FunctionRef<absl::Status(int64_t)> work);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_PARALLEL_H_
