#ifndef LOCKSTEP_LAUNCHER_CLUSTER_COMPANION_H_
#define LOCKSTEP_LAUNCHER_CLUSTER_COMPANION_H_

#include <sys/types.h>

#include <functional>
#include <string>

#include "absl/time/time.h"
#include "core/base/file.h"

namespace lockstep {

// A forked copy of this process that computes one short answer, and then stays alive to hold
// whatever it opened. It blocks all signals, and dies with the thread that created it. That must be
// the process's only thread.
class Companion {
 public:
  // The copy calls `ask` at once, and `leave` when this object is destroyed.
  Companion(const std::function<std::string()>& ask, const std::function<void()>& leave,
            absl::Duration timeout);
  Companion(const Companion&) = delete;
  ~Companion();

  // The answer is empty if the copy did not start, crashed or timed out.
  const std::string& answer() const { return answer_; }

 private:
  pid_t pid_ = -1;
  Fd socket_;
  std::string answer_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_COMPANION_H_
