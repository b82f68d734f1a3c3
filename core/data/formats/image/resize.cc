// Both directions are scaled by mixing whole lines, which suits vectors. For the width, the lines
// are the columns of a stripe of rows, so each stripe is transposed, mixed and transposed back.
// That also parts the channels. There is a rounding after each direction, and the pixels equal
// Pillow's whenever it too scales the width first.

#include "core/data/formats/image/resize.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/data/formats/image/lines.h"

namespace lockstep {
namespace {

double Triangle(double distance) { return std::max(0.0, 1 - distance); }

// Keys' cubic, with a = -0.5.
double Cubic(double distance) {
  if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
  return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * -0.5 : 0;
}

// Scales the `source` pixels of one axis, and keeps the middle `kept` of its `scaled` pixels. The
// filter widens when the image shrinks.
class AxisFilter {
 public:
  AxisFilter(Range source, int64_t scaled, int64_t kept, const ImageTransform& transform)
      : source_(source),
        scaled_(scaled),
        kept_(kept),
        is_bicubic_(transform.is_bicubic),
        step_(static_cast<double>(source.size()) / scaled),
        unit_(std::max(step_, 1.0)),
        skipped_(transform.rounds_down ? std::floor((scaled - kept) / 2.0)
                                       : std::nearbyint((scaled - kept) / 2.0)) {}

  // The source pixels that the result depends on.
  Range used() const {
    return {source_.begin + SourcesOf(0).begin, source_.begin + SourcesOf(kept_ - 1).end};
  }

  Ints FindNearest() const {
    Ints nearest(kept_);
    const auto skipped = static_cast<int64_t>(skipped_);
    for (int64_t i = 0; i < kept_; ++i)
      nearest[i] = source_.begin + (2 * (skipped + i) + 1) * source_.size() / (2 * scaled_);
    return nearest;
  }

  // The taps count the source pixels from the first that is used.
  Taps FindTaps() const {
    const int64_t origin = SourcesOf(0).begin;
    Taps taps;
    std::vector<double> heights;
    for (int64_t i = 0; i < kept_; ++i) {
      const Range sources = SourcesOf(i);
      taps.sources.push_back({sources.begin - origin, sources.end - origin});
      heights.clear();
      for (int64_t source = sources.begin; source < sources.end; ++source) {
        const double distance = std::abs(source + 0.5 - CentreOf(i)) / unit_;
        heights.push_back(is_bicubic_ ? Cubic(distance) : Triangle(distance));
      }
      const double total = std::accumulate(heights.begin(), heights.end(), 0.0);
      for (const double height : heights)
        taps.weights.push_back(std::lround(height / total * (1 << Taps::kFractionBits)));
    }
    return taps;
  }

 private:
  double CentreOf(int64_t pixel) const { return (skipped_ + pixel + 0.5) * step_; }

  Range SourcesOf(int64_t pixel) const {
    const double radius = is_bicubic_ ? 2 * unit_ : unit_;
    return {std::max<int64_t>(0, std::llround(CentreOf(pixel) - radius)),
            std::min<int64_t>(source_.size(), std::llround(CentreOf(pixel) + radius))};
  }

