#include "core/data/formats/array_pixels.h"

#include <algorithm>
#include <array>
#include <memory>

#include "core/base/random.h"
#include "core/data/column_view.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

class PixelColumn : public ColumnView {
 public:
  PixelColumn(std::shared_ptr<const Column> array, DType dtype, bool is_channels_last,
              const DataRecord& record)
      : ColumnView(std::move(array)),
        shape_(stored().shape()),
        is_channels_last_(is_channels_last) {
    if (is_channels_last) std::rotate(shape_.begin() + 1, shape_.end() - 1, shape_.end());
    stored_channels_ = shape_[1];
    if (!record.images.scales_arrays) return;
    if (stored_channels_ == 1 && record.normalization) {
      shape_[1] = std::ssize(record.normalization->mean);
    }
    white_ = dtype == DType::kU8 ? 255 : 1;
    range_ = {.min = 0,
              .max = white_,
              .explanation =
                  "the model's pixel statistics are for uint8, or for numbers from 0 to 1; save "
                  "the pixels so, or if they are already normalized, set data.normalize: "
                  "{mean: 0, std: 1}"};
  }

  const Shape& shape() const override { return shape_; }

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    const int64_t plane = shape_[2] * shape_[3];
    const int64_t stride = is_channels_last_ ? stored_channels_ : 1;
    std::array<double, 1024> block;
    for (int64_t at = elements.begin; at < elements.end;) {
      const int64_t channel = at / plane % stored_channels_;
      const int64_t first = at % plane * stride + channel * (is_channels_last_ ? 1 : plane);
      const int64_t count =
          std::min({plane - at % plane, elements.end - at, (std::ssize(block) - 1) / stride + 1});
      LS_TRY(stored().Read(sample, {first, first + (count - 1) * stride + 1}, DType::kF64,
                           block.data()));
      WithType(dtype, out, [&]<typename T>(T* values) {
        for (int64_t i = 0; i < count; ++i) {
          values[at - elements.begin + i] = static_cast<T>(block[i * stride] / white_);
        }
      });
      at += count;
    }
    return absl::OkStatus();
  }

  std::optional<Levels> levels() const override {
    std::optional<Levels> levels = stored().levels();
    if (!levels) return std::nullopt;
    for (double& value : levels->values) value /= white_;
    if (!is_channels_last_ && shape_[1] == stored_channels_) return levels;
    levels->read = [this, read = std::move(levels->read)](int64_t sample, uint8_t* out) {
      const auto bytes = std::make_unique_for_overwrite<uint8_t[]>(stored().sample_elements());
      LS_TRY(read(sample, bytes.get()));
      // Either the channels are last, or there is only one.
      const int64_t stride = stored_channels_;
      const int64_t plane = shape_[2] * shape_[3];
      for (int64_t channel = 0; channel < shape_[1]; ++channel) {
        const uint8_t* const first = &bytes[channel % stride];
#pragma GCC unroll 8
        for (int64_t i = 0; i < plane; ++i) *out++ = first[i * stride];
      }
      return absl::OkStatus();
    };
    return levels;
  }

  absl::Status Check(const ValueRule& rule) const override {
    return stored().Check(range_.value_or(rule));
  }
  absl::Status CheckSample(int64_t sample, const ValueRule& rule) const override {
    return stored().CheckSample(sample, range_.value_or(rule));
  }

  uint64_t Fingerprint() const override { return WithLayout(stored().Fingerprint()); }
  uint64_t HashSample(int64_t sample) const override {
    return WithLayout(stored().HashSample(sample));
  }

 private:
  uint64_t WithLayout(uint64_t hash) const { return is_channels_last_ ? Derive(hash, 1) : hash; }

  Shape shape_;
  bool is_channels_last_;
  int64_t stored_channels_ = 0;
  double white_ = 1;
  std::optional<ValueRule> range_;  // What the stored values must be, if they are scaled.
};

}  // namespace

std::shared_ptr<const Column> ViewAsPixels(std::shared_ptr<const Column> stored, DType dtype,
                                           bool is_channels_last, const DataRecord& record) {
  return std::make_shared<PixelColumn>(std::move(stored), dtype, is_channels_last, record);
}

absl::Status CheckChannelAxis(const Column& inputs, const Attrs& settings) {
  constexpr int64_t kMostColours = 4;
  const Shape sample = SampleOf(inputs.shape());
  if (settings.Has("channels_last") || sample.size() != 3 || sample[2] > kMostColours ||
      std::min(sample[0], sample[1]) <= kMostColours) {
    return absl::OkStatus();
  }
  return Invalid(inputs.source(), " would be read as ", sample[0], " channels of ", sample[1],
                 " x ", sample[2],
                 " pixels; set data.train.channels_last to true if its last axis is ",
                 "the colour, and otherwise to false");
}

}  // namespace lockstep
