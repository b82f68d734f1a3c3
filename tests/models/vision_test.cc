// A pretrained classifier keeps its classes and its preprocessing, from the folder to the export.

#include <png.h>

#include <cmath>

#include "launcher/job_file/published_vision.h"
#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Vision : public Pretrained {
 protected:
  static void WriteColour(const fs::path& path, const Ints& rgb) {
    png_image image = {
        .version = PNG_IMAGE_VERSION, .width = 1, .height = 1, .format = PNG_FORMAT_RGB};
    const std::vector<uint8_t> pixel(rgb.begin(), rgb.end());
    fs::create_directories(path.parent_path());
    CHECK(png_image_write_to_file(&image, path.c_str(), 0, pixel.data(), 0, nullptr));
  }

  // Writes a folder for each name, and weights whose output i is right for the folder names[i].
  static void WriteNearestColour(const Strings& names) {
    const auto count = std::ssize(names);
    Arrays weights = {{"h.weight", {{count, 3}}}, {"h.bias", Array::Filled({count}, 0)}};
    fs::remove_all("in");
    for (int64_t i = 0; i < count; ++i) {
      const Ints colour = {20 * i, 250 - 20 * i, 128};
      WriteColour("in/" + names[i] + "/a.png", colour);
      for (const int64_t value : colour) {
        weights["h.weight"].values.push_back(2 * value / 255.0);
        weights["h.bias"].values[i] -= std::pow(value / 255.0, 2);
      }
    }
    WriteWeights("w.safetensors", weights);
    WriteText("job.yaml", absl::StrCat(R"(
data: {train: {format: image_folder, path: in, size: 1}, eval: {path: in}}
model: {weights: w.safetensors, layers: [{type: flatten}, {type: linear, name: h, out_features: )",
                                       count, R"(}]}
loss: {type: cross_entropy}
optimizer: {type: sgd}
train: {batch_size: 4, steps: 1})"));
  }

  // Writes a job that fine-tunes the model in "source", which has 5 classes.
  void FineTuneOn(const std::string& train) const {
    Use("resnet18");
    WriteText("job.yaml", "data: {train: {" + train + R"(}}
model: {pretrained: source}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 1e-9}
train: {batch_size: 10, steps: 1})");
  }

  void FineTuneOnFolders(const Strings& names) const {
    FineTuneOn("format: image_folder, path: in");
    for (const std::string& name : names) WriteColour("in/" + name + "/a.png", {10, 20, 30});
  }

  // Writes 10 images as uint8, whose bytes count up from 0 and wrap at 251.
  void FineTuneOnBytes(const std::string& shape, int64_t sample_bytes, const Floats& labels) const {
    FineTuneOn("format: npy, inputs: x.npy, targets: y.npy");
    std::string bytes;
    for (int64_t i = 0; i < 10 * sample_bytes; ++i) bytes += static_cast<char>(i % 251);
    WriteText(
        "x.npy",
        NpyBytes("{'descr': '|u1', 'fortran_order': False, 'shape': (10, " + shape + ")}", bytes));
    WriteNpy("y.npy", {{10}, labels});
  }

  static absl::StatusOr<JobData> OpenData(const Strings& settings = {}) {
    LS_TRY_ASSIGN(const JobFile file, Load(settings));
    InputFiles files;
    return JobData::Open(file.job.data, /*seed=*/0, /*trains=*/true, files);
  }

  static Array Inputs(const Strings& settings = {}) {
    const JobData data = Must(OpenData(settings));
    const Column& column = *data.train->inputs;
    Array inputs = {column.shape()};
    std::vector<float> sample(column.sample_elements());
    for (int64_t i = 0; i < data.train->size(); ++i) {
      Must(column.Read(i, {0, std::ssize(sample)}, DType::kF32, sample.data()));
      inputs.values.insert(inputs.values.end(), sample.begin(), sample.end());
    }
    return inputs;
  }

  double Accuracy(const std::string& more) const {
    return Json::parse(Succeed("eval job.yaml -n 1 --json " + more))["accuracy"];
  }

  const Floats ten_labels_ = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
};

TEST_F(Vision, NumberedFoldersUnderOutsideWeightsAreRefusedUntilClassesGivesAnOrder) {
  WriteNearestColour({"0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11"});
  for (const char* command : {"eval job.yaml -n 1", "train job.yaml -n 1"}) {
    ExpectRefusal(command, {"job.yaml:2", "[0, 1, 2, 3,", "[0, 1, 10, 11,", "data.train.classes"});
  }
  const std::string classes = "--set data.train.classes=[0,1,2,3,4,5,6,7,8,9,10,11]";
  EXPECT_EQ(Accuracy(classes), 1);
  // Some of the folders do not say which outputs are theirs either.
  for (const char* name : {"in/1", "in/10", "in/11"}) fs::remove_all(name);
  ExpectRefusal("train job.yaml -n 1", {"9 folders for 12 outputs"});
  EXPECT_EQ(Accuracy(classes), 1);
  ExpectRefusal("eval job.yaml -n 1 --set data.train.classes=[0,2]", {"'3' is not in 'classes'"});
  ExpectRefusal("eval job.yaml -n 1 --set data.train.classes=[0,0]", {"twice"});
}

TEST_F(Vision, FoldersWithOneOrderNeedNoClasses) {
  for (const Strings& names : {Strings{"01", "02", "10"}, {"1", "2", "3"}, {"Zebra", "cat"}}) {
    WriteNearestColour(names);
    EXPECT_EQ(Accuracy(""), 1) << names[0];
  }
  WriteNearestColour({"grade2", "grade10"});
  ExpectRefusal("eval job.yaml -n 1", {"[grade2, grade10]"});
}

TEST_F(Vision, AKeptHeadsLabelsNumberTheFoldersOrTheJobIsRefused) {
  FineTuneOnFolders({"a", "b", "c", "d", "e"});
  const Strings labels = {"e", "c", "a", "b", "d"};
  EditConfig({{"id2label", {{"0", "e"}, {"1", "c"}, {"2", "a"}, {"3", "b"}, {"4", "d"}}}});
  EXPECT_EQ(Must(OpenData()).record.class_names, labels);
  EditConfig({{"id2label", nullptr}, {"label_names", labels}});
  EXPECT_EQ(Must(OpenData()).record.class_names, labels);
  EXPECT_TRUE(FailsWith(OpenData({"data.train.classes=[a,b,c,d,e]"}).status(), {"another order"}));

  fs::rename("in/e", "in/x");
  ExpectRefusal("check job.yaml", {"labels are e, c, a, b, d", "data.train.classes"});
  Succeed("check job.yaml --set data.train.classes=[x,c,a,b,d]");
  fs::remove_all("in/x");
  EXPECT_THAT(Succeed("check job.yaml"), HasSubstr("'fc' is replaced"));
}

// tests/data/pillow/write.py wrote the inputs with timm's own transform, and those of "processor"
// with transformers' image processor.
TEST_F(Vision, ATimmModelGetsTheInputsOfItsEvaluationTransformOrItsProcessor) {
  const fs::path pillow = start_folder_ / "tests/data/pillow";
  FineTuneOn("format: image_folder, path: in, classes: [a, b], extensions: png");
  fs::create_directory("in");
  fs::create_directory_symlink(pillow / "images", "in/a");
  for (const char* name : {"a1", "bilinear", "squash", "wide", "processor"}) {
    for (const fs::path& file : fs::directory_iterator(pillow / "transforms" / name)) {
      WriteText("source" / file.filename(), ReadText(file));
    }
    const std::string path = pillow / "transforms" / name / "inputs.npy";
    const Array expected =
        Inputs({absl::StrCat("data={train: {format: npy, inputs: ", path, ", targets: ", path,
                             "}, normalize: {mean: 0, std: 1}}")});
    EXPECT_TRUE(Close(Inputs(), expected, 1e-6)) << name;
  }
}

TEST_F(Vision, WhatAFolderSaysOfItsInputsIsAppliedOrRefused) {
  FineTuneOnFolders({"a", "b"});
  for (const auto& [key, value] : {std::pair<std::string, Json>{"crop_mode", "border"},
                                   {"interpolation", "lanczos"},
                                   {"crop_pct", 1.15},
                                   {"label_offset", 1}}) {
    EditConfig({{"pretrained_cfg", {{key, value}}}});
    EXPECT_TRUE(FailsWith(Load().status(), {"source/config.json", key}));
    EditConfig({{"pretrained_cfg", {{key, nullptr}}}});
  }
  const auto process = [](const char* processor) {
    WriteText("source/preprocessor_config.json", processor);
    return OpenData();
  };
  EXPECT_TRUE(
      FailsWith(process(R"({"size": 32})").status(), {"[3,32,32]", "[3,40,40]", "remove it"}));
  EXPECT_TRUE(FailsWith(process(R"({"do_rescale": false})").status(),
                        {"preprocessor_config.json", "'do_rescale'"}));
  EXPECT_TRUE(FailsWith(process(R"({"do_flip_channel_order": true})").status(),
                        {"'do_flip_channel_order'"}));
  EXPECT_TRUE(FailsWith(process(R"({"size": [)").status(), {"preprocessor_config.json"}));

  EditConfig({{"pretrained_cfg", nullptr}});
  for (const auto& [processor, side, crop_pct, mode, filter] :
       {std::tuple{R"({"size": {"shortest_edge": 20}, "crop_pct": 0.8, "resample": 3})", 20, 0.8,
                   "center", "bicubic"},
        {R"({"size": {"height": 9, "width": 9}, "resample": 2, "do_resize": true})", 9, 1.0,
         "squash", "bilinear"},
        {R"({"size": {"shortest_edge": 16}, "crop_size": 12, "resample": 2})", 12, 0.75, "center",
         "bilinear"}}) {
    const DataRecord record = Must(process(processor)).record;
    EXPECT_THAT(record.input_shape, ElementsAre(3, side, side));
    EXPECT_EQ(record.images.settings.entries(), (Attrs::Map{{"crop_pct", crop_pct},
                                                            {"crop_mode", mode},
                                                            {"crop_rounding", "down"},
                                                            {"interpolation", filter}}));
  }
  Must(process(R"({"size": 1, "do_normalize": false})"));
  EXPECT_NEAR(Inputs().values[2], 30 / 255.0, 1e-6);
}

TEST_F(Vision, TheExportSaysHowTheModelWasTrainedAndLoadsBack) {
  FineTuneOnFolders({"a", "b"});
  Train(1, "--set data.train.size=8 --set data.train.classes=[b,a] --set data.train.alpha=white");
  const Json config = Json::parse(ReadText("run/huggingface/config.json"));
  EXPECT_EQ(config["architecture"], "resnet18");
  EXPECT_EQ(config["label_names"], Json({"b", "a"}));
  EXPECT_EQ(config["pretrained_cfg"], Json::parse(R"({"input_size": [3, 8, 8], "crop_pct": 0.875,
      "crop_mode": "center", "interpolation": "bicubic", "mean": [0.5, 0.4, 0.3],
      "std": [0.2, 0.25, 0.3], "num_classes": 2, "first_conv": "conv1", "classifier": "fc"})"));
  const DataRecord trained = Must(ParseDataRecord(ReadText("run/data.json")));
  const DataRecord loaded = Must(OpenData({"model.pretrained=run/huggingface"})).record;
  EXPECT_EQ(loaded.class_names, trained.class_names);
  EXPECT_EQ(loaded.input_shape, trained.input_shape);
  EXPECT_EQ(loaded.images.settings.entries(), trained.images.settings.entries());
  ExpectRefusal("train run --resume -n 1 --set data.train.crop_pct=0.5", {"crop_pct", "undo that"});
}

TEST_F(Vision, AnArrayOfTenClassesGetsANewHeadAndKeepsIt) {
  FineTuneOnBytes("3, 6, 6", 108, ten_labels_);
  EXPECT_THAT(Train(1)["fc.weight"].shape, ElementsAre(10, 16));
  Succeed("train job.yaml --output run --resume -n 1 --set train.steps=2");
  FineTuneOnBytes("3, 6, 6", 108, {0, 1, 2, 0, 1, 2, 0, 1, 2, 0});
  EXPECT_THAT(Succeed("check job.yaml"), HasSubstr("has 5 classes and this job has 3"));
  // The labels are a few of the model's own.
  FineTuneOnBytes("3, 6, 6", 108, {1, 4, 1, 4, 1, 4, 1, 4, 1, 4});
  EXPECT_THAT(Succeed("check job.yaml"), Not(HasSubstr("is replaced")));
}

TEST_F(Vision, AnArrayGetsTheModelsStatisticsOrIsRefusedIfItsScaleIsUnclear) {
  const auto normalized = [](int byte, double mean, double std) {
    return (byte / 255.0 - mean) / std;
  };
  FineTuneOnBytes("3, 6, 6", 108, ten_labels_);
  EXPECT_NEAR(Inputs().at({1, 1, 0, 2}), normalized(108 + 36 + 2, 0.4, 0.25), 1e-6);
  FineTuneOnBytes("6, 6", 36, ten_labels_);
  EXPECT_NEAR(Inputs().at({1, 2, 0, 2}), normalized(36 + 2, 0.3, 0.3), 1e-6);
  FineTuneOnBytes("6, 6, 3", 108, ten_labels_);
  ExpectRefusal("check job.yaml", {"6 channels of 6 x 3", "data.train.channels_last"});
  EXPECT_NEAR(Inputs({"data.train.channels_last=true"}).at({1, 1, 0, 2}),
              normalized(108 + 2 * 3 + 1, 0.4, 0.25), 1e-6);

  WriteNpy("x.npy", Array::Filled({10, 3, 6, 6}, 0.75));
  EXPECT_NEAR(Inputs().values[0], 1.25, 1e-6);
  Succeed("check job.yaml");
  WriteNpy("x.npy", Array::Filled({10, 3, 6, 6}, 37));
  ExpectRefusal("check job.yaml", {"x.npy", "holds 37", "data.normalize: {mean: 0, std: 1}"});
  Succeed("check job.yaml --set data.normalize.mean=0 --set data.normalize.std=1");
}

TEST_F(Vision, AnExportGivesTheStatisticsOfBytesOnTheScaleOfZeroToOne) {
  FineTuneOnBytes("3, 6, 6", 108, ten_labels_);
  Train(1, "--set data.normalize.mean=51 --set data.normalize.std=102");
  const Json inputs = Json::parse(ReadText("run/huggingface/config.json"))["pretrained_cfg"];
  EXPECT_EQ(inputs["mean"], Json({0.2, 0.2, 0.2}));
  EXPECT_EQ(inputs["std"], Json({0.4, 0.4, 0.4}));
}

TEST_F(Vision, ANewRunFromAVersion1RecordReadsEveryKindOfFile) {
  FineTuneOnFolders({"a", "b"});
  WriteText("in/a/b.webp", ReadText(start_folder_ / "tests/data/pillow/images/lossy.webp"));
  WriteText("data.json", R"({"version": 1, "format": "image_folder", "input_shape": [3, 1, 1],
      "target_shape": [], "class_names": ["a", "b"], "features": [], "fill": [],
      "target_columns": [], "normalize": null, "normalize_targets": null, "held_out": ""})");
  for (const bool resumes : {true, false}) {
    DataSpec spec = Must(Load()).job.data;
    spec.record = "data.json";
    spec.resumes = resumes;
    InputFiles files;
    EXPECT_EQ(Must(JobData::Open(spec, 0, /*trains=*/true, files)).train->size(), resumes ? 2 : 3);
  }
}

