#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_

#include "core/data/formats/image/image.h"

namespace lockstep {

// Scales an image of 1 or 3 channels until it just covers the size, and cuts out the middle. For a
// square this is torchvision's Resize and CenterCrop on a Pillow image: bilinear, with
// antialiasing.
Image ResizeAndCrop(const Image& image, int64_t height, int64_t width);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_
