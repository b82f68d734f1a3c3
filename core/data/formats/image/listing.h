// Finds the classes and the images of a folder. Hidden names, and what archivers and file servers
// leave behind, are passed over.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_LISTING_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_LISTING_H_

#include <filesystem>

#include "core/base/attrs.h"
#include "core/files/input_files.h"

namespace lockstep {

// Returns the names of the folders in `root`, sorted by their bytes.
absl::StatusOr<Strings> ListClasses(const std::filesystem::path& root);

// Gives the sink the path from `root` of each image at any depth, in sorted order. If there are
// classes, only their folders count, and each must have an image. Only files with one of the
// `extensions` are listed. If there are none, every image is, and one that cannot be read is
// refused.
absl::Status ListImages(const std::filesystem::path& root, bool has_classes,
                        const Strings& extensions, Strings& notes, ByteSink add);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_LISTING_H_
