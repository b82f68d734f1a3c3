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

// Scales one axis, and keeps the middle `kept` of its `scaled` pixels. The filter widens when the
// image shrinks.
class AxisFilter {
 public:
  AxisFilter(int64_t source, int64_t scaled, int64_t kept, const ImageTransform& transform)
      : source_(source),
        kept_(kept),
        is_bicubic_(transform.is_bicubic),
        step_(static_cast<double>(source) / scaled),
        unit_(std::max(step_, 1.0)),
        skipped_(transform.rounds_down ? std::floor((scaled - kept) / 2.0)
                                       : std::nearbyint((scaled - kept) / 2.0)) {}

  // The source pixels that the result depends on.
  Range used() const { return {SourcesOf(0).begin, SourcesOf(kept_ - 1).end}; }
  int64_t unused_margin() const { return std::min(used().begin, source_ - used().end); }

  // The taps count the source pixels from the first that is used.
  Taps FindTaps() const {
    const int64_t origin = used().begin;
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
            std::min<int64_t>(source_, std::llround(CentreOf(pixel) + radius))};
  }

  int64_t source_;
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

// Returns the filters of the height and of the width.
std::pair<AxisFilter, AxisFilter> FiltersFor(int64_t height, int64_t width,
                                             const ImageTransform& transform) {
  const auto [scaled_height, scaled_width] = ScaledSize(height, width, transform);
  return {{height, scaled_height, transform.height, transform},
          {width, scaled_width, transform.width, transform}};
}

template <typename T>
auto NewLines(int64_t count, int64_t pitch) {
  auto lines = hwy::AllocateAligned<T>(count * pitch + kLineSlack);
  CHECK(lines != nullptr) << "out of memory";
  return lines;
}

template <typename T>
std::vector<T> Resample(const Raster<T>& image, Margins left_out, const ImageTransform& transform) {
  constexpr int64_t kStripeRows = 64;
  const int64_t channels = image.channels;
  const int64_t height = transform.height;
  const int64_t width = transform.width;
  const auto [down, across] =
      FiltersFor(image.height + 2 * left_out.rows, image.width + 2 * left_out.columns, transform);
  CHECK(left_out.rows <= down.unused_margin() && left_out.columns <= across.unused_margin());
  const int64_t rows = down.used().size();
  const int64_t row_length = across.used().size() * channels;
  const Lines<T> used = {
      image.at(down.used().begin - left_out.rows, across.used().begin - left_out.columns),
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
  return {down.unused_margin(), across.unused_margin()};
}

Planes ResizeAndCrop(const Image& image, Margins left_out, const ImageTransform& transform) {
  return std::visit(
      [&](const auto& raster) -> Planes { return Resample(raster, left_out, transform); }, image);
}

}  // namespace lockstep
