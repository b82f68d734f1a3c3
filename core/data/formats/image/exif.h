// Cameras store pixels as the sensor lay, and say in EXIF data which way is up.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_EXIF_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_EXIF_H_

#include <string_view>

#include "core/data/formats/image/image.h"

namespace lockstep {

// EXIF data starts with this in a JPEG file, and may do so in the others.
inline constexpr std::string_view kExifPrefix("Exif\0\0", 6);

// Returns an orientation from 1 to 8. Data that is absent or damaged gives 1, which is upright.
int ReadOrientation(std::string_view exif);

inline bool SwapsAxes(int orientation) { return orientation >= 5; }

Image TurnUpright(Image image, int orientation);
// Returns the margins of the stored image that TurnUpright makes into these.
Margins MarginsAsStored(Margins upright, int orientation);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_EXIF_H_
