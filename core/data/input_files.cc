#include "core/data/input_files.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <filesystem>
#include <vector>

#include "core/base/resources.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

bool IsGzip(const Fd& file) {
  std::array<char, 3> magic{};
  // The third byte is the method. It keeps a safetensors header length from passing for gzip.
  return pread(file.get(), magic.data(), magic.size(), 0) == std::ssize(magic) &&
         std::string_view(magic.data(), magic.size()) == "\x1f\x8b\x08";
}

absl::StatusOr<Fd> Unpack(const Fd& file) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> source(
      gzdopen(fcntl(file.get(), F_DUPFD_CLOEXEC, 0), "rb"), gzclose);
  if (source == nullptr) return SystemError("cannot unpack it");
  std::vector<char> block(1 << 20);
  gzbuffer(source.get(), block.size() / 4);
  LS_TRY_ASSIGN(Fd unpacked, CreateMemoryFile("lockstep-data"));
  const uint64_t limit = AvailableMemory() / 2;
  uint64_t total = 0;
  for (int count; (count = gzread(source.get(), block.data(), block.size())) > 0;) {
    total += count;
    if (total > limit) {
      return Invalid("it unpacks to more than half the memory (", FormatBytes(limit),
                     "); unpack it with gunzip, and it will be read from disk");
    }
    LS_TRY(WriteAll(unpacked, {block.data(), static_cast<size_t>(count)}));
  }
  int error = Z_OK;
  gzerror(source.get(), &error);
  if (error == Z_OK) return unpacked;
  return Invalid("the gzip file is ", error == Z_BUF_ERROR ? "truncated" : "damaged",
                 "; download or copy it again");
}

absl::StatusOr<Fd> OpenUnpacked(const std::string& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path, ignored);
  if (status.type() == std::filesystem::file_type::not_found) {
    return Invalid(path, " does not exist; relative paths start at the current directory");
  }
  if (std::filesystem::is_other(status)) {
    return Invalid(path, " is a pipe or a device; save the data to a file");
  }
  LS_TRY_ASSIGN(Fd file, OpenForReading(path));
  if (!IsGzip(file)) return file;
  return At(path, Unpack(file));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Mapping>> InputFiles::Map(const std::string& path) {
  if (!files_.contains(path)) {
    LS_TRY_ASSIGN(Fd file, OpenUnpacked(path));
    files_[path] = std::move(file);
  }
  return At(path, Mapping::Create(files_[path], Mapping::Access::kRead));
}

}  // namespace lockstep
