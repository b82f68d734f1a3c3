// oneDNN divides a primitive's work by the thread count that it expects. If OpenMP then grants
// fewer, part of the result is silently left out.

#ifndef LOCKSTEP_BACKENDS_CPU_THREADS_H_
#define LOCKSTEP_BACKENDS_CPU_THREADS_H_

#include "core/base/status.h"

namespace lockstep::cpu {

// Makes the calling thread's parallel regions have exactly `threads` threads, whatever OMP_DYNAMIC
// and similar variables say.
void UseThreads(int threads);

// Fails if OpenMP grants fewer than `threads` threads, as it may under OMP_THREAD_LIMIT.
absl::Status CheckThreadsAreGranted(int threads);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_THREADS_H_
