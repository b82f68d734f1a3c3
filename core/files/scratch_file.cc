#include "core/files/scratch_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>

namespace lockstep {
namespace {

// /var/tmp comes before /tmp, which is often kept in memory.
absl::StatusOr<Fd> CreateScratchFile(std::string& place) {
  const char* chosen = std::getenv("TMPDIR");
  for (const char* folder : {chosen != nullptr ? chosen : "", "/var/tmp", "/tmp"}) {
    if (*folder == '\0') continue;
    place = folder;
    Fd file(open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
    if (file.valid()) return file;
    std::string name = place + "/lockstep-XXXXXX";  // Not every file system has O_TMPFILE.
    file = Fd(mkostemp(name.data(), O_CLOEXEC));
    if (!file.valid()) continue;
    unlink(name.c_str());
    return file;
  }
  place = "memory";
  return CreateMemoryFile("lockstep-data");
}

}  // namespace

absl::StatusOr<Fd> WriteScratchFile(absl::FunctionRef<absl::Status(ByteSink)> write) {
  constexpr size_t kBufferBytes = 128 << 10;
  std::string place;
  LS_TRY_ASSIGN(Fd file, CreateScratchFile(place));
  std::string buffer;
  const auto flush = [&] {
    const absl::Status status = WriteAll(file, buffer);
    buffer.clear();
    if (status.ok()) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("the data's scratch file in ", place, ": ",
                                               status.message(),
                                               "; set TMPDIR to a folder with more room"));
  };
  LS_TRY(write([&](std::string_view bytes) {
    for (; !bytes.empty(); bytes.remove_prefix(std::min(bytes.size(), kBufferBytes))) {
      buffer += bytes.substr(0, kBufferBytes);
      if (buffer.size() >= kBufferBytes) LS_TRY(flush());
    }
    return absl::OkStatus();
  }));
  LS_TRY(flush());
  return file;
}

}  // namespace lockstep
