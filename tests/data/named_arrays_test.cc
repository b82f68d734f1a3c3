// Several inputs by name, and data for a loss that needs no targets.

#include <fstream>
#include <thread>

#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

class NamedArrays : public DataFiles {
 protected:
  static constexpr const char* kNamed =
      "train: {format: npy, inputs: {ids: ids.npy, mask: mask.npy, age: age.npy}, targets: "
      "y.npy}, ";

  NamedArrays() {
    WriteNpy("ids.npy", {{4, 2}, {0, 1, 10, 11, 20, 21, 30, 31}}, DType::kI64);
    WriteText("mask.npy", NpyBytes("{'descr': '|b1', 'fortran_order': False, 'shape': (4, 2), }",
                                   EncodeIntegers({0, 0, 0, 1, 1, 0, 1, 1}, 1)));
    WriteNpy("age.npy", {{4}, {0.5, 1.5, 2.5, 3.5}}, DType::kF64);
    WriteNpy("y.npy", {{4}, {0, 1, 0, 1}}, DType::kI32);
  }
};

TEST_F(NamedArrays, TheFirstIsTheInputsAndTheOthersAreFields) {
  const JobData data = Must(Open(kNamed));
  EXPECT_EQ(data.train->input_name, "ids");
  EXPECT_THAT(Flat(*data.train->inputs), ElementsAre(0, 1, 10, 11, 20, 21, 30, 31));
  ASSERT_EQ(data.train->fields.size(), 2);
  EXPECT_THAT(Flat(*data.train->fields[0].column), ElementsAre(0, 0, 0, 1, 1, 0, 1, 1));
  EXPECT_THAT(Flat(*data.train->fields[1].column), ElementsAre(0.5, 1.5, 2.5, 3.5));
  const DataRecord saved = Must(ParseDataRecord(FormatDataRecord(data.record)));
  EXPECT_EQ(saved.input_name, "ids");
  ASSERT_EQ(saved.fields.size(), 2);
  EXPECT_EQ(saved.fields[0].name, "mask");
  EXPECT_EQ(saved.fields[0].spec, (TensorSpec{DType::kI32, {2}}));
  EXPECT_EQ(saved.fields[1].spec, (TensorSpec{DType::kF32, {}}));
}

TEST_F(NamedArrays, ASplitKeepsEachSamplesArraysTogether) {
  const JobData data = Must(Open(absl::StrCat(kNamed, "eval: {split: 0.5, max_samples: 1}")));
  EXPECT_EQ(data.eval->size(), 1);
  for (const Dataset& part : {*data.train, *data.eval}) {
    EXPECT_EQ(part.input_name, "ids");
    for (int64_t i = 0; i < part.size(); ++i) {
      const double sample = Values(*part.inputs)[i][0] / 10;
      const Floats mask = Values(*part.fields.at(0).column)[i];
      EXPECT_EQ(2 * mask[0] + mask[1], sample);
      EXPECT_EQ(Flat(*part.fields.at(1).column)[i], sample + 0.5);
    }
  }
}

TEST_F(NamedArrays, OtherFilesFollowTheTrainingDatasNamesTypesAndShapes) {
  WriteNpy("soft.npy", {{4, 2}, {0, 0, 0, 1, 1, 0.5, 1, 1}});
  const auto with = [&](const std::string& inputs) {
    return Open(absl::StrCat(kNamed, "eval: {targets: y.npy, inputs: ", inputs, "}"));
  };
  const JobData data = Must(with("{age: y.npy, mask: soft.npy, ids: ids.npy}"));
  EXPECT_EQ(data.eval->fields.at(0).name, "mask");
  EXPECT_EQ(data.eval->fields.at(1).dtype, DType::kF32);
  EXPECT_TRUE(FailsWith(data.Check({}, Ids(2)), {"soft.npy: sample 2", "0.5", "whole numbers"}));
  for (const char* inputs : {"ids.npy", "{ids: ids.npy, mask: mask.npy, year: age.npy}"})
    EXPECT_TRUE(FailsWith(with(inputs).status(), {"job.yaml:1", "a map of ids, mask, age"}));
  EXPECT_TRUE(FailsWith(with("{ids: ids.npy, mask: y.npy, age: age.npy}").status(),
                        {"y.npy", "[4]", "[N, 2]"}));
}

TEST_F(NamedArrays, APredictionTakesAFolderWithAFileForEachName) {
  const DataRecord record = Must(Open(kNamed)).record;
  WriteNpy("new/ids.npy", {{1, 2}, {7, 8}});
  WriteNpy("new/mask.npy", {{1, 2}, {1, 0}});
  WriteNpy("new/age.npy", {{1, 1}, {9}});
  const Dataset inputs = *Must(OpenForPrediction(Must(Spec(kNamed)), record, "new")).eval;
  EXPECT_THAT(Flat(*inputs.inputs), ElementsAre(7, 8));
  EXPECT_EQ(inputs.fields.at(0).dtype, DType::kI32);
  EXPECT_EQ(inputs.fields.at(1).column->shape(), Shape{1});
  EXPECT_TRUE(FailsWith(OpenForPrediction(Must(Spec(kNamed)), record, "ids.npy").status(),
                        {"a folder that holds ids.npy, mask.npy, age.npy"}));
}

