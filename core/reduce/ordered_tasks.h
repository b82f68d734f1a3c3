#ifndef LOCKSTEP_CORE_REDUCE_ORDERED_TASKS_H_
#define LOCKSTEP_CORE_REDUCE_ORDERED_TASKS_H_

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

// Does the same tasks in each step, in the order of their indices, as collectives must be made.
// With a thread, each begins once it is released and those before it are done. Without one, the
// caller does them as it waits. An error ends them all for good. Nothing is allocated in a step.
class OrderedTasks {
 public:
  using Task = std::function<absl::Status(int index)>;

  OrderedTasks(int count, bool has_thread, Task task);
  // Waits for the task that is under way.
  ~OrderedTasks();

  bool has_thread() const { return thread_.joinable(); }

  void Release(int index);
  // Waits for the first `count` tasks, which must have been released.
  absl::Status AwaitFirst(int count);
  // Waits for all. They can then be released again.
  absl::Status Finish();

 private:
  void DoNext(std::unique_lock<std::mutex>& lock);
  void Serve();

  const Task task_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> is_released_;
  int done_ = 0;
  absl::Status status_;
  std::thread thread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_ORDERED_TASKS_H_
