// Cameras store pixels as the sensor lay, and say in EXIF data which way is up.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_EXIF_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_EXIF_H_

#include <string_view>

#include "core/data/formats/image/image.h"

namespace lockstep {

// Returns the file's EXIF data, which is empty if it has none.
std::string_view FindExifInJpeg(std::string_view file);

// Returns an orientation from 1 to 8. Data that is absent or damaged gives 1, which is upright.
int ReadOrientation(std::string_view exif);

Image TurnUpright(Image image, int orientation);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_EXIF_H_
