#include "core/files/input_files.h"

#include <filesystem>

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

absl::StatusOr<Fd> OpenUnpacked(const std::string& path) {
  LS_TRY_ASSIGN(Fd file, OpenPlainFile(path));
  if (!IsGzip(file)) return file;
  return At(path, UnpackGzip(file));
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
    std::string_view cache_key, absl::FunctionRef<absl::Status(ByteSink)> write) {
  const std::string name = "derived:" + FormatHash(HashBytes(cache_key));
  if (!files_.contains(name)) {
    LS_TRY_ASSIGN(Fd file, WriteScratchFile(write));
    files_[name] = std::move(file);
  }
  return Map(name);
}

}  // namespace lockstep
