#ifndef LOCKSTEP_CORE_COLLECTIVE_FIRST_ERROR_H_
#define LOCKSTEP_CORE_COLLECTIVE_FIRST_ERROR_H_

#include <atomic>
#include <mutex>

#include "absl/status/status.h"

namespace lockstep {

// Holds a communicator's first error, which all its later calls return. It is thread-safe, and
// takes no lock while there is no error.
class FirstError {
 public:
  // Records `error` and returns the first error, which may be an earlier one. If `error` is the
  // first, this calls `tell_peers`, which must not call Keep. An OK `error` changes nothing.
  template <typename Function>
  absl::Status Keep(const absl::Status& error, Function tell_peers) {
    if (error.ok()) return status();
    const std::lock_guard lock(mutex_);
    if (!is_set_) {
      error_ = error;
      is_set_ = true;
      tell_peers();
    }
    return error_;
  }

  absl::Status status() const { return is_set_ ? error_ : absl::OkStatus(); }

 private:
  std::mutex mutex_;
  std::atomic<bool> is_set_ = false;
  absl::Status error_;  // Written once, before is_set_.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_FIRST_ERROR_H_
