#include "core/files/gzip.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/base/resources.h"
#include "core/base/text.h"

namespace lockstep {

bool IsGzip(const Fd& file) {
  std::array<char, 3> magic{};
  // The third byte is the method. It keeps a safetensors header length from passing for gzip.
  return pread(file.get(), magic.data(), magic.size(), 0) == std::ssize(magic) &&
         std::string_view(magic.data(), magic.size()) == "\x1f\x8b\x08";
}

// This uses inflate, because gzread can take a file that lacks its checksum for a whole one. That
// checksum also finds a change during the reading.
absl::StatusOr<Fd> UnpackGzip(const Fd& file) {
  LS_TRY_ASSIGN(Fd unpacked, CreateMemoryFile("lockstep-data"));
  constexpr int kGzipWindowBits = 16 + MAX_WBITS;
  z_stream stream{};
  CHECK_EQ(inflateInit2(&stream, kGzipWindowBits), Z_OK);
  const absl::Cleanup end = [&] { inflateEnd(&stream); };

  const uint64_t limit = AvailableMemory() / 2;
  std::vector<char> block(1 << 20);
  std::vector<char> packed(1 << 16);
  std::string_view rest;  // What has been read and not yet unpacked.
  bool is_after_member = false;
  for (uint64_t total = 0, offset = 0; total <= limit;) {
    if (rest.empty()) {
      const ssize_t count =
          pread(file.get(), packed.data(), packed.size(), static_cast<off_t>(offset));
      if (count < 0) return SystemError("cannot read it");
      if (count == 0 && is_after_member) return unpacked;
      rest = {packed.data(), static_cast<size_t>(count)};
      offset += count;
    }
    if (is_after_member) {  // Zero padding may follow, or another member.
      rest.remove_prefix(std::min(rest.find_first_not_of('\0'), rest.size()));
      if (rest.empty()) continue;
      inflateReset(&stream);
    }
    stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(rest.data()));
    stream.avail_in = rest.size();
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = block.size();
    const int result = inflate(&stream, Z_NO_FLUSH);
    if (result != Z_OK && result != Z_STREAM_END) {
      return Invalid("the gzip file is ", result == Z_BUF_ERROR ? "truncated" : "damaged",
                     "; download or copy it again");
    }
    rest.remove_prefix(rest.size() - stream.avail_in);
    total += block.size() - stream.avail_out;
    LS_TRY(WriteAll(unpacked, {block.data(), block.size() - stream.avail_out}));
    is_after_member = result == Z_STREAM_END;
  }
  return Invalid("it unpacks to more than half the memory (", FormatBytes(limit),
                 "); unpack it with gunzip, and it will be read from disk");
}

}  // namespace lockstep
