#include "core/data/augment.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "core/base/random.h"
#include "core/data/sampler.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

// values[i] becomes values[i + offset], or `fill` where that is outside.
template <typename T>
void Shift(std::span<T> values, int64_t offset, T fill) {
  if (offset > 0) {
    std::fill(std::shift_left(values.begin(), values.end(), offset), values.end(), fill);
  } else if (offset < 0) {
    std::fill(values.begin(), std::shift_right(values.begin(), values.end(), -offset), fill);
  }
}

template <typename T>
void Mirror(std::span<T> row) {
  std::ranges::reverse(row);
}

// Swaps eight bytes at a time.
void Mirror(std::span<uint8_t> row) {
  constexpr size_t kWord = sizeof(uint64_t);
  for (; row.size() >= 2 * kWord; row = row.subspan(kWord, row.size() - 2 * kWord)) {
    uint64_t left = 0;
    uint64_t right = 0;
    std::memcpy(&left, row.data(), kWord);
    std::memcpy(&right, row.last(kWord).data(), kWord);
    left = __builtin_bswap64(left);
    right = __builtin_bswap64(right);
    std::memcpy(row.data(), &right, kWord);
    std::memcpy(row.last(kWord).data(), &left, kWord);
  }
  std::ranges::reverse(row);
}

uint64_t AugmentationKey(const DrawPosition& position) {
  return Derive(Derive(KeyFor(position.seed, DataDraw::kAugmentation), position.step),
                position.first_sample);
}

// `images` holds planes of the inputs' height and width. `fill` has one value, or one per plane.
template <typename T>
void CropAndFlip(const Dataset& dataset, uint64_t key, std::span<const double> fill,
                 std::span<T> images) {
  const int64_t padding = dataset.augmentation->crop_padding;
  const int64_t down = static_cast<int64_t>(Derive(key, 0) % (2 * padding + 1)) - padding;
  const int64_t right = static_cast<int64_t>(Derive(key, 1) % (2 * padding + 1)) - padding;
  const bool flips = dataset.augmentation->flip && Derive(key, 2) % 2 == 1;

  const int64_t height = dataset.inputs->shape()[2];
  const int64_t width = dataset.inputs->shape()[3];
  for (int64_t channel = 0; channel < std::ssize(images) / (height * width); ++channel) {
    const auto padding_value = static_cast<T>(fill[channel % fill.size()]);
    const std::span plane = images.subspan(channel * height * width, height * width);
    Shift(plane, down * width, padding_value);
    for (int64_t y = 0; y < height; ++y) {
      const std::span row = plane.subspan(y * width, width);
      Shift(row, right, padding_value);
      if (flips) Mirror(row);
    }
  }
}

absl::Status ReadResizedCrop(const ResizedCrop& settings, const ReadCrop& read, uint64_t key,
                             int64_t sample, DType dtype, void* out) {
  const auto choose = [&](int64_t height, int64_t width) {
    return DrawResizedCrop(settings, Derive(key, 3), height, width);
  };
  return read(sample, choose, dtype, out);
}

}  // namespace

Box DrawResizedCrop(const ResizedCrop& settings, uint64_t key, int64_t height, int64_t width) {
  constexpr int kAttempts = 10;
  const auto& [scale, ratio] = settings;
  uint64_t draws = 0;
  const auto uniform = [&](double low, double high) {
    return low + (high - low) * ToUnitInterval(Derive(key, draws++));
  };
  const auto place = [&](int64_t size, int64_t whole) {
    const auto begin = static_cast<int64_t>(Derive(key, draws++) % (whole - size + 1));
    return Range{begin, begin + size};
  };
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = static_cast<double>(height * width) * uniform(scale[0], scale[1]);
    const double aspect = std::exp(uniform(std::log(ratio[0]), std::log(ratio[1])));
    const int64_t rows = std::llrint(std::sqrt(area / aspect));
    const int64_t columns = std::llrint(std::sqrt(area * aspect));
    if (rows > 0 && rows <= height && columns > 0 && columns <= width)
      return {place(rows, height), place(columns, width)};
  }
  // The largest part of the middle that has an allowed ratio.
  const auto middle = [](double most, int64_t whole) {
    const int64_t size = std::llrint(std::clamp<double>(most, 1, whole));
    return Range{(whole - size) / 2, (whole - size) / 2 + size};
  };
  return {middle(width / ratio[0], height), middle(height * ratio[1], width)};
}

absl::Status ReadAugmentedInput(const Dataset& dataset, const DrawPosition& position,
                                int64_t sample, const Levels* levels, void* out) {
  const uint64_t key = AugmentationKey(position);
  const int64_t elements = dataset.inputs->sample_elements();
  const std::span bytes(static_cast<uint8_t*>(out), elements);
  if (const std::optional<ResizedCrop>& crop = dataset.augmentation->random_resized_crop) {
    LS_TRY(ReadResizedCrop(*crop, dataset.read_input_crop, key, sample,
                           levels != nullptr ? DType::kU8 : DType::kF32, out));
  } else {
    LS_TRY(levels != nullptr ? levels->read(sample, bytes.data())
                             : dataset.inputs->Read(sample, {0, elements}, DType::kF32, out));
  }
  if (levels != nullptr) {
    CropAndFlip(dataset, key, std::array{0.0}, bytes);
  } else {
    CropAndFlip(dataset, key, dataset.padding_value, std::span(static_cast<float*>(out), elements));
  }
  return absl::OkStatus();
}

bool AugmentsTargets(const Dataset& dataset) {
  return dataset.augmentation && dataset.targets->shape().size() > 2;
}

absl::Status ReadAugmentedTarget(const Dataset& dataset, const DrawPosition& position,
                                 int64_t sample, DType dtype, void* out) {
  const uint64_t key = AugmentationKey(position);
  const int64_t elements = dataset.targets->sample_elements();
  const std::optional<ResizedCrop>& crop = dataset.augmentation->random_resized_crop;
  LS_TRY(crop ? ReadResizedCrop(*crop, dataset.read_target_crop, key, sample, dtype, out)
              : dataset.targets->Read(sample, {0, elements}, dtype, out));
  WithType(dtype, out, [&](auto* values) {
    CropAndFlip(dataset, key, std::array{static_cast<double>(dataset.ignored_target)},
                std::span(values, elements));
  });
  return absl::OkStatus();
}

}  // namespace lockstep