TEST_F(Vision, ARunThatTookLessFromTheFolderResumesByItsJobFile) {
  FineTuneOnBytes("3, 6, 6", 108, ten_labels_);
  const YamlNode earlier = Must(ParseYaml(R"(
model: {config: {depth: 18, num_classes: 5, image_size: 40, image_mean: 0.5, image_std: 0.2}})",
                                          "run"));
  YamlNode job = Must(Load({"model.config.image_crop_mode=squash"})).resolved;
  EXPECT_TRUE(KeepVisionSettings(earlier, job));
  const Attrs config = Must(ReadJobFile(Builtins(), job)).job.model.config;
  EXPECT_EQ(config.GetInt("num_classes"), 5);
  EXPECT_FALSE(config.Has("image_crop_pct"));
  EXPECT_TRUE(config.Has("image_crop_mode"));  // The user's own change is left to be refused.
}

// A pixel's class is its largest channel. With 4 classes, the width could pass for them.
TEST_F(Vision, ClassesForEachPixelAreLearnedInEitherOrder) {
  for (const int64_t classes : {3, 4}) {
    auto random = SeededRandom();
    const Array labels = Array::Below({4, 4, 4}, classes, random);
    Array inputs = Array::Filled({4, classes, 4, 4}, 0);
    for (int64_t i = 0; i < 64; ++i) {
      inputs.at({i / 16, static_cast<int64_t>(labels.values[i]), i / 4 % 4, i % 4}) = 1;
    }
    const std::string job = absl::StrCat(R"(
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 5}
train: {batch_size: 4, steps: 10, eval_every_steps: 10}
model:
  layers:
    - {type: conv2d, kernel_size: 1, out_channels: )",
                                         classes, "}\n");
    WriteJob(inputs, labels, job);
    if (classes == 4) ExpectRefusal("check job.yaml", {"either axis", "loss.class_axis"});
    Train(1, classes == 4 ? "--set loss.class_axis=1" : "");
    EXPECT_THAT(Field("eval", "accuracy"), ElementsAre(1));
    WriteJob(inputs, labels, job + "    - {type: permute, dims: [0, 2, 3, 1]}");
    Train(1);
    EXPECT_THAT(Field("eval", "accuracy"), ElementsAre(1));
  }
}

}  // namespace
}  // namespace lockstep::test
