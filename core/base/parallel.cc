#include "core/base/parallel.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

namespace lockstep {

absl::Status ParallelFor(int64_t count, int threads,
                         absl::FunctionRef<absl::Status(int64_t)> work) {
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) LS_TRY(work(i));
    return absl::OkStatus();
  }
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  int64_t first_failed = count;
  absl::Status error;
  const auto run = [&] {
    for (int64_t i = next++; i < count; i = next++) {
      const absl::Status status = work(i);
      if (status.ok()) continue;
      next = count;  // Stops all threads. Every lower index has already been started.
      const std::lock_guard lock(mutex);
      if (i < first_failed) error = status;
      first_failed = std::min(first_failed, i);
    }
  };
  std::vector<std::jthread> helpers(std::clamp<int64_t>(count, 1, threads) - 1);
  for (std::jthread& helper : helpers) helper = std::jthread(run);
  run();
  helpers.clear();
  return error;
}

}  // namespace lockstep
