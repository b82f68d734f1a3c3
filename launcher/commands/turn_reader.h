#ifndef LOCKSTEP_LAUNCHER_COMMANDS_TURN_READER_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_TURN_READER_H_

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "core/base/status.h"

namespace lockstep {

// Reads a user's messages from standard input. A message is a line that is not blank, and goes on
// in the next if it ends with a backslash.
//
// On a terminal, the reader prints a prompt, and lines that are pasted together are one message.
// Ctrl-C then no longer ends the process: it drops a message that is being typed, and is otherwise
// remembered until the next one.
class TurnReader {
 public:
  TurnReader();

  bool is_interactive() const { return is_interactive_; }
  // The number of the line on which the last message began.
  int64_t line() const { return first_line_; }

  // Gives nullopt at the end of the input. A message that cannot be used is INVALID_ARGUMENT.
  absl::StatusOr<std::optional<std::string>> Next();

  // Whether Ctrl-C has been pressed since the last message was read.
  static bool IsInterrupted();

 private:
  absl::StatusOr<bool> ReadWithin(absl::Duration timeout);
  absl::StatusOr<std::string> ReadLine();
  absl::StatusOr<bool> IsPasteUnfinished();
  absl::StatusOr<std::string> ReadMessage();

  bool is_interactive_;
  std::string unread_;
  bool has_ended_ = false;
  int64_t lines_ = 0;
  int64_t first_line_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_TURN_READER_H_
