#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_FILES_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_FILES_H_

#include <filesystem>
#include <string>

#include "core/data/formats/image/decode.h"
#include "core/data/formats/string_list.h"

namespace lockstep {

// A file for each sample. A read fails if the file has changed since the job's first.
struct ImageFiles {
  std::filesystem::path root;
  StringList names;    // Paths from the root.
  FirstHashes hashes;  // Of each file.

  std::string PathOf(int64_t sample) const { return root / names[sample]; }
  absl::StatusOr<std::string> Read(int64_t sample) const {
    return hashes.ReadWhole(sample, PathOf(sample), kMaxImageFileBytes);
  }
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_FILES_H_
