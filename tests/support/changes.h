// Ways to change a file that a job is reading.

#ifndef LOCKSTEP_TESTS_SUPPORT_CHANGES_H_
#define LOCKSTEP_TESTS_SUPPORT_CHANGES_H_

#include <fcntl.h>

#include <chrono>
#include <filesystem>

#include "core/base/file.h"
#include "tests/support/files.h"

namespace lockstep::test {

// Gives the file the same old time at every call. A reader then does not wait for it to settle.
inline void Backdate(const std::string& path) {
  std::filesystem::last_write_time(path,
                                   std::chrono::file_clock::from_sys(std::chrono::sys_days()));
}

// Writes over the file's start without shortening it, and backdates it.
inline void Overwrite(const std::string& path, std::string_view bytes) {
  Must(WriteAll(Fd(open(path.c_str(), O_WRONLY | O_CLOEXEC)), bytes));
  Backdate(path);
}

// Changes the file's last byte in that way, and returns what the file held.
inline std::string FlipLastByte(const std::string& path) {
  std::string first = ReadText(path);
  std::string changed = first;
  changed.back() ^= 1;
  Overwrite(path, changed);
  return first;
}

inline void Truncate(const std::string& path, size_t bytes) {
  std::filesystem::resize_file(path, bytes);
  Backdate(path);
}

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SUPPORT_CHANGES_H_
