#include "core/files/input_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>

#include "core/files/guarded_copy.h"

namespace lockstep {

absl::Status InputFile::Read(size_t offset, size_t bytes, ByteSink use) const {
  CHECK(offset <= size() && bytes <= size() - offset);
  if (!hashes_) return use(mapping_->bytes().substr(offset, bytes));
  constexpr size_t kPartBytes = 32 << 10;
  alignas(64) std::array<char, kPartBytes + kMaxBlockBytes> copy;
  const size_t within_block = blocks_.block_bytes - 1;
  for (const size_t end = offset + bytes; offset < end; offset += kPartBytes) {
    const size_t part = std::min(kPartBytes, end - offset);
    const size_t from = offset & ~within_block;
    const size_t to = std::min((offset + part + within_block) & ~within_block, size());
    LS_TRY(CopyBlocks(from, std::span(copy).first(to - from)));
    LS_TRY(use({copy.data() + (offset - from), part}));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::ReadHead(size_t bytes) const {
  bytes = std::min(bytes, size());
  std::string head;
  head.reserve(bytes);
  LS_TRY(Read(0, bytes, [&](std::string_view part) {
    head += part;
    return absl::OkStatus();
  }));
  return head;
}

absl::Status InputFile::CheckUnchanged() const {
  return Read(0, size(), [](std::string_view) { return absl::OkStatus(); });
}

// The hashes decide, so any source will do. The name helps where a file has been replaced by an
// equal one and the mapped one is lost, as happens on NFS.
absl::Status InputFile::CopyBlocks(size_t offset, std::span<char> out) const {
  LS_TRY(hashes_->status());
  if (CopyFromMapping(offset, out)) return absl::OkStatus();
  return hashes_->Retry(path_,
                        [&] { return CopyFromPath(offset, out) || CopyFromMapping(offset, out); });
}

bool InputFile::CopyFromMapping(size_t offset, std::span<char> out) const {
  return mapping_ != nullptr && offset + out.size() <= mapping_->bytes().size() &&
         GuardedCopy({mapping_->data() + offset, out.size()}, out.data()) &&
         AreFirstBlocks(offset, out);
}

bool InputFile::CopyFromPath(size_t offset, std::span<char> out) const {
  const Fd file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return pread(file.get(), out.data(), out.size(), static_cast<off_t>(offset)) == std::ssize(out) &&
         AreFirstBlocks(offset, out);
}

bool InputFile::AreFirstBlocks(size_t offset, std::span<char> copy) const {
  const std::string_view bytes(copy.data(), copy.size());
  size_t piece = blocks_.first_piece + (offset >> std::countr_zero(blocks_.block_bytes));
  for (size_t at = 0; at < bytes.size(); at += blocks_.block_bytes) {
    if (!hashes_->Accepts(piece++, bytes.substr(at, blocks_.block_bytes))) return false;
  }
  return true;
}

absl::StatusOr<std::shared_ptr<const Mapping>> InputFile::CopyToScratch(
    std::span<const InputFile> files) {
  if (files.size() == 1 && !files.front().hashes_) return files.front().mapping_;
  LS_TRY_ASSIGN(const Fd copy, WriteScratchFile([&](ByteSink write) {
                  for (const InputFile& file : files) LS_TRY(file.Read(0, file.size(), write));
                  return absl::OkStatus();
                }));
  for (const InputFile& file : files) LS_TRY(file.CheckUnchanged());
  return Mapping::Create(copy, Mapping::Access::kRead);
}

}  // namespace lockstep
