#ifndef LOCKSTEP_CORE_FILES_GZIP_H_
#define LOCKSTEP_CORE_FILES_GZIP_H_

#include "core/base/file.h"

namespace lockstep {

// Decides by the file's first bytes, whatever the file is called.
bool IsGzip(const Fd& file);

// Unpacks the file into shared memory. Fails if that would take over half the available memory.
absl::StatusOr<Fd> UnpackGzip(const Fd& file);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_FILES_GZIP_H_
