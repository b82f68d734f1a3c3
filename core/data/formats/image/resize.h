#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_

#include "core/data/formats/image/image.h"
#include "core/data/formats/image/transform.h"

namespace lockstep {

// Scales an image of 1 or 3 channels, with antialiasing, and cuts out the transform's size from its
// middle. This is what torchvision's Resize and CenterCrop do to a Pillow image.
Image ResizeAndCrop(const Image& image, const ImageTransform& transform);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_
