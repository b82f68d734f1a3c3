// Random resized crops, and targets for each pixel that move with their images.

#include "core/data/augment.h"

#include <cmath>
#include <set>

#include "core/data/batch_loader.h"
#include "core/data/formats/image/decode.h"
#include "core/data/formats/image/resize.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

class Augmenting : public DataFiles {
 protected:
  static constexpr const char* kEverything =
      "augment: {flip: true, crop_padding: 2, random_resized_crop: {scale: [0.3, 1]}}";

  static ValueRule ClassesBelow(int count, double ignored = -100) {
    ValueRule rule = Ids(count);
    rule.exception = ignored;
    return rule;
  }

  // Grey pixels in squares of `side`, with the levels `step` times 1 to 4.
  static Pixels Squares(int height, int width, int side, int step, int phase = 0) {
    Pixels pixels = {height, width, 1, ""};
    for (int i = 0; i < height * width; ++i) {
      pixels.bytes +=
          static_cast<char>(step * (1 + (i / width / side * 2 + i % width / side + phase) % 4));
    }
    return pixels;
  }

  // Has the loader read many batches, in which a pixel of the level 50 * c must have the class c,
  // and padding the ignored target. Pixels between two squares have neither.
  static void ExpectClassesFollowPixels(const Dataset& data, double white) {
    const Shape sample = SampleOf(data.inputs->shape());
    const BatchLayout layout({DType::kF32, sample}, {DType::kI32, {sample[1], sample[2]}});
    const Sampler sampler({data.size(), data.size(), /*seed=*/1, /*shuffle=*/true});
    const BatchLoader::Source source = {data, layout, sampler, {}, {}};
    const int64_t count = data.size() * NumElements(sample);
    std::vector<float> block(layout.Bytes(data.size()) / sizeof(float));
    char* const bytes = reinterpret_cast<char*>(block.data());
    std::map<int32_t, int> seen;
    std::set<std::string> distinct;
    for (int step = 1; step <= 20; ++step) {
      Must(source.Read(step, sampler.BatchAt(step), {0, data.size()}, bytes));
      std::vector<int32_t> classes(count);
      std::memcpy(classes.data(), bytes + layout.TargetsOffset(data.size()), 4 * count);
      distinct.emplace(BytesOf(std::span(classes)));
      const float* pixels = &block[layout.InputOffset(0) / sizeof(float)];
      for (int64_t i = 0; i < count; ++i) {
        const double level = pixels[i] / white * 255;
        ASSERT_EQ(level == 0, classes[i] == data.ignored_target) << "step " << step;
        if (level == 0 || std::abs(level - 50 * classes[i]) < 0.01) ++seen[classes[i]];
      }
    }
    int agreeing = 0;
    for (const auto& [label, pixels] : seen) agreeing += pixels;
    EXPECT_GT(agreeing, 0.7 * 20 * count);  // It would be near a quarter by chance.
    EXPECT_EQ(seen.size(), 5);
    EXPECT_EQ(distinct.size(), 20);
  }

  static void WritePair(const std::string& stem, const std::string& image,
                        const std::string& mask) {
    WriteText("images/" + stem + ".jpg", image);  // The bytes decide the format.
    WriteText("masks/" + stem + ".png", mask);
  }

  static absl::StatusOr<JobData> OpenMasks(const std::string& keys, const std::string& more = "") {
    return Open("train: {format: image_folder, path: images, masks: masks, channels: 1, " + keys +
                "}, " + more);
  }
};

// The figures are those of 40,000 calls of torchvision's RandomResizedCrop.get_params.
TEST_F(Augmenting, BoxesHaveTorchvisionsDistribution) {
  struct Case {
    int64_t height, width;
    Floats means, deviations;  // Of the top, the left, the height and the width.
  };
  for (const Case& c : {Case{30, 40, {4.09, 8.67, 21.87, 22.81}, {4.24, 6.67, 5.75, 7.04}},
                        Case{10, 100, {0.07, 43.55, 9.85, 12.28}, {0.29, 14.16, 0.42, 1.33}}}) {
    constexpr int kDraws = 40'000;
    Floats sums(4);
    Floats squares(4);
    for (uint64_t key = 0; key < kDraws; ++key) {
      const auto [rows, columns] = DrawResizedCrop({}, key, c.height, c.width);
      ASSERT_TRUE(rows.begin >= 0 && rows.end <= c.height && columns.end <= c.width);
      const Ints values = {rows.begin, columns.begin, rows.size(), columns.size()};
      for (size_t i = 0; i < 4; ++i) {
        sums[i] += static_cast<double>(values[i]) / kDraws;
        squares[i] += static_cast<double>(values[i] * values[i]) / kDraws;
      }
    }
    for (size_t i = 0; i < 4; ++i) {
      const double tolerance = 0.01 + 0.03 * c.deviations[i];
      EXPECT_NEAR(sums[i], c.means[i], tolerance);
      EXPECT_NEAR(std::sqrt(squares[i] - sums[i] * sums[i]), c.deviations[i], tolerance);
    }
  }
  EXPECT_EQ(DrawResizedCrop({.ratio = {100, 100}}, 1, 1, 1).rows, (Range{0, 1}));
}

