#include "core/data/array_crops.h"

#include <algorithm>
#include <type_traits>
#include <vector>

namespace lockstep {
namespace {

// The two stored pixels along one axis between which a pixel of the result lies.
struct Neighbours {
  int64_t first;
  int64_t second;
  float weight;  // Of the second.
};

Neighbours NeighboursOf(int64_t pixel, Range source, int64_t size) {
  // The pixel's centre lies place / (2 * size) after the centre of the source's first pixel.
  const int64_t place = std::max<int64_t>((2 * pixel + 1) * source.size() - size, 0);
  const int64_t first = source.begin + place / (2 * size);
  return {first, std::min(first + 1, source.end - 1),
          static_cast<float>(place % (2 * size)) / (2 * size)};
}

// A crop never shrinks, so it needs no antialiasing.
template <typename T>
void EnlargeCrop(const Box& box, int64_t height, int64_t width, std::span<const T> whole, T* out) {
  thread_local std::vector<Neighbours> columns;
  columns.resize(width);
  for (int64_t x = 0; x < width; ++x) columns[x] = NeighboursOf(x, box.columns, width);
  const auto blend = [](auto a, auto b, float weight) {
    if constexpr (std::is_same_v<T, int32_t>) {
      return weight < 0.5F ? a : b;
    } else {
      return a + (b - a) * weight;
    }
  };
  for (size_t plane = 0; plane < whole.size(); plane += height * width) {
    for (int64_t y = 0; y < height; ++y) {
      const Neighbours rows = NeighboursOf(y, box.rows, height);
      const T* const upper = &whole[plane + rows.first * width];
      const T* const lower = &whole[plane + rows.second * width];
      for (const auto& [left, right, weight] : columns) {
        const auto value = blend(blend(upper[left], upper[right], weight),
                                 blend(lower[left], lower[right], weight), rows.weight);
        if constexpr (std::is_same_v<T, uint8_t>) {
          *out++ = static_cast<T>(value + 0.5F);  // NOLINT(bugprone-incorrect-roundings): >= 0.
        } else {
          *out++ = value;
        }
      }
    }
  }
}

class ArrayCrops {
 public:
  ArrayCrops(std::shared_ptr<const Column> column, Role role)
      : column_(std::move(column)),
        levels_(role == Role::kInputs ? column_->levels() : std::nullopt),
        elements_(column_->sample_elements()),
        height_(column_->shape().end()[-2]),
        width_(column_->shape().back()) {}

  absl::Status operator()(int64_t sample, ChooseBox choose, DType dtype, void* out) const {
    const Box box = choose(height_, width_);
    if (dtype == DType::kU8) return Crop(sample, box, dtype, static_cast<uint8_t*>(out));
    if (dtype == DType::kI32) return Crop(sample, box, dtype, static_cast<int32_t*>(out));
    auto* const values = static_cast<float*>(out);
    if (!levels_) return Crop(sample, box, dtype, values);
    thread_local std::vector<uint8_t> bytes;
    bytes.resize(elements_);
    LS_TRY(Crop(sample, box, DType::kU8, bytes.data()));
    const int64_t run = elements_ / levels_->groups();
    for (int64_t i = 0; i < elements_; ++i)
      values[i] = static_cast<float>(levels_->values[i / run * Levels::kCount + bytes[i]]);
    return absl::OkStatus();
  }

 private:
  template <typename T>
  absl::Status Crop(int64_t sample, const Box& box, DType dtype, T* out) const {
    thread_local std::vector<T> whole;
    whole.resize(elements_);
    if constexpr (std::is_same_v<T, uint8_t>) {
      LS_TRY(levels_->read(sample, whole.data()));
    } else {
      LS_TRY(column_->Read(sample, {0, elements_}, dtype, whole.data()));
    }
    EnlargeCrop<T>(box, height_, width_, whole, out);
    return absl::OkStatus();
  }

  std::shared_ptr<const Column> column_;
  std::optional<Levels> levels_;
  int64_t elements_;
  int64_t height_;
  int64_t width_;
};

}  // namespace

ReadCrop CropsOfArray(std::shared_ptr<const Column> column, Role role) {
  return ArrayCrops(std::move(column), role);
}

}  // namespace lockstep
