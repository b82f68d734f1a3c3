#ifndef LOCKSTEP_CORE_FILES_INPUT_FILES_H_
#define LOCKSTEP_CORE_FILES_INPUT_FILES_H_

#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "core/base/file.h"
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
  absl::StatusOr<std::shared_ptr<const Mapping>> Map(const std::string& path);
  // Like Map, for one of very many files. Only a gzip file costs a descriptor; workers open the
  // others by name.
  absl::StatusOr<std::shared_ptr<const Mapping>> MapOneOfMany(const std::string& path);

  // Maps a file that is computed from the others. `cache_key` must hold all that its bytes depend
  // on, and `write` is called only if the key is new. The file has no name, and lies on disk where
  // it can.
  absl::StatusOr<std::shared_ptr<const Mapping>> Derive(
      std::string_view cache_key, absl::FunctionRef<absl::Status(ByteSink)> write);

  // Makes Map or Derive use another process's descriptor.
  void Adopt(const std::string& path, Fd file) { files_[path] = std::move(file); }

  // The open files by path. A derived file has a made-up name in place of a path.
  const std::map<std::string, Fd>& descriptors() const { return files_; }

 private:
  std::map<std::string, Fd> files_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_FILES_INPUT_FILES_H_