TEST_F(Augmenting, AFoldersCropIsOfTheWholeImage) {
  auto random = SeededRandom();
  for (int i = 0; i < 4; ++i) {
    Pixels pixels = {20, 90, 3, std::string(20 * 90 * 3, 0)};
    for (char& byte : pixels.bytes) byte = static_cast<char>(random());
    WriteText(absl::StrCat("in/", i / 2, "/", i, ".jpg"), JpegFile(pixels));
  }
  const JobData data = Must(
      Open("train: {format: image_folder, path: in, size: [6, 7], crop_pct: 0.5, "
           "max_samples: 2}, normalize: {mean: 1, std: 2}, augment: {random_resized_crop: true}"));
  const std::string place = data.train->targets->Locate(1, 0);
  const std::string file = ReadText(place.substr(place.find('/')));
  const Image whole = Must(DecodeImage(file, {}));
  Raster<uint8_t> corner(11, 16, 3);
  for (int y = 0; y < 11; ++y)
    std::copy_n(std::get<0>(whole).at(2 + y, 74), 16 * 3, corner.at(y, 0));
  const Planes expected =
      ResizeAndCrop(std::move(corner), {}, {.height = 6, .width = 7, .squashes = true});
  std::vector<float> actual(3 * 6 * 7);
  const auto choose = [](int64_t height, int64_t width) {
    return Box{{2, height - 7}, {74, width}};
  };
  Must(data.train->read_input_crop(1, choose, DType::kF32, actual.data()));
  for (size_t i = 0; i < actual.size(); ++i)
    ASSERT_NEAR(actual[i], (std::get<0>(expected)[i] / 255.0 - 1) / 2, 1e-6) << i;
}

TEST_F(Augmenting, AnArraysCropIsInterpolatedAsInPyTorch) {
  Array image = Array::Filled({1, 1, 3, 4}, 0);
  for (int i = 0; i < 12; ++i) image.values[i] = i * i;
  WriteNpy("x.npy", image);
  const Dataset data = *Must(Open("train: {format: npy, inputs: x.npy, targets: x.npy}, "
                                  "augment: {random_resized_crop: true}"))
                            .train;
  const auto choose = [](int64_t /*height*/, int64_t /*width*/) { return Box{{1, 3}, {0, 3}}; };
  std::vector<float> floats(12);
  Must(data.read_input_crop(0, choose, DType::kF32, floats.data()));
  // F.interpolate(x[..., 1:3, 0:3], (3, 4), mode="bilinear"), and then with "nearest-exact".
  EXPECT_THAT(floats,
              ElementsAre(16, 21.625, 29.125, 36, 40, 48.125, 58.625, 68, 64, 74.625, 88.125, 100));
  std::vector<int32_t> classes(12);
  Must(data.read_target_crop(0, choose, DType::kI32, classes.data()));
  EXPECT_THAT(classes, ElementsAre(16, 25, 25, 36, 64, 81, 81, 100, 64, 81, 81, 100));
}

TEST_F(Augmenting, AnArrayOfClassesMovesWithItsImages) {
  Array images = {{3, 1, 32, 48}, {}};
  Array classes = {{3, 32, 48}, {}};
  for (int sample = 0; sample < 3; ++sample) {
    for (const char label : Squares(32, 48, 16, 1, sample).bytes) {
      images.values.push_back(50 * label);
      classes.values.push_back(label);
    }
  }
  WriteNpy("x.npy", images);
  WriteNpy("y.npy", classes, DType::kI64);
  const std::string source = "train: {format: npy, inputs: x.npy, targets: y.npy}, ";
  const JobData data = Must(Open(source + kEverything));
  EXPECT_OK(data.Check({}, ClassesBelow(5)));
  ExpectClassesFollowPixels(*data.train, 255);
  ExpectClassesFollowPixels(*Must(Open(source + "augment: {flip: true, crop_padding: 2}")).train,
                            255);
  EXPECT_TRUE(FailsWith(data.Check({}, {}), {"job.yaml:1", "does not ignore"}));
  EXPECT_TRUE(FailsWith(Open(source + "normalize_targets: auto, " + kEverything).status(),
                        {"[N, 1, H, W]"}));
}

