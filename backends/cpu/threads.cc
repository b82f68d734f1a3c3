#include "backends/cpu/threads.h"

#include <atomic>

// Declared here because the linter's compiler has no omp.h.
extern "C" {
void omp_set_dynamic(int dynamic);
void omp_set_max_active_levels(int levels);
void omp_set_num_threads(int threads);
}

namespace lockstep::cpu {

void UseThreads(int threads) {
  omp_set_dynamic(0);
  omp_set_max_active_levels(1);
  omp_set_num_threads(threads);
}

absl::Status CheckThreadsAreGranted(int threads) {
  UseThreads(threads);
  std::atomic<int> granted = 0;
#pragma omp parallel
  ++granted;
  if (granted == threads) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("OpenMP grants ", granted.load(), " of ", threads,
                   " threads; unset OMP_THREAD_LIMIT or ask for fewer"));
}

}  // namespace lockstep::cpu
