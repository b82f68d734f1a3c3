// Targets from a folder of masks, whose palette indices or grey levels are the pixels' classes.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_MASKS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_MASKS_H_

#include "core/data/formats/format.h"
#include "core/data/formats/image/image_files.h"

namespace lockstep {

// Gives `dataset` the masks of `images` as its targets, scaled and cropped as `transform` does the
// images. `has_all_images` is false if the job has left some out, whose masks are then not needed.
absl::Status AttachMasks(const FormatContext& context, const ImageFiles& images,
                         bool has_all_images, const ImageTransform& transform, Dataset& dataset);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_MASKS_H_
