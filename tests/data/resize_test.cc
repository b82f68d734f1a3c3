// The fast paths from a file to its pixels give what the plain ones do.

#include "core/data/formats/image/resize.h"

#include <hwy/targets.h>
#include <turbojpeg.h>

#include <future>

#include "absl/cleanup/cleanup.h"
#include "core/data/formats/image/decode.h"
#include "core/data/formats/image/pixel_lease.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

int64_t Between(int64_t least, int64_t most, std::mt19937_64& random) {
  return least + static_cast<int64_t>(random() % (most - least + 1));
}

// Pillow's scaling of a line to `size` pixels, one pixel at a time.
Ints ScaleLine(const Ints& line, int64_t size, bool is_bicubic, int64_t white) {
  const auto filter = [&](double x) {
    if (!is_bicubic) return std::max(0.0, 1 - x);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
  };
  const double step = static_cast<double>(line.size()) / size;
  Ints scaled;
  for (int64_t i = 0; i < size; ++i) {
    Floats weights;
    for (int64_t k = 0; k < std::ssize(line); ++k)
      weights.push_back(filter(std::abs(k + 0.5 - (i + 0.5) * step) / std::max(step, 1.0)));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    int64_t sum = 1 << 21;
    for (size_t k = 0; k < line.size(); ++k)
      sum += line[k] * std::llround(weights[k] / total * (1 << 22));
    scaled.push_back(std::clamp<int64_t>(sum >> 22, 0, white));
  }
  return scaled;
}

// For a transform that squashes, and rounds down.
template <typename T>
std::vector<T> ResizePlainly(const Raster<T>& image, const ImageTransform& transform) {
  const auto scale = [&](const Ints& line, int64_t kept) {
    const auto size = static_cast<int64_t>(kept / transform.crop_pct.value_or(1));
    const Ints all = ScaleLine(line, size, transform.is_bicubic, Raster<T>::kWhite);
    return Ints(all.begin() + (size - kept) / 2, all.begin() + (size - kept) / 2 + kept);
  };
  std::vector<T> planes(image.channels * transform.height * transform.width);
  for (int64_t channel = 0; channel < image.channels; ++channel) {
    std::vector<Ints> columns(transform.width);
    for (int64_t y = 0; y < image.height; ++y) {
      Ints row;
      for (int64_t x = 0; x < image.width; ++x) row.push_back(image.at(y, x)[channel]);
      row = scale(row, transform.width);
      for (int64_t x = 0; x < transform.width; ++x) columns[x].push_back(row[x]);
    }
    for (int64_t x = 0; x < transform.width; ++x) {
      const Ints column = scale(columns[x], transform.height);
      for (int64_t y = 0; y < transform.height; ++y)
        planes[(channel * transform.height + y) * transform.width + x] = column[y];
    }
  }
  return planes;
}

