#include "launcher/system/printable.h"

#include <unistd.h>
#include <utf8proc.h>

#include <bit>
#include <iostream>
#include <mutex>

#include "absl/log/globals.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace lockstep {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

bool IsWideControl(int32_t code) {
  return (code >= 0x7f && code <= 0x9f) || (code >= 0x202a && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

// Returns how many bytes at the end of `text` begin a UTF-8 character without finishing it.
size_t UnfinishedBytes(std::string_view text) {
  for (size_t count = 1; count <= std::min<size_t>(text.size(), 3); ++count) {
    const size_t leading_ones = std::countl_one(static_cast<uint8_t>(text[text.size() - count]));
    if (leading_ones != 1) return leading_ones > count ? count : 0;
  }
  return 0;
}

// Passes printable text on to a standard stream's own buffer. It is thread-safe, as that one is.
class EscapingBuffer : public std::streambuf {
 public:
  // With `survives_errors`, a failed write does not end the stream: a full disk may get room again.
  EscapingBuffer(std::streambuf* target, bool survives_errors)
      : target_(target), survives_errors_(survives_errors) {}

  std::streambuf* target() const { return target_; }

  // The codes go out in one write with the next text, so that a redrawn line does not flicker.
  void PrefixNextText(std::string_view codes) {
    const std::lock_guard lock(mutex_);
    prefix_ = codes;
  }

 private:
  std::streamsize xsputn(const char* text, std::streamsize size) override {
    const std::lock_guard lock(mutex_);
    unfinished_.append(text, size);
    const size_t whole = unfinished_.size() - UnfinishedBytes(unfinished_);
    const std::string shown =
        std::exchange(prefix_, "") + Printable(std::string_view(unfinished_).substr(0, whole));
    unfinished_.erase(0, whole);
    const bool is_written = target_->sputn(shown.data(), std::ssize(shown)) == std::ssize(shown);
    return is_written || survives_errors_ ? size : 0;
  }

  int_type overflow(int_type letter) override {
    if (letter == traits_type::eof()) return traits_type::not_eof(letter);
    const char byte = traits_type::to_char_type(letter);
    return xsputn(&byte, 1) == 1 ? letter : traits_type::eof();
  }

  int sync() override { return target_->pubsync() == 0 || survives_errors_ ? 0 : -1; }

  std::streambuf* const target_;
  const bool survives_errors_;
  std::mutex mutex_;
  std::string prefix_;
  std::string unfinished_;  // A generated character may come one byte at a time.
};

// Takes the place of Abseil's own writing to standard error.
class EscapingLogSink : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    // A fatal entry comes twice, the second time with a stack trace.
    const std::string_view trace = entry.stacktrace();
    std::cerr << (trace.empty() ? entry.text_message_with_prefix_and_newline() : trace);
  }
};

}  // namespace

std::string Printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    int32_t code = 0;
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    const size_t size = std::max<ptrdiff_t>(utf8proc_iterate(bytes, std::ssize(text), &code), 1);
    if (code < ' ' && code != '\t' && code != '\n') {  // The code is -1 if the text is not UTF-8.
      absl::StrAppendFormat(&shown, "\\x%02x", bytes[0]);
    } else if (IsWideControl(code)) {
      absl::StrAppendFormat(&shown, "\\u%04x", code);
    } else {
      shown += text.substr(0, size);
    }
    text.remove_prefix(size);
  }
  return shown;
}

std::string OneLine(std::string_view text) { return absl::StrReplaceAll(text, {{"\n", "\\n"}}); }

void EscapeStandardStreams() {
  // These are never destroyed, since the streams are in use until the process has ended.
  static auto& output = *new EscapingBuffer(std::cout.rdbuf(), /*survives_errors=*/false);
  static auto& errors = *new EscapingBuffer(std::cerr.rdbuf(), /*survives_errors=*/true);
  static auto& log = *new EscapingLogSink;
  std::cout.rdbuf(&output);
  std::cerr.rdbuf(&errors);
  absl::AddLogSink(&log);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
}

void KeepStandardOutputExact() {
  const auto* escaping = dynamic_cast<EscapingBuffer*>(std::cout.rdbuf());
  if (escaping != nullptr && isatty(STDOUT_FILENO) == 0) std::cout.rdbuf(escaping->target());
}

std::ostream& EraseLine(std::ostream& out) {
  auto* escaping = dynamic_cast<EscapingBuffer*>(out.rdbuf());
  if (escaping == nullptr) return out << kEraseLine;
  escaping->PrefixNextText(kEraseLine);
  return out;
}

}  // namespace lockstep
