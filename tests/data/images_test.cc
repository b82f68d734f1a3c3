#include <zlib.h>

#include "core/data/formats/image/decode.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Images : public DataFiles {
 protected:
  static std::string Grey(char shade) { return PngFile({2, 3, 1, std::string(6, shade)}); }

  static absl::StatusOr<JobData> Read(const std::string& more_keys = "") {
    return Open("train: {format: image_folder, path: in, size: 1, channels: 1}, " + more_keys);
  }

  static Floats Shades(const Column& column) {
    Floats shades = Flat(column);
    for (double& shade : shades) shade = std::round(255 * shade);
    return shades;
  }

  // Makes an interlaced PNG file of 16-bit grey. Each pass of `passes` starts with its filter.
  static std::string DeepPng(int64_t side, const std::string& passes) {
    const auto chunk = [](const std::string& body) {
      const int64_t sum = crc32(0, reinterpret_cast<const Bytef*>(body.data()), body.size());
      return EncodeIntegers({std::ssize(body) - 4}, 4, true) + body +
             EncodeIntegers({sum}, 4, true);
    };
    std::array<Bytef, 100> packed;
    uLongf size = packed.size();
    compress(packed.data(), &size, reinterpret_cast<const Bytef*>(passes.data()), passes.size());
    return "\x89PNG\r\n\x1a\n" +
           chunk("IHDR" + EncodeIntegers({side, side}, 4, true) +
                 EncodeIntegers({16, 0, 0, 0, 1}, 1)) +
           chunk("IDAT" + std::string(packed.data(), packed.data() + size)) + chunk("IEND");
  }

  static Pixels Noise() {
    auto random = SeededRandom();
    Pixels pixels = {40, 40, 3, std::string(40 * 40 * 3, 0)};
    for (char& byte : pixels.bytes) byte = static_cast<char>(random());
    return pixels;
  }
};

// pillow/write.py wrote both the images and the expected pixels.
TEST_F(Images, EveryKindOfFileGivesPillowsPixels) {
  const fs::path pillow = start_folder_ / "tests/data/pillow";
  fs::create_directory("in");
  fs::create_directory_symlink(pillow / "images", "in/a");
  WriteText("in/b/last.png", Grey(0));
  for (const auto& [name, channels] : {std::pair{"colour.npy", 3}, {"grey.npy", 1}}) {
    const std::string path = pillow / "expected" / name;
    const Rows expected = Values(
        *Must(Open(absl::StrCat("train: {format: npy, inputs: ", path, ", targets: ", path, "}")))
             .train->inputs);
    const JobData data = Must(Open(absl::StrCat(
        "train: {format: image_folder, path: in, size: 12, channels: ", channels, "}")));
    const Rows actual = Values(*data.train->inputs);
    ASSERT_EQ(actual.size(), expected.size() + 1);
    for (size_t i = 0; i < expected.size(); ++i) {
      Floats shades = actual[i];
      for (double& shade : shades) shade = std::round(255 * shade);
      EXPECT_EQ(shades, expected[i]) << data.train->targets->Locate(i, 0);
    }
  }
}

TEST_F(Images, ClassesAreSortedFoldersAndStrayFilesAreLeftOut) {
  WriteText("in/dog/2.PNG", Grey(40));
  WriteText("in/dog/10.JpEg", Grey(30));
  WriteText("in/Zebra/deeper/x.png", Grey(10));
  WriteText("in/cat/a.jpg", JpegFile({8, 8, 1, std::string(64, 20)}));
  for (const char* stray :
       {"in/.DS_Store", "in/cat/._a.jpg", "in/cat/Thumbs.db", "in/cat/notes.txt", "in/cover.png",
        "in/__MACOSX/a.jpg", "in/.ipynb_checkpoints/a.jpg"}) {
    WriteText(stray, "not an image");
  }
  WriteText("other/dog/1.png", Grey(50));
  const JobData data = Must(Read("eval: {path: other}"));
  EXPECT_THAT(data.eval->class_names, ElementsAre("Zebra", "cat", "dog"));
  EXPECT_THAT(Shades(*data.train->inputs), ElementsAre(10, 20, 30, 40));
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(0, 1, 2, 2));
  EXPECT_THAT(Flat(*data.eval->targets), ElementsAre(2));
  EXPECT_TRUE(Mentions(NotesOf(data), {"left out 2 files", "cover.png"}));
  EXPECT_OK(data.Check({}, Ids(3)));
  EXPECT_TRUE(FailsWith(data.Check({}, Ids(2)), {"3 classes (Zebra, cat, dog)"}));

  WriteText("other/dogs/1.png", Grey(50));
  EXPECT_TRUE(FailsWith(Read("eval: {path: other}").status(), {"'dogs'", "did you mean 'dog'"}));
}