TEST_F(Augmenting, MasksMoveWithTheirImages) {
  for (int i = 0; i < 5; ++i) {
    WritePair(absl::StrCat("town", i % 2, "/", i), PngFile(Squares(60 + 9 * i, 90, 30, 50, i)),
              PngFile(Squares(60 + 9 * i, 90, 30, 1, i)));
  }
  DataSpec spec = Must(Spec(absl::StrCat(
      "train: {format: image_folder, path: images, masks: masks, channels: 1, size: [40, 50]}, "
      "eval: {split: 0.4}, ",
      kEverything)));
  spec.ignored_target = 255;
  InputFiles launcher;
  EXPECT_OK(Must(JobData::Open(spec, 1, true, launcher)).Check({}, ClassesBelow(5, 255)));
  ExpectClassesFollowPixels(*Must(OpenAsWorker(spec, launcher)).train, 1);
}

TEST_F(Augmenting, AMaskIsScaledAndCroppedAsItsImageIs) {
  const Pixels counting = {2, 6, 1, EncodeIntegers({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, 1)};
  WritePair("a", PngFile(counting), PngFile(counting));
  const auto classes = [](const std::string& keys) {
    return Flat(*Must(OpenMasks(keys)).train->targets);
  };
  EXPECT_THAT(classes("size: 2"), ElementsAre(2, 3, 8, 9));
  EXPECT_THAT(classes("size: 2, crop_mode: squash"), ElementsAre(1, 4, 7, 10));
  EXPECT_THAT(classes("size: [1, 3]"), ElementsAre(7, 9, 11));
  EXPECT_THAT(classes("size: [2, 4], crop_pct: 0.5"), ElementsAre(2, 2, 3, 3, 8, 8, 9, 9));
  // The crop hides the last pixel, but a random one may not.
  EXPECT_TRUE(FailsWith(Must(OpenMasks("size: 2")).Check({}, Ids(11)),
                        {"masks/a.png: the pixel at x 5, y 1 holds 11"}));
}

TEST_F(Augmenting, AMasksClassIsItsIndexOrItsGreyLevel) {
  const std::string image = PngFile({1, 3, 1, "abc"});
  const Pixels grey_as_rgb = {1, 3, 3, EncodeIntegers({0, 0, 0, 2, 2, 2, 1, 1, 1}, 1)};
  for (const std::string& mask : {PngFile({1, 3, 1, EncodeIntegers({0, 2, 1}, 1)}),
                                  PngFile(grey_as_rgb), BmpFile(grey_as_rgb), TiffFile(grey_as_rgb),
                                  PalettePngFile({1, 3, 1, EncodeIntegers({0, 2, 1}, 1)}, 3),
                                  PalettePngFile({1, 3, 1, EncodeIntegers({0, 2, 1}, 1)}, 256)}) {
    WritePair("a", image, mask);
    const JobData data = Must(OpenMasks("size: [1, 3], classes: [sky, road, car]"));
    EXPECT_THAT(Flat(*data.train->targets), ElementsAre(0, 2, 1));
    EXPECT_THAT(data.train->class_names, ElementsAre("sky", "road", "car"));
    EXPECT_OK(data.Check({}, Ids(3)));
  }
}

TEST_F(Augmenting, WhiteIsClass1OnlyIfTheTrainingMasksHoldNoOtherClass) {
  const std::string image = PngFile({1, 2, 1, "ab"});
  const std::string binary = PngFile({1, 2, 1, EncodeIntegers({255, 0}, 1)});
  const std::string other = PngFile({1, 2, 1, EncodeIntegers({255, 1}, 1)});
  WritePair("a", image, binary);
  WriteText("others/a.png", other);
  const std::string source =
      "train: {format: image_folder, path: images, masks: masks, size: [1, 2]}";
  const JobData data = Must(Open(source + ", eval: {path: images, masks: others}"));
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(1, 0));
  EXPECT_THAT(NotesOf(data), HasSubstr("255 is class 1"));
  EXPECT_TRUE(FailsWith(data.Check({}, ClassesBelow(2, 255)), {"others/a.png", "only 0 and 255"}));
  EXPECT_TRUE(Must(ParseDataRecord(FormatDataRecord(data.record))).images.has_binary_masks);
  const Dataset inputs = *Must(OpenForPrediction(Must(Spec(source)), data.record, "images")).eval;
  EXPECT_EQ(inputs.ids(0), "a.jpg");

  WritePair("b", image, other);
  const JobData more = Must(Open(source));
  EXPECT_THAT(Flat(*more.train->targets), ElementsAre(255, 0, 255, 1));
  EXPECT_OK(more.Check({}, ClassesBelow(2, 255)));
  EXPECT_TRUE(FailsWith(more.Check({}, ClassesBelow(2)), {"holds 255", "ignore_index: 255"}));
  WriteText("masks/a.png", other);
  EXPECT_TRUE(FailsWith(more.Check({}, ClassesBelow(2, 255)), {"masks/a.png", "changed"}));
  EXPECT_NE(Must(Open(source)).Fingerprints().at("data.train.targets"),
            data.Fingerprints().at("data.train.targets"));
}

