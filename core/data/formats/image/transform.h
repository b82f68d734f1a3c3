#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_TRANSFORM_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_TRANSFORM_H_

#include <cstdint>
#include <optional>

namespace lockstep {

// All that decides how an image file becomes a model's input.
struct ImageTransform {
  enum class Alpha { kDrop, kOnWhite, kOnBlack };

  int64_t channels = 3;
  int64_t height = 1;
  int64_t width = 1;
  Alpha alpha = Alpha::kDrop;
  bool cuts_to_8_bits = false;  // Whether a 16-bit PNG file keeps only its high bytes.
  // For a mask: whether a palette's indices, and grey levels of few bits, stay as they are stored.
  bool keeps_indices = false;

  // As in timm, the image is scaled to cover the size divided by crop_pct, and its middle is kept.
  std::optional<double> crop_pct;
  bool squashes = false;  // Whether each axis is scaled on its own.
  bool is_bicubic = false;
  // Whether the crop's offset is rounded down, as in transformers, or to even, as in torchvision.
  bool rounds_down = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_TRANSFORM_H_
