#include "core/data/input_files.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/base/hash.h"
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

// With inflate rather than gzread, which can take a file that lacks its checksum for a whole one.
absl::StatusOr<Fd> Unpack(const Fd& file) {
  LS_TRY_ASSIGN(const auto mapping, Mapping::Create(file, Mapping::Access::kRead));
  LS_TRY_ASSIGN(Fd unpacked, CreateMemoryFile("lockstep-data"));
  constexpr int kGzipWindowBits = 16 + MAX_WBITS;
  z_stream stream{};
  CHECK_EQ(inflateInit2(&stream, kGzipWindowBits), Z_OK);
  const absl::Cleanup end = [&] { inflateEnd(&stream); };

  const uint64_t limit = AvailableMemory() / 2;
  std::vector<char> block(1 << 20);
  std::string_view rest = mapping->bytes();
  for (uint64_t total = 0; total <= limit;) {
    const size_t offered = std::min(rest.size(), block.size());
    stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(rest.data()));
    stream.avail_in = offered;
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = block.size();
    const int result = inflate(&stream, Z_NO_FLUSH);
    if (result != Z_OK && result != Z_STREAM_END) {
      return Invalid("the gzip file is ", result == Z_BUF_ERROR ? "truncated" : "damaged",
                     "; download or copy it again");
    }
    rest.remove_prefix(offered - stream.avail_in);
    total += block.size() - stream.avail_out;
    LS_TRY(WriteAll(unpacked, {block.data(), block.size() - stream.avail_out}));
    if (result != Z_STREAM_END) continue;
    // Zero padding may follow, or another member.
    if (rest.find_first_not_of('\0') == std::string_view::npos) return unpacked;
    inflateReset(&stream);
  }
  return Invalid("it unpacks to more than half the memory (", FormatBytes(limit),
                 "); unpack it with gunzip, and it will be read from disk");
}

absl::StatusOr<Fd> OpenPlainFile(const std::string& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path, ignored);
  if (status.type() == std::filesystem::file_type::not_found) {
    return Invalid(path, " does not exist; relative paths start at the current directory");
  }
  if (std::filesystem::is_other(status)) {
    return Invalid(path, " is a pipe or a device; save the data to a file");
  }
  return OpenForReading(path);
}

absl::StatusOr<Fd> OpenUnpacked(const std::string& path) {
  LS_TRY_ASSIGN(Fd file, OpenPlainFile(path));
  if (!IsGzip(file)) return file;
  return At(path, Unpack(file));
}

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
    buffer += bytes;
    return buffer.size() < kBufferBytes ? absl::OkStatus() : flush();
  }));
  LS_TRY(flush());
  return file;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Mapping>> InputFiles::Map(const std::string& path) {
  if (!files_.contains(path)) {
    LS_TRY_ASSIGN(Fd file, OpenUnpacked(path));
    files_[path] = std::move(file);
  }
  return At(path, Mapping::Create(files_[path], Mapping::Access::kRead));
}

absl::StatusOr<std::shared_ptr<const Mapping>> InputFiles::MapOneOfMany(const std::string& path) {
  if (files_.contains(path)) return Map(path);
  LS_TRY_ASSIGN(const Fd file, OpenPlainFile(path));
  if (IsGzip(file)) return Map(path);
  return At(path, Mapping::Create(file, Mapping::Access::kRead));
}

absl::StatusOr<std::shared_ptr<const Mapping>> InputFiles::Derive(
    std::string_view recipe, absl::FunctionRef<absl::Status(ByteSink)> write) {
  const std::string name = "derived:" + FormatHash(HashBytes(recipe));
  if (!files_.contains(name)) {
    LS_TRY_ASSIGN(Fd file, WriteScratchFile(write));
    files_[name] = std::move(file);
  }
  return Map(name);
}

}  // namespace lockstep
