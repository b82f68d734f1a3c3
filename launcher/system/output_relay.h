// Keeps standard output and standard error from holding a job up. A write to a pipe, a socket or a
// terminal blocks while nobody reads, so each such stream goes through a relay: a small process
// that always takes what is written, and passes it on as fast as the reader allows. The relay
// stands behind the descriptor, so it also serves libraries and children, and it outlasts a crash.

#ifndef LOCKSTEP_LAUNCHER_SYSTEM_OUTPUT_RELAY_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_OUTPUT_RELAY_H_

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include "core/base/status.h"

namespace lockstep {

// Starts the relays. This process must have no other threads.
absl::Status RelayStandardStreams();

// Ends the relay of STDOUT_FILENO or STDERR_FILENO, if there is one, and waits briefly while its
// reader takes the rest. A relay that still holds output stays until that is read or the reader
// goes. Returns false, with errno set, if output was lost because the stream is broken. It is safe
// to call in a signal handler.
bool FinishRelay(int stream);

// Returns a descriptor of the standard error that this process was given, which may be a terminal.
int OriginalStandardError();

// The output that a relay holds. Beyond its capacity the oldest lines give way to a note that
// counts them, so a reader who comes back finds the latest lines and the result.
class Backlog {
 public:
  explicit Backlog(size_t capacity) : capacity_(capacity) {}

  bool empty() const { return next_.empty() && queue_.empty() && dropped_lines_ == 0; }
  void Add(std::string_view bytes);

  // Returns what to write next: at most PIPE_BUF bytes, and whole lines where possible, so that the
  // lines of processes that share a pipe do not mix.
  std::string_view Next();
  void MarkWritten(size_t bytes) { next_.erase(0, bytes); }

 private:
  const size_t capacity_;
  std::string next_;  // It has left the queue, and is never dropped.
  bool is_inside_line_ = false;
  int64_t dropped_lines_ = 0;  // Between `next_` and the queue.
  std::deque<char> queue_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_OUTPUT_RELAY_H_
