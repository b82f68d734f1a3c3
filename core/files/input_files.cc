#include "core/files/input_files.h"

#include <algorithm>
#include <bit>
#include <filesystem>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/files/gzip.h"

namespace lockstep {
namespace {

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

std::string DerivedName(std::string_view cache_key) {
  return "derived:" + FormatHash(HashBytes(cache_key));
}

// Small blocks keep a read of one row cheap, and large ones keep the hashes of large files small.
uint64_t BlockBytesFor(uint64_t total_bytes) {
  constexpr uint64_t kMinBlockBytes = 256;
  constexpr uint64_t kUsualMostBlocks = 4 << 20;
  return std::clamp<uint64_t>(std::bit_ceil(total_bytes / kUsualMostBlocks), kMinBlockBytes,
                              InputFile::kMaxBlockBytes);
}

// A file whose blocks have no size needs no hashes.
uint64_t PieceAfter(const InputFile::Blocks& blocks) {
  if (blocks.block_bytes == 0) return blocks.first_piece;
  return blocks.first_piece + (blocks.file_bytes + blocks.block_bytes - 1) / blocks.block_bytes;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Mapping>> InputFiles::Map(const std::string& path,
                                                               bool holds_open) {
  if (!files_.contains(path)) {
    LS_TRY_ASSIGN(Fd file, OpenPlainFile(path));
    if (IsGzip(file)) {
      LS_TRY_ASSIGN(file, At(path, UnpackGzip(file)));
    } else {
      named_.insert(path);
      if (!holds_open) return At(path, Mapping::Create(file, Mapping::Access::kRead));
    }
    files_[path] = std::move(file);
  }
  return At(path, Mapping::Create(files_[path], Mapping::Access::kRead));
}

absl::StatusOr<InputFile> InputFiles::Open(const std::string& path) {
  LS_TRY_ASSIGN(std::vector<InputFile> files, OpenAll({path}));
  return std::move(files.front());
}

absl::StatusOr<std::vector<InputFile>> InputFiles::OpenAll(const std::vector<std::string>& paths) {
  constexpr size_t kMaxHeldOpen = 128;
  const std::string key = "blocks of " + absl::StrJoin(paths, "\n");
  const bool is_first_time = !files_.contains(DerivedName(key));
  std::vector<std::shared_ptr<const Mapping>> mappings;
  uint64_t total_bytes = 0;
  for (const std::string& path : paths) {
    const auto mapping = Map(path, paths.size() <= kMaxHeldOpen);
    // Later, a file that has gone is left for its first read to wait for, or to report.
    if (is_first_time || files_.contains(path)) LS_TRY(mapping.status());
    mappings.push_back(mapping.value_or(nullptr));
    if (mapping.ok()) total_bytes += (*mapping)->bytes().size();
  }
  const auto write_blocks = [&](ByteSink write) {
    InputFile::Blocks blocks{};
    for (size_t i = 0; i < paths.size(); ++i) {
      blocks = {mappings[i]->bytes().size(),
                named_.contains(paths[i]) ? BlockBytesFor(total_bytes) : 0, PieceAfter(blocks)};
      LS_TRY(write(BytesOf(std::span(&blocks, 1))));
    }
    return absl::OkStatus();
  };
  LS_TRY_ASSIGN(const auto listed, Derive(key, write_blocks));
  const auto blocks = ValuesIn<InputFile::Blocks>(*listed);
  LS_TRY_ASSIGN(const FirstHashes hashes,
                HashesOf(key, blocks.empty() ? 0 : PieceAfter(blocks.back())));
  std::vector<InputFile> files;
  files.reserve(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) {
    files.push_back(blocks[i].block_bytes == 0
                        ? InputFile(mappings[i])
                        : InputFile(paths[i], mappings[i], blocks[i], hashes));
  }
  return files;
}

absl::StatusOr<FirstHashes> InputFiles::HashesOf(std::string_view cache_key, size_t pieces) {
  // The zeros are written, because filling a hole through a mapping raises SIGBUS on a full disk.
  const auto write_zeros = [&](ByteSink write) {
    const std::vector<uint64_t> zeros(4096);
    for (size_t done = 0; done < pieces; done += zeros.size())
      LS_TRY(write(BytesOf(std::span(zeros).first(std::min(zeros.size(), pieces - done)))));
    return absl::OkStatus();
  };
  LS_TRY_ASSIGN(const Fd* file, DeriveFile(absl::StrCat("hashes of ", cache_key), write_zeros));
  LS_TRY_ASSIGN(auto table, Mapping::Create(*file, Mapping::Access::kReadWrite));
  return FirstHashes(std::move(table), health_);
}

absl::StatusOr<std::shared_ptr<const Mapping>> InputFiles::Derive(
    std::string_view cache_key, absl::FunctionRef<absl::Status(ByteSink)> write) {
  LS_TRY_ASSIGN(const Fd* file, DeriveFile(cache_key, write));
  return Mapping::Create(*file, Mapping::Access::kRead);
}

absl::StatusOr<const Fd*> InputFiles::DeriveFile(std::string_view cache_key,
                                                 absl::FunctionRef<absl::Status(ByteSink)> write) {
  const std::string name = DerivedName(cache_key);
  if (!files_.contains(name)) {
    LS_TRY_ASSIGN(Fd file, WriteScratchFile(write));
    LS_TRY(health_->status());
    files_[name] = std::move(file);
  }
  return &files_[name];
}

}  // namespace lockstep
