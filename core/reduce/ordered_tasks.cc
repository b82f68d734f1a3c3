#include "core/reduce/ordered_tasks.h"

namespace lockstep {

OrderedTasks::OrderedTasks(int count, bool has_thread, Task task)
    : task_(std::move(task)), is_released_(count) {
  if (has_thread) thread_ = std::thread(&OrderedTasks::Serve, this);
}

OrderedTasks::~OrderedTasks() {
  {
    const std::lock_guard lock(mutex_);
    status_.Update(absl::CancelledError());
  }
  changed_.notify_all();
  if (has_thread()) thread_.join();
}

void OrderedTasks::Release(int index) {
  {
    const std::lock_guard lock(mutex_);
    is_released_[index] = true;
  }
  changed_.notify_all();
}

absl::Status OrderedTasks::AwaitFirst(int count) {
  std::unique_lock lock(mutex_);
  for (int index = done_; index < count; ++index) CHECK(is_released_[index]) << "task " << index;
  while (done_ < count && status_.ok()) has_thread() ? changed_.wait(lock) : DoNext(lock);
  return status_;
}

absl::Status OrderedTasks::Finish() {
  LS_TRY(AwaitFirst(static_cast<int>(is_released_.size())));
  const std::lock_guard lock(mutex_);
  is_released_.assign(is_released_.size(), false);
  done_ = 0;
  return absl::OkStatus();
}

void OrderedTasks::DoNext(std::unique_lock<std::mutex>& lock) {
  const int index = done_;
  lock.unlock();
  const absl::Status status = task_(index);
  lock.lock();
  status_.Update(status);
  ++done_;
  changed_.notify_all();
}

void OrderedTasks::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] {
      return !status_.ok() || (done_ < std::ssize(is_released_) && is_released_[done_]);
    });
    if (!status_.ok()) return;
    DoNext(lock);
  }
}

}  // namespace lockstep