TEST_F(Images, TheFingerprintFollowsTheContentsNotThePlace) {
  WriteText("in/a/1.png", Grey(1));
  WriteText("in/b/1.png", Grey(2));
  const auto first = Must(Read()).Fingerprints();
  fs::create_directory("mount");
  fs::rename("in", "mount/in");
  fs::current_path("mount");
  EXPECT_EQ(Must(Read()).Fingerprints(), first);
  fs::rename("in/b", "in/c");
  EXPECT_NE(Must(Read()).Fingerprints().at("data.train.targets"), first.at("data.train.targets"));
  WriteText("in/c/1.png", Grey(3));
  EXPECT_NE(Must(Read()).Fingerprints().at("data.train.inputs"), first.at("data.train.inputs"));
}

TEST_F(Images, APretrainedModelGivesTheDefaults) {
  WriteText("in/a/1.png", Grey(0));
  WriteText("in/b/1.png", Grey(-1));
  const auto open = [](const std::string& keys) {
    DataSpec spec = Must(Spec("train: {format: image_folder, path: in}, " + keys));
    spec.image_size = {1, 1};
    spec.image_statistics = {{0.5, 0, 1}, {0.25}};
    InputFiles files;
    return Values(*Must(JobData::Open(spec, 0, true, files)).train->inputs);
  };
  EXPECT_EQ(open(""), (Rows{{-2, 0, -4}, {2, 4, 0}}));
  EXPECT_EQ(open("normalize: auto"), (Rows{{-1, -1, -1}, {1, 1, 1}}));
}

TEST_F(Images, TransparentPixelsKeepTheirColourOrShowABackground) {
  const std::string file = PngFile({1, 2, 2, std::string("\x64\x00\x64\x33", 4)});
  using enum ImageTransform::Alpha;
  for (const auto& [alpha, expected] :
       {std::pair{kDrop, Ints{100, 100}}, {kOnWhite, {255, 224}}, {kOnBlack, {0, 20}}}) {
    const auto image = std::get<0>(Must(DecodeImage(file, {.channels = 1, .alpha = alpha})));
    EXPECT_EQ((Ints{*image.at(0, 0), *image.at(0, 1)}), expected);
  }
}

TEST_F(Images, AllLevelsOf16BitsReachTheModel) {
  const fs::path pillow = start_folder_ / "tests/data/pillow";
  fs::create_directory("in");
  fs::create_directory_symlink(pillow / "deep", "in/a");
  const std::string path = pillow / "expected/deep.npy";
  Floats colour = Flat(
      *Must(Open(absl::StrCat("train: {format: npy, inputs: ", path, ", targets: ", path, "}")))
           .train->inputs);
  for (double& level : colour) level = static_cast<float>(level) / 65535.0F;
  Floats grey(colour.size());
  for (size_t i = 0; i < grey.size(); ++i) grey[i] = colour[i % (colour.size() / 3)];
  const JobData data =
      Must(Open("train: {format: image_folder, path: in, size: [4, 18], classes: [a, b]}"));
  EXPECT_EQ(Values(*data.train->inputs), (Rows{colour, colour, grey, grey}));
}

TEST_F(Images, AnInterlacedPngOf16BitsIsScaledWithItsLowBytes) {
  WriteText("in/a/1.png", DeepPng(2, EncodeIntegers({0, 0, 1, 0, 0, 2, 0, 0, 3, 0, 10}, 1)));
  WriteText("in/b/1.png", DeepPng(2, EncodeIntegers({0, -1, -1, 0, -1, -1, 0, -1, -1, -1, -1}, 1)));
  EXPECT_THAT(Flat(*Must(Read()).train->inputs),
              ElementsAre(DoubleNear(4.5 / 65535, 0.6 / 65535), 1));
}

TEST_F(Images, ARecordOfVersion1ReadsAFolderAsThatVersionDid) {
  WriteText("in/e\u0301/1.png", DeepPng(1, EncodeIntegers({0, 10, 200}, 1)));
  WriteText("in/\u00e9/1.png", Grey(20));
  WriteText("in/\u00e9/2.bmp", BmpFile(Noise()));
  WriteText("in/\u00e9/3.heic", "");
  WriteText("data.json", R"({"version": 1, "format": "image_folder", "input_shape": [1, 1, 1],
      "target_shape": [], "class_names": ["e\u0301", "\u00e9"], "features": [], "fill": [],
      "target_columns": [], "normalize": null, "normalize_targets": null, "held_out": ""})");
  for (int round = 0; round < 2; ++round) {
    DataSpec spec =
        Must(Spec("train: {format: image_folder, path: in, channels: 1}, eval: {path: in}"));
    spec.record = "data.json";
    spec.image_defaults = {{"crop_pct", 0.5}};
    InputFiles files;
    const JobData data = Must(JobData::Open(spec, 0, /*trains=*/false, files));
    EXPECT_THAT(Flat(*data.eval->inputs), ElementsAre(10 / 255.0F, 20 / 255.0F));
    EXPECT_THAT(Flat(*data.eval->targets), ElementsAre(0, 1));
    EXPECT_FALSE(data.record.images.settings.Has("crop_pct"));
    WriteText("data.json",
              FormatDataRecord(data.record));  // It must mean the same once saved again.
  }
}

