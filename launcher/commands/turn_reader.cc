#include "launcher/commands/turn_reader.h"

#include <poll.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

constexpr size_t kMostMessageBytes = 16 << 20;
// Linux drops what is typed into a line beyond this.
constexpr size_t kTerminalLineBytes = 4095;
// Nobody types this soon after Enter, so what does come was pasted.
constexpr absl::Duration kPasteGap = absl::Milliseconds(20);

std::atomic<bool> ctrl_c_was_pressed = false;

}  // namespace

TurnReader::TurnReader() : is_interactive_(isatty(STDIN_FILENO) != 0) {
  if (is_interactive_) std::signal(SIGINT, [](int) { ctrl_c_was_pressed = true; });
}

bool TurnReader::IsInterrupted() { return ctrl_c_was_pressed; }

// Returns whether more has been read.
absl::StatusOr<bool> TurnReader::ReadWithin(absl::Duration timeout) {
  pollfd watched = {STDIN_FILENO, POLLIN};
  if (has_ended_ || poll(&watched, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout))) <= 0)
    return false;
  std::array<char, 4096> buffer;
  const ssize_t count = read(STDIN_FILENO, buffer.data(), buffer.size());
  if (count < 0) return absl::UnavailableError(SystemError("cannot read standard input").message());
  has_ended_ = count == 0;
  unread_.append(buffer.data(), count);
  return count > 0;
}

// Gives a line without its end. It is CANCELLED by Ctrl-C, which another thread may have taken, so
// the waits are short.
absl::StatusOr<std::string> TurnReader::ReadLine() {
  size_t end = unread_.find('\n');
  while (end == std::string::npos && !has_ended_ && unread_.size() <= kMostMessageBytes) {
    const size_t searched = unread_.size();
    LS_TRY(ReadWithin(absl::Milliseconds(100)).status());
    if (ctrl_c_was_pressed.exchange(false)) return absl::CancelledError();
    end = unread_.find('\n', searched);
  }
  std::string_view line = std::string_view(unread_).substr(0, end);
  const size_t bytes = line.size() + 1;
  if (++lines_ == 1) absl::ConsumePrefix(&line, "\uFEFF");
  std::string result(absl::StripSuffix(line, "\r"));
  unread_.erase(0, bytes);
  return result;
}

// A paste's last line may lack its end, and the terminal shows that only outside its line mode.
absl::StatusOr<bool> TurnReader::IsPasteUnfinished() {
  if (!is_interactive_) return false;
  LS_TRY(ReadWithin(kPasteGap).status());
  termios by_lines{};
  if (unread_.empty() && tcgetattr(STDIN_FILENO, &by_lines) == 0) {
    termios by_bytes = by_lines;
    by_bytes.c_lflag &= ~ICANON;
    tcsetattr(STDIN_FILENO, TCSANOW, &by_bytes);
    const absl::Status status = ReadWithin(absl::ZeroDuration()).status();
    tcsetattr(STDIN_FILENO, TCSANOW, &by_lines);
    LS_TRY(status);
  }
  return !unread_.empty();
}

absl::StatusOr<std::string> TurnReader::ReadMessage() {
  first_line_ = lines_ + 1;
  std::string message;
  bool is_cut = false;
  for (bool goes_on = true; goes_on && message.size() <= kMostMessageBytes;) {
    LS_TRY_ASSIGN(const std::string line, ReadLine());
    is_cut |= is_interactive_ && line.size() >= kTerminalLineBytes;
    message += line;
    LS_TRY_ASSIGN(goes_on, IsPasteUnfinished());
    if (!goes_on && line.ends_with('\\') && !has_ended_) {
      message.pop_back();
      goes_on = true;
      if (is_interactive_) std::cerr << ". ";
    }
    if (goes_on) message += '\n';
  }
  if (absl::StrContains(message, '\0')) return Invalid("the text is not UTF-8; save it as that");
  if (message.size() > kMostMessageBytes)
    return Invalid("the message has more than ", FormatBytes(kMostMessageBytes), "; shorten it");
  if (!is_cut) return message;
  return Invalid("the terminal takes only ", FormatCount(kTerminalLineBytes),
                 " bytes in a line; break the line, or pipe the message in");
}

absl::StatusOr<std::optional<std::string>> TurnReader::Next() {
  while (!has_ended_ || !unread_.empty()) {
    ctrl_c_was_pressed = false;
    if (is_interactive_) std::cerr << "\n> ";
    const absl::StatusOr<std::string> message = ReadMessage();
    if (absl::IsCancelled(message.status())) {
      unread_.clear();
      std::cerr << "\nCtrl-D leaves.\n";
      continue;
    }
    LS_TRY(message.status());
    if (!absl::StripAsciiWhitespace(*message).empty()) return *message;
  }
  if (is_interactive_) std::cerr << "\n";
  return std::nullopt;
}

}  // namespace lockstep