  Range source_;
  int64_t scaled_;
  int64_t kept_;
  bool is_bicubic_;
  double step_;
  double unit_;
  double skipped_;
};

// Returns the height and width that an image is scaled to, before it is cropped.
std::pair<int64_t, int64_t> ScaledSize(int64_t height, int64_t width,
                                       const ImageTransform& transform) {
  const auto least_height = static_cast<int64_t>(transform.height / transform.crop_pct.value_or(1));
  const auto least_width = static_cast<int64_t>(transform.width / transform.crop_pct.value_or(1));
  if (transform.squashes) return {least_height, least_width};
  if (!transform.crop_pct || least_height == least_width) {
    return {std::max(least_height, height * least_width / width),
            std::max(least_width, width * least_height / height)};
  }
  // timm rounds to the nearest pixel when the size is not square.
  const double ratio = std::min(static_cast<double>(height) / least_height,
                                static_cast<double>(width) / least_width);
  return {std::llrint(height / ratio), std::llrint(width / ratio)};
}

struct Filters {
  AxisFilter down;
  AxisFilter across;
};

Filters FiltersFor(int64_t height, int64_t width, const ImageTransform& transform) {
  const auto [scaled_height, scaled_width] = ScaledSize(height, width, transform);
  return {{{0, height}, scaled_height, transform.height, transform},
          {{0, width}, scaled_width, transform.width, transform}};
}

Filters FiltersFor(const Box& box, const ImageTransform& transform) {
  return {{box.rows, transform.height, transform.height, transform},
          {box.columns, transform.width, transform.width, transform}};
}

template <typename T>
auto NewLines(int64_t count, int64_t pitch) {
  auto lines = hwy::AllocateAligned<T>(count * pitch + kLineSlack);
  CHECK(lines != nullptr) << "out of memory";
  return lines;
}

template <typename T>
std::vector<T> Resample(const Raster<T>& image, Margins left_out, const Filters& filters,
                        const ImageTransform& transform) {
  constexpr int64_t kStripeRows = 64;
  const int64_t channels = image.channels;
  const int64_t height = transform.height;
  const int64_t width = transform.width;
  const auto& [down, across] = filters;
  CHECK(left_out.top <= down.used().begin && down.used().end <= left_out.top + image.height);
  CHECK(left_out.left <= across.used().begin && across.used().end <= left_out.left + image.width);
  const int64_t rows = down.used().size();
  const int64_t row_length = across.used().size() * channels;
  const Lines<T> used = {
      image.at(down.used().begin - left_out.top, across.used().begin - left_out.left),
      image.width * channels};

  const int64_t stripe = std::min(rows, kStripeRows);
  const auto columns = NewLines<T>(row_length, stripe);
  const auto mixed = NewLines<T>(width, stripe);
  const auto narrow = NewLines<T>(channels * rows, width);
  const Taps across_taps = across.FindTaps();
  for (int64_t done = 0; done < rows; done += stripe) {
    const int64_t top = std::min(done, rows - stripe);  // The last stripe overlaps another.
    TransposeLines<T>({used[top], used.pitch}, stripe, row_length, {columns.get(), stripe});
    for (int64_t channel = 0; channel < channels; ++channel) {
      MixLines<T>(across_taps, {&columns[channel * stripe], channels * stripe}, stripe,
                  {mixed.get(), stripe});
      TransposeLines<T>({mixed.get(), stripe}, width, stripe,
                        {&narrow[(channel * rows + top) * width], width});
    }
  }

  std::vector<T> planes(channels * height * width);
  const Taps down_taps = down.FindTaps();
  for (int64_t channel = 0; channel < channels; ++channel) {
    MixLines<T>(down_taps, {&narrow[channel * rows * width], width}, width,
                {&planes[channel * height * width], width});
  }
  return planes;
}

}  // namespace

Margins UnusedMargins(int64_t height, int64_t width, const ImageTransform& transform) {
  const auto [down, across] = FiltersFor(height, width, transform);
  return MarginsAround({down.used(), across.used()}, height, width);
}

Planes ResizeAndCrop(const Image& image, Margins left_out, const ImageTransform& transform) {
  const auto resample = [&](const auto& raster) -> Planes {
    const Filters filters = FiltersFor(left_out.top + raster.height + left_out.bottom,
                                       left_out.left + raster.width + left_out.right, transform);
    return Resample(raster, left_out, filters, transform);
  };
  return std::visit(resample, image);
}

Margins MarginsAround(const Box& box, int64_t height, int64_t width) {
  return {box.rows.begin, height - box.rows.end, box.columns.begin, width - box.columns.end};
}

Planes CropAndResize(const Image& image, Margins left_out, const Box& box,
                     const ImageTransform& transform) {
  const auto resample = [&](const auto& raster) -> Planes {
    return Resample(raster, left_out, FiltersFor(box, transform), transform);
  };
  return std::visit(resample, image);
}

NearestPixels NearestInMiddle(int64_t height, int64_t width, const ImageTransform& transform) {
  const auto [down, across] = FiltersFor(height, width, transform);
  return {down.FindNearest(), across.FindNearest()};
}

NearestPixels NearestInBox(const Box& box, const ImageTransform& transform) {
  const auto [down, across] = FiltersFor(box, transform);
  return {down.FindNearest(), across.FindNearest()};
}

}  // namespace lockstep
