#include "core/data/augment.h"

#include <algorithm>
#include <span>

#include "core/base/random.h"
#include "core/data/sampler.h"

namespace lockstep {
namespace {

// values[i] becomes values[i + offset], or `fill` where that is outside.
void Shift(std::span<float> values, int64_t offset, float fill) {
  if (offset > 0) {
    std::fill(std::shift_left(values.begin(), values.end(), offset), values.end(), fill);
  } else if (offset < 0) {
    std::fill(values.begin(), std::shift_right(values.begin(), values.end(), -offset), fill);
  }
}

}  // namespace

void Augment(const Dataset& dataset, const DrawPosition& position, float* image) {
  const uint64_t key = Derive(Derive(KeyFor(position.seed, DataDraw::kAugmentation), position.step),
                              position.first_sample);
  const int64_t padding = dataset.augmentation->crop_padding;
  const int64_t down = static_cast<int64_t>(Derive(key, 0) % (2 * padding + 1)) - padding;
  const int64_t right = static_cast<int64_t>(Derive(key, 1) % (2 * padding + 1)) - padding;
  const bool flips = dataset.augmentation->flip && Derive(key, 2) % 2 == 1;

  const Shape& shape = dataset.inputs->shape();
  const int64_t height = shape[2];
  const int64_t width = shape[3];
  for (int64_t channel = 0; channel < shape[1]; ++channel) {
    const auto padding_value =
        static_cast<float>(dataset.padding_value[channel % dataset.padding_value.size()]);
    const std::span plane(image + channel * height * width, height * width);
    Shift(plane, down * width, padding_value);
    for (int64_t y = 0; y < height; ++y) {
      const std::span row = plane.subspan(y * width, width);
      Shift(row, right, padding_value);
      if (flips) std::ranges::reverse(row);
    }
  }
}

}  // namespace lockstep