TEST_F(Augmenting, AMaskThatMayNotFitItsImageIsRefused) {
  const auto check = [](const std::string& image, const std::string& mask) {
    WritePair("a", image, mask);
    const absl::StatusOr<JobData> data = OpenMasks("size: 2");
    return data.ok() ? data->Check({}, Ids(5)) : data.status();
  };
  const Pixels wide = Squares(4, 6, 2, 1);
  const Pixels square = Squares(4, 4, 2, 1);
  EXPECT_OK(check(JpegFile(wide, 6), PngFile(Squares(6, 4, 2, 1))));
  EXPECT_TRUE(FailsWith(check(JpegFile(wide, 6), PngFile(wide)), {"a.jpg has a tag", "a.png"}));
  EXPECT_TRUE(FailsWith(check(JpegFile(wide, 3), PngFile(wide)), {"has a tag"}));
  EXPECT_TRUE(FailsWith(check(JpegFile(square, 8), PngFile(square)), {"has a tag"}));
  EXPECT_TRUE(FailsWith(check(JpegFile(wide), PngFile(square)), {"4 by 4", "6 by 4"}));
  EXPECT_TRUE(FailsWith(check(JpegFile(wide), JpegFile(wide)), {"a.png", "cannot be JPEG"}));
  EXPECT_TRUE(
      FailsWith(check(JpegFile(wide), PngFile({1, 2, 3, "aaaabc"})), {"x 1, y 0 has a colour"}));
  EXPECT_TRUE(FailsWith(check(JpegFile(wide), PngFile({1, 1, 2, "ab"})), {"is transparent"}));

  EXPECT_OK(check(JpegFile(wide), PngFile(wide)));
  EXPECT_TRUE(FailsWith(OpenMasks("", "eval: {path: images}").status(), {"set 'masks'"}));
  EXPECT_TRUE(FailsWith(OpenMasks("", "normalize_targets: auto").status(), {"hold classes"}));
  WriteText("masks/b_mask.png", PngFile(wide));
  EXPECT_TRUE(FailsWith(OpenMasks("").status(), {"b_mask.png is the mask of no image"}));
  WriteText("images/b.png", PngFile(wide));
  EXPECT_TRUE(FailsWith(OpenMasks("").status(), {"b.png has no mask", "b_mask.png, rename"}));
  EXPECT_OK(OpenMasks("extensions: jpg").status());
  WriteText("masks/a.bmp", "");
  EXPECT_TRUE(FailsWith(OpenMasks("").status(), {"both a.bmp and a.png"}));
}

TEST_F(Augmenting, ACropsSettingsAreChecked) {
  const auto read = [](const std::string& value) {
    return Spec("train: {format: image_folder, path: a}, augment: {random_resized_crop: " + value +
                "}");
  };
  EXPECT_FALSE(Must(read("false")).augment->random_resized_crop);
  EXPECT_THAT(Must(read("true")).augment->random_resized_crop->scale, ElementsAre(0.08, 1));
  EXPECT_THAT(Must(read("{ratio: [1, 2]}")).augment->random_resized_crop->ratio, ElementsAre(1, 2));
  for (const char* value : {"{scale: 0.5}", "{scale: [1, 0.5]}", "{scale: [8, 100]}",
                            "{ratio: [0, 1]}", "{size: 224}", "224"})
    EXPECT_TRUE(FailsWith(read(value).status(), {"job.yaml:1"})) << value;
}

}  // namespace
}  // namespace lockstep::test