TEST_F(Images, TwoUnicodeFormsOfAFoldersNameAreOneClass) {
  for (const char* folder : {"in/cafe\u0301", "in/caf\u00e9", "in/tea", "other/cafe\u0301"}) {
    WriteText(absl::StrCat(folder, "/1.png"), Grey(0));
  }
  const JobData data = Must(Read("eval: {path: other}"));
  EXPECT_THAT(data.record.class_names, ElementsAre("caf\u00e9", "tea"));
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(0, 0, 1));
  EXPECT_THAT(Flat(*data.eval->targets), ElementsAre(0));
}

TEST_F(Images, AnUnreadableKindOfImageIsRefusedUntilExtensionsLeavesItOut) {
  WriteText("in/a/1.png", Grey(0));
  WriteText("in/b/1.png", Grey(0));
  for (const char* path : {"in/b/2.HEIC", "in/b/2.gif", "in/b/2.avif"}) {
    WriteText(path, "");
    EXPECT_TRUE(FailsWith(Read().status(), {path, "extensions: [jpg, jpeg, png]"}));
    const JobData data =
        Must(Open("train: {format: image_folder, path: in, extensions: [jpg, jpeg, png]}"));
    EXPECT_EQ(data.train->size(), 2);
    EXPECT_TRUE(Mentions(NotesOf(data), {"left out 1 file"}));
    fs::remove(path);
  }
}

TEST_F(Images, AFileThatLacksPixelsIsRefusedEvenAfterAHarmlessSlip) {
  const std::string jpeg = JpegFile(Noise());
  const std::string padded = std::string(jpeg).insert(jpeg.find("\xFF\xDB"), 3, '\0');
  const std::string progressive =
      ReadText(start_folder_ / "tests/data/pillow/images/progressive.jpg");
  const std::string png = PngFile(Noise());
  constexpr size_t kEndChunkBytes = 12;
  for (const std::string& whole :
       {jpeg, padded, progressive, png.substr(0, png.size() - kEndChunkBytes), WebpFile(Noise()),
        TiffFile(Noise()), BmpFile(Noise())}) {
    EXPECT_OK(DecodeImage(whole + "trailer", {}).status());
    for (size_t size = 0; size + 2 < whole.size(); size += 23) {
      ASSERT_FALSE(DecodeImage(whole.substr(0, size), {}).ok()) << whole.substr(0, 4) << size;
    }
  }
  EXPECT_TRUE(FailsWith(DecodeImage(padded.substr(0, padded.size() / 2) + "\xFF\xD9", {}).status(),
                        {"damaged", "premature end"}));
}

TEST_F(Images, BadFilesAndFoldersAreRefusedByName) {
  EXPECT_TRUE(FailsWith(Read().status(), {"job.yaml:1:", "in does not exist"}));
  WriteText("in/a/1.png", Grey(0));
  EXPECT_TRUE(FailsWith(Read().status(), {"only the folder 'a'"}));
  fs::create_directory("in/b");
  EXPECT_TRUE(FailsWith(Read().status(), {"in/b/ has no files that end in .jpg"}));
  WriteText("in/b/3.png", "also bad");
  for (const auto& [file, cause] :
       {std::pair{DeepPng(1'000'000, ""), "over the limit"},
        {DeepPng(15'000, ""), "claims 15000 by 15000"},
        {Grey(0).substr(0, 60), "truncated"},
        {BmpFile(Noise()).replace(18, 8, EncodeIntegers({15'000, 15'000}, 4)),
         "claims 15000 by 15000"},
        {TiffFile(Noise(), /*claimed_side=*/15'000), "claims 15000 by 15000"},
        {TiffFile(Noise(), {}, /*pages=*/2), "several pages"},
        {"RIFF....WEBP", "WebP"},
        {"GIF89a", "GIF"},
        {"<html>", "not a JPEG, PNG"},
        {"", "empty"}}) {
    WriteText("in/b/2.png", file);
    EXPECT_TRUE(FailsWith(Must(Read()).Check({}, Ids(2)), {"in/b/2.png: ", cause}));
  }
  fs::create_directory_symlink(".", "in/b/again");
  EXPECT_TRUE(FailsWith(Read().status(), {"limit of 32"}));
  fs::rename("in/a", "in/train");
  fs::rename("in/b", "in/val");
  EXPECT_TRUE(FailsWith(Read().status(), {"train and val", "not classes"}));
}

}  // namespace
}  // namespace lockstep::test
