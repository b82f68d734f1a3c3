#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_

#include "core/data/dataset.h"
#include "core/data/formats/image/image.h"
#include "core/data/formats/image/transform.h"

namespace lockstep {

// Returns the margins of an image of this size that ResizeAndCrop does not read.
Margins UnusedMargins(int64_t height, int64_t width, const ImageTransform& transform);

// Scales an image with antialiasing, and cuts out the transform's size from its middle. This is
// what torchvision's Resize and CenterCrop do to a Pillow image. `image` lacks the margins
// `left_out`, which must be unused.
Planes ResizeAndCrop(const Image& image, Margins left_out, const ImageTransform& transform);

Margins MarginsAround(const Box& box, int64_t height, int64_t width);

// Cuts out `box` and scales it to the transform's size, as torchvision's resized_crop does to a
// Pillow image. `image` lacks the margins `left_out`, which must lie outside the box.
Planes CropAndResize(const Image& image, Margins left_out, const Box& box,
                     const ImageTransform& transform);

// For each row and each column of a result, the one of the image that its centre lies in.
struct NearestPixels {
  Ints rows;
  Ints columns;
};
// These have the geometry of ResizeAndCrop and of CropAndResize.
NearestPixels NearestInMiddle(int64_t height, int64_t width, const ImageTransform& transform);
NearestPixels NearestInBox(const Box& box, const ImageTransform& transform);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_RESIZE_H_
