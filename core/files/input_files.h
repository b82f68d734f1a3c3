#ifndef LOCKSTEP_CORE_FILES_INPUT_FILES_H_
#define LOCKSTEP_CORE_FILES_INPUT_FILES_H_

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/file.h"
#include "core/files/input_file.h"
#include "core/files/scratch_file.h"

namespace lockstep {

template <typename T>
std::string_view BytesOf(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <typename T>
std::span<const T> ValuesIn(const Mapping& file) {
  return {reinterpret_cast<const T*>(file.data()), file.bytes().size() / sizeof(T)};
}

// A job's data and weight files, opened once per machine. The launcher opens and checks them, and
// its workers inherit the descriptors, so all of them map the same pages.
class InputFiles {
 public:
  // A gzip file is unpacked into shared memory; any other is mapped as it is.
  absl::StatusOr<InputFile> Open(const std::string& path);
  // Like Open. Of very many files only a gzip file costs a descriptor, and workers open the others
  // by name.
  absl::StatusOr<std::vector<InputFile>> OpenAll(const std::vector<std::string>& paths);

  // Gives the hashes of `pieces` pieces of input that `cache_key` identifies.
  absl::StatusOr<FirstHashes> HashesOf(std::string_view cache_key, size_t pieces);
  // Says whether a read of any of these files has found a change.
  std::shared_ptr<const InputHealth> health() const { return health_; }

  // Maps a file that is computed from the others. `cache_key` must hold all that its bytes depend
  // on, and `write` is called only if the key is new. The file has no name, and lies on disk where
  // it can.
  absl::StatusOr<std::shared_ptr<const Mapping>> Derive(
      std::string_view cache_key, absl::FunctionRef<absl::Status(ByteSink)> write);

  // Makes Open or Derive use another process's descriptor.
  void Adopt(const std::string& path, Fd file) { files_[path] = std::move(file); }

  // The open files by path. A derived file has a made-up name in place of a path.
  const std::map<std::string, Fd>& descriptors() const { return files_; }

 private:
  absl::StatusOr<std::shared_ptr<const Mapping>> Map(const std::string& path, bool holds_open);
  absl::StatusOr<const Fd*> DeriveFile(std::string_view cache_key,
                                       absl::FunctionRef<absl::Status(ByteSink)> write);

  std::map<std::string, Fd> files_;
  std::set<std::string> named_;  // What this process has mapped by name, so others may change it.
  std::shared_ptr<InputHealth> health_ = std::make_shared<InputHealth>();
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_FILES_INPUT_FILES_H_