TEST_F(NamedArrays, TheFingerprintCoversEveryArrayAndItsName) {
  const auto fingerprint = [](const std::string& inputs) {
    return Must(Open("train: {format: npy, targets: y.npy, inputs: " + inputs + "}"))
        .Fingerprints();
  };
  WriteText("copy.npy", ReadText("age.npy"));
  const auto first = fingerprint("{a: ids.npy, b: age.npy}");
  EXPECT_EQ(fingerprint("{a: ids.npy, b: copy.npy}"), first);
  EXPECT_NE(fingerprint("{a: ids.npy, b: y.npy}"), first);
  EXPECT_NE(fingerprint("{b: ids.npy, a: age.npy}"), first);
}

TEST_F(NamedArrays, AFieldThatChangesIsNoticed) {
  const JobData data = Must(Open(kNamed));
  ASSERT_OK(data.Check({}, Ids(2)));
  std::fstream("age.npy", std::ios::in | std::ios::out).seekp(-1, std::ios::end).put('\x41');
  // The file was last read by this thread, which may still hold a checked copy.
  std::thread([&] { EXPECT_TRUE(FailsWith(data.train->CheckFields(), {"age.npy"})); }).join();
}

TEST_F(NamedArrays, WhatWouldReachOnlySomeOfThemIsRefused) {
  WriteNpy("image.npy", Array::Filled({4, 1, 5, 5}, 1));
  WriteNpy("short.npy", Array::Filled({3}, 1));
  WriteNpy("wide.npy", {{4}, {0, 1, 0x1p31, 3}}, DType::kI64);
  const auto open = [](const std::string& inputs, const std::string& more = "") {
    return Open("train: {format: npy, targets: y.npy, inputs: " + inputs + "}, " + more);
  };
  const std::string flip = "augment: {flip: true}";
  EXPECT_OK(open("{a: image.npy, b: age.npy}", flip).status());
  EXPECT_OK(open("{a: image.npy}", "normalize: auto").status());
  EXPECT_TRUE(FailsWith(open("{a: image.npy, b: image.npy}", flip).status(), {"'b'", "line up"}));
  EXPECT_TRUE(FailsWith(open("{b: age.npy, a: image.npy}", flip).status(), {"list them first"}));
  EXPECT_TRUE(FailsWith(open("{a: image.npy, b: age.npy}", "normalize: auto").status(),
                        {"job.yaml:1", "several inputs"}));
  EXPECT_TRUE(FailsWith(open("{a: image.npy, b: image.npy}, channels_last: true").status(),
                        {"only the first"}));
  EXPECT_TRUE(FailsWith(open("{a: ids.npy, b: short.npy}").status(), {"4 samples", "short.npy"}));
  EXPECT_TRUE(FailsWith(Must(open("{a: ids.npy, b: wide.npy}")).Check({}, Ids(2)),
                        {"wide.npy: sample 2", "32 bits"}));
  EXPECT_TRUE(FailsWith(open("{}").status(), {"'inputs' is empty"}));
  EXPECT_TRUE(FailsWith(open("{a: ids.npy, b: }").status(), {"no 'b'"}));
}

TEST_F(NamedArrays, TheDataNeedsTargetsOnlyIfTheLossDoes) {
  WriteText("a.csv", "u,v\n1,2\n3,4\n5,6\n7,8\n");
  WriteText("bare.csv", "1,2\n3,4\n");
  for (const char* name : {"in/1.png", "in/2.png", "in/a/3.png", "in/a/b/4.png"})
    WriteText(name, PngFile({1, 1, 1, "x"}));
  const auto open = [](const std::string& keys) -> absl::StatusOr<JobData> {
    LS_TRY_ASSIGN(const DataSpec spec, Spec(keys, /*needs_targets=*/false));
    InputFiles files;
    return JobData::Open(spec, 1, /*trains=*/true, files);
  };
  for (const char* source :
       {"format: npy, inputs: {a: ids.npy, b: y.npy}", "format: csv, path: a.csv",
        "format: image_folder, path: in, size: 1"}) {
    const std::string keys = absl::StrCat("train: {", source, "}, eval: {split: 0.25}");
    const JobData data = Must(open(keys));
    EXPECT_THAT(Flat(*data.train->targets), ElementsAre(0, 0, 0)) << source;
    EXPECT_OK(ParseDataRecord(FormatDataRecord(data.record)).status());
    EXPECT_TRUE(FailsWith(open(keys + ", normalize_targets: auto").status(), {"no targets"}));
  }
  EXPECT_TRUE(FailsWith(open("train: {format: csv, path: bare.csv}").status(), {"header: false"}));
  EXPECT_TRUE(FailsWith(Open("train: {format: npy, inputs: ids.npy}").status(), {"no 'targets'"}));
}

}  // namespace
}  // namespace lockstep::test
