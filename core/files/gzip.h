#ifndef LOCKSTEP_CORE_FILES_GZIP_H_
#define LOCKSTEP_CORE_FILES_GZIP_H_

#include "core/base/file.h"

namespace lockstep {

// By its first bytes, whatever it is called.
bool IsGzip(const Fd& file);

// Into shared memory, of which it takes at most half.
absl::StatusOr<Fd> UnpackGzip(const Fd& file);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_FILES_GZIP_H_
