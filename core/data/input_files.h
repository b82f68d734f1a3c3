#ifndef LOCKSTEP_CORE_DATA_INPUT_FILES_H_
#define LOCKSTEP_CORE_DATA_INPUT_FILES_H_

#include <map>
#include <memory>
#include <string>

#include "core/base/file.h"

namespace lockstep {

// A job's data and weight files, opened once per machine. The launcher opens and checks them, and
// its workers inherit the descriptors, so all of them map the same pages.
class InputFiles {
 public:
  // A gzip file is unpacked into shared memory; any other is mapped as it is.
  absl::StatusOr<std::shared_ptr<const Mapping>> Map(const std::string& path);

  // Makes Map use another process's descriptor for `path`.
  void Adopt(const std::string& path, Fd file) { files_[path] = std::move(file); }

  const std::map<std::string, Fd>& descriptors() const { return files_; }

 private:
  std::map<std::string, Fd> files_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_INPUT_FILES_H_