template <typename T>
void CheckResize(const Ints& sides, bool is_bicubic, std::mt19937_64& random) {
  const ImageTransform transform = {.channels = is_bicubic ? 1 : 3,
                                    .height = sides[2],
                                    .width = sides[3],
                                    .crop_pct = random() % 2 == 0 ? 1 : 0.8,
                                    .squashes = true,
                                    .is_bicubic = is_bicubic,
                                    .rounds_down = true};
  Raster<T> raster(sides[0], sides[1], transform.channels);
  // Black beside white makes the cubic overshoot.
  for (int64_t i = 0; i < raster.height * raster.width * raster.channels; ++i)
    raster.pixels[i] = random() % 2 == 0 ? random() : random() % 2 * Raster<T>::kWhite;
  const Planes expected = ResizePlainly(raster, transform);
  const Image image = std::move(raster);
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  for (const int64_t target : {HWY_SSE2, HWY_AVX2, HWY_AVX3}) {
    hwy::SetSupportedTargetsForTest(0);
    if ((hwy::SupportedTargets() & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_TRUE(ResizeAndCrop(image, {}, transform) == expected)
        << hwy::TargetName(target) << " " << FormatShape(sides) << " " << sizeof(T);
  }
}

TEST(Resize, EveryInstructionSetGivesThePlainLoopsPixels) {
  auto random = SeededRandom();
  for (const Ints& sides : std::vector<Ints>{{1, 1, 3, 2},
                                             {7, 90, 2, 70},
                                             {16, 16, 16, 16},
                                             {65, 21, 17, 33},
                                             {150, 40, 31, 9},
                                             {20, 19, 40, 65}}) {
    for (const bool is_bicubic : {false, true}) {
      CheckResize<uint8_t>(sides, is_bicubic, random);
      CheckResize<uint16_t>(sides, is_bicubic, random);
    }
  }
}

// A JPEG file of noise, in one of the many ways to store one.
std::string AnyJpeg(int height, int width, std::mt19937_64& random) {
  std::string pixels(size_t{4} * height * width, 0);
  for (char& byte : pixels) byte = static_cast<char>(random());
  tjhandle encoder = tj3Init(TJINIT_COMPRESS);
  const auto subsampling = static_cast<int>(random() % (TJSAMP_441 + 1));
  tj3Set(encoder, TJPARAM_SUBSAMP, subsampling);
  tj3Set(encoder, TJPARAM_QUALITY, 90);
  tj3Set(encoder, TJPARAM_PROGRESSIVE, static_cast<int>(random() % 8 == 0));
  tj3Set(encoder, TJPARAM_ARITHMETIC, static_cast<int>(random() % 8 == 0));
  tj3Set(encoder, TJPARAM_RESTARTBLOCKS, random() % 4 == 0 ? 3 : 0);
  const int format = subsampling != TJSAMP_GRAY && random() % 8 == 0 ? TJPF_CMYK : TJPF_RGB;
  unsigned char* bytes = nullptr;
  size_t size = 0;
  EXPECT_EQ(tj3Compress8(encoder, reinterpret_cast<const unsigned char*>(pixels.data()), width, 0,
                         height, format, &bytes, &size),
            0);
  std::string file(bytes, bytes + size);
  tj3Free(bytes);
  tj3Destroy(encoder);
  return WithOrientation(file, static_cast<int>(Between(1, 8, random)));
}

TEST(Resize, DecodingOnlyWhatTheCropNeedsChangesNoPixel) {
  auto random = SeededRandom();
  int with_margins = 0;
  const int trials = IsLongRun() ? 100'000 : 1000;
  for (int trial = 0; trial < trials; ++trial) {
    const auto height = static_cast<int>(Between(1, 120, random));
    const auto width = static_cast<int>(Between(1, 120, random));
    const std::string file = AnyJpeg(height, width, random);
    const ImageTransform transform = {.channels = trial % 5 == 0 ? 1 : 3,
                                      .height = Between(1, 60, random),
                                      .width = Between(1, 60, random),
                                      .crop_pct = Between(3, 10, random) / 10.0,
                                      .is_bicubic = trial % 2 == 0};
    const Margins margins = UnusedMargins(height, width, transform);
    with_margins += static_cast<int>(margins.top > 8 && margins.left > 8);
    ASSERT_TRUE(Must(DecodeAndTransform(file, transform)) ==
                ResizeAndCrop(Must(DecodeImage(file, transform)), {}, transform))
        << "trial " << trial;
    const auto any_part = [&](int64_t size) {
      const int64_t begin = Between(0, size - 1, random);
      return Range{begin, Between(begin + 1, size, random)};
    };
    const ImageFrame frame = Must(ReadImageFrame(file));
    const Box box = {any_part(frame.height), any_part(frame.width)};
    ASSERT_TRUE(Must(DecodeAndCrop(
                    file, [&](int64_t, int64_t) { return box; }, transform)) ==
                CropAndResize(Must(DecodeImage(file, transform)), {}, box, transform))
        << "trial " << trial;
  }
  EXPECT_GT(with_margins, trials / 10);
}

TEST(Resize, AnImageWaitsWhileOthersHoldAllThePixelsThatAProcessMay) {
  const std::string file = PngFile({2, 3, 1, std::string(6, 0)});
  std::future<absl::Status> decoded;
  {
    const PixelLease others(PixelLease::Limit() - 6);
    EXPECT_OK(DecodeAndTransform(file, {}).status());
    const PixelLease one_more(1);
    decoded = std::async(std::launch::async, [&] { return DecodeImage(file, {}).status(); });
    EXPECT_EQ(decoded.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  }
  EXPECT_OK(decoded.get());
}

}  // namespace
}  // namespace lockstep::test
