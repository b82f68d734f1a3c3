// Whole jobs on the real program, from files as people have them to predictions.

#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "tests/fuzz/writers.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class FilesToPredictions : public Scenario {
 protected:
  int Below(int limit) { return static_cast<int>(random_() % limit); }

  std::string Succeed(const std::string& command) const {
    const Result result = Lockstep(command);
    EXPECT_EQ(result.code, 0) << result.err;
    return result.out;
  }

  // The header must be as given. No cell may hold a comma.
  std::vector<Strings> Predict(const std::string& arguments, const std::string& header) const {
    std::vector<Strings> rows;
    const Strings lines =
        absl::StrSplit(Succeed("predict run " + arguments), '\n', absl::SkipEmpty());
    EXPECT_EQ(lines.at(0), header);
    for (size_t i = 1; i < lines.size(); ++i) rows.push_back(absl::StrSplit(lines[i], ','));
    return rows;
  }

  // Writes horizontal or vertical stripes, in any size, colour model and format.
  void WriteStripes(const std::string& stem, bool stand) {
    Pixels pixels = {24 + Below(20), 24 + Below(20), 1 + Below(4)};
    const int phase = Below(10);
    for (int i = 0; i < pixels.height * pixels.width * pixels.channels; ++i) {
      const int pixel = i / pixels.channels;
      const int place = phase + (stand ? pixel % pixels.width : pixel / pixels.width);
      pixels.bytes += static_cast<char>(place / 5 % 2 * 160 + Below(90));
    }
    const bool is_jpeg = pixels.channels % 2 == 1;
    WriteText(stem + (is_jpeg ? ".JPG" : ".png"), is_jpeg ? JpegFile(pixels) : PngFile(pixels));
  }

  void WriteImageJob(const std::string& train) {
    for (int i = 0; i < 40; ++i) {
      WriteStripes(absl::StrCat("photos/lying/", i), false);
      WriteStripes(absl::StrCat("photos/standing/", i), true);
    }
    WriteText("photos/lying/.DS_Store", "stray");
    WriteText("job.yaml", R"(
data:
  train: {format: image_folder, path: photos, size: 12}
  eval: {split: 0.25}
  normalize: auto
  augment: {flip: true, crop_padding: 1}
model:
  layers:
    - {type: conv2d, out_channels: 8, kernel_size: 3}
    - {type: relu}
    - {type: global_avg_pool2d}
    - {type: linear, out_features: 2}
loss: {type: cross_entropy}
optimizer: {type: adam, lr: 0.03}
checkpoint: {best: {metric: loss}}
train: )" + train);
  }

  std::mt19937_64 random_ = SeededRandom();
};

TEST_F(FilesToPredictions, ASecondFileIsNeverQuietlyReadAnotherWay) {
  WriteText("flats.csv", "area\trooms\trent\n2.000\t2,5\t9\n1.000\t3\t7\n900\t1\t4\n");
  WriteText("job.yaml", R"(
data: {train: {format: csv, path: flats.csv, target: rent, missing: mean}, eval: {path: flats.csv}, normalize: auto}
model: {layers: [{type: linear, out_features: 1}]}
loss: {type: mse}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 3, epochs: 2}
)");
  Train(1);
  WriteText("new.csv", "area\trooms\n2.000\t3\n");
  ExpectRefusal("predict run --inputs new.csv", {"new.csv:2", "decimals or thousands"});
  WriteText("new.csv", "area,rooms\n5,3\n,\n7,1\n");
  EXPECT_THAT(Lockstep("predict run --inputs new.csv").err,
              HasSubstr("new.csv:3: the row has no values"));
  ExpectRefusal("eval run --set data.train.target=rooms",
                {"target is rooms, but the model is trained with rent"});
  for (const char* file : {"flats.csv", "run/model.safetensors"})
    ExpectRefusal(absl::StrCat("predict run --inputs new.csv --output ", file), {"would replace"});
}

TEST_F(FilesToPredictions, RegressionFromASpreadsheetWithATextColumn) {
  const Strings towns = {"Bonn", "K\u00f6ln; Deutz", "Ulm"};
  const Floats premiums = {0, 90'000, -40'000};
  std::string sheet = "\xEF\xBB\xBFHouse sales;;;\r\n\r\nref;area;town;price\r\n";
  std::string second = "town,price,area,ref\n";
  Floats prices;
  for (int i = 0; i < 240; ++i) {
    const int town = Below(3);
    const double area = 40 + Below(1000) / 8.0;
    const double price = 250'000 + 3000 * area + premiums[town] + Below(4000) - 2000;
    if (i < 200) {
      sheet += absl::StrReplaceAll(
          absl::StrFormat("h%d;%.3f;\"%s\";%.2f\r\n", i, area, towns[town], price), {{".", ","}});
    } else {
      absl::StrAppendFormat(&second, "%s,%.0f,%.4f,h%d\n", towns[town], price, area, i);
      prices.push_back(price);
    }
  }
  WriteText("sales.csv", sheet);
  WriteText("new.csv", second);
  WriteText("job.yaml", R"(
data:
  train: {format: csv, path: sales.csv, target: price, id: ref}
  eval: {path: new.csv}
  normalize: auto
  normalize_targets: auto
model: {layers: [{type: linear, out_features: 1}]}
loss: {type: mse}
optimizer: {type: sgd, lr: 0.2}
train: {batch_size: 50, epochs: 30}
)");
  EXPECT_TRUE(Mentions(Succeed("check job.yaml"), {"area, town (one of 3)", "normalized by mean"}));
  Train(2);
  fs::remove("sales.csv");

  const std::vector<Strings> rows = Predict("--inputs new.csv", "id,prediction");
  ASSERT_EQ(rows.size(), 40);
  double mae = 0;
  double mse = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(rows[i].at(0), absl::StrCat("h", 200 + i));
    const double error = std::stod(rows[i].at(1)) - prices[i];
    mae += std::abs(error) / 40;
    mse += error * error / 40;
  }
  EXPECT_LT(mae, 1500);  // The noise alone gives 1,000.
  EXPECT_NEAR(Field("eval", "mae").back(), mae, 0.1);
  EXPECT_NEAR(Field("eval", "rmse").back(), std::sqrt(mse), 0.1);
  EXPECT_NEAR(Json::parse(Succeed("eval run --json -n 3")).at("mae"), mae, 0.1);

  WriteText("one.csv", "area,town\n100,Paris\n");
  const Result unseen = Lockstep("predict run --inputs one.csv");
  EXPECT_TRUE(Mentions(unseen.err, {"one.csv:2: column 'town' holds 'Paris'", "numbered from 0"}));
  EXPECT_THAT(unseen.out, testing::StartsWith("id,prediction\n0,"));
  WriteText("one.csv", "area,town\n100,Ulm\n,Ulm\n");
  ExpectRefusal("predict run --inputs one.csv --output out.csv", {"one.csv:3: column 'area'"});
  EXPECT_FALSE(fs::exists("out.csv"));
  ExpectRefusal("predict run --inputs new.csv --output ./new.csv", {"would replace"});
  fs::remove("run/data.json");
  ExpectRefusal("predict run --inputs new.csv", {"data.json is missing"});
}

TEST_F(FilesToPredictions, AnImageFolderOnASmallNetwork) {
  WriteImageJob("{batch_size: 20, epochs: 12}");
  Train(2);
  EXPECT_THAT(Field("eval", "samples"), testing::Each(20));
  EXPECT_EQ(Field("eval", "accuracy").back(), 1);
  EXPECT_NEAR(Json::parse(Succeed("eval run --json")).at("loss"), Field("eval", "loss").back(),
              1e-6);
  fs::remove_all("photos");

  for (int i = 0; i < 6; ++i) WriteStripes(absl::StrCat("new/", i, i < 3 ? "" : "/x"), i % 2 == 1);
  for (const std::string weights : {"", " --weights run/best.safetensors"}) {
    const char* header = "id,prediction,probability,probability_lying,probability_standing";
    const auto rows = Predict("--inputs new" + weights, header);
    ASSERT_EQ(rows.size(), 6);
    for (size_t i = 0; i < rows.size(); ++i) {
      EXPECT_TRUE(fs::exists("new/" + rows[i].at(0)));
      EXPECT_EQ(rows[i].at(1), i % 2 == 1 ? "standing" : "lying");
    }
    const auto alone = Predict("--inputs new/" + rows[1][0] + weights, header);
    EXPECT_NEAR(std::stod(alone.at(0).at(2)), std::stod(rows[1].at(2)), 1e-5);
  }
}

TEST_F(FilesToPredictions, AugmentedTrainingHasTheSameBitsOnAnyRanksAndAfterAResume) {
  WriteImageJob("{batch_size: 16, micro_batch_size: 4, reproducible: true, steps: 7}");
  const Arrays alone = Train(1);
  EXPECT_FALSE(Close(Train(1, "--set data.augment=null"), alone, 1e-6));
  Train(3, "--set train.steps=3");
  ExpectRefusal("train job.yaml --output run --resume --set seed=5",
                {"changing seed from 0 to 5", "chooses other samples"});
  Succeed("train job.yaml --output run --resume -n 2");
  EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")), alone, 0));
}

TEST_F(FilesToPredictions, ArraysNeedNeitherTheRecordNorTheTrainingData) {
  WriteClassifier(10);
  const Arrays weights = Train(1, "--set data.normalize.mean=1 --set data.normalize.std=2");
  const Array inputs = Array::Normal({7, 4}, random_);
  WriteNpy("new.npy", inputs);
  WriteNpy("wide.npy", Array::Normal({7, 5}, random_));
  ExpectRefusal("predict run --inputs wide.npy", {"[7, 5]", "trained on [N, 4]"});
  for (const char* gone : {"x.npy", "y.npy", "run/data.json"}) fs::remove(gone);

  const auto linear = [&](const std::string& name, const Floats& in) {
    Floats out = weights.at(name + ".bias").values;
    const Floats& matrix = weights.at(name + ".weight").values;
    for (size_t i = 0; i < matrix.size(); ++i) out[i / in.size()] += matrix[i] * in[i % in.size()];
    return out;
  };
  const auto rows = Predict("--inputs new.npy",
                            "id,prediction,probability,probability_0,probability_1,probability_2");
  ASSERT_EQ(rows.size(), 7);
  for (int i = 0; i < 7; ++i) {
    Floats values(&inputs.values[4 * i], &inputs.values[4 * i] + 4);
    for (double& value : values) value = (value - 1) / 2;
    values = linear("hidden", values);
    for (double& value : values) value = std::tanh(value);
    values = linear("head", values);
    for (double& value : values) value = std::exp(value);
    const auto best = std::ranges::max_element(values);
    EXPECT_EQ(rows[i].at(0), absl::StrCat(i));
    EXPECT_EQ(rows[i].at(1), absl::StrCat(best - values.begin()));
    EXPECT_NEAR(std::stod(rows[i].at(2)), *best / (values[0] + values[1] + values[2]), 1e-5);
  }
  Succeed("predict run --inputs new.npy --output out.csv");
  EXPECT_EQ(ReadText("out.csv"), Succeed("predict run --inputs new.npy"));
}

TEST_F(FilesToPredictions, TheUsersTextStaysTextInASpreadsheet) {
  WriteText("a.csv", "name,x,y\n=1+2,-1,@no\n\"a,\"\"b\"\"\",1,+yes\n-5,-1,@no\n-A1,1,+yes\n");
  WriteText("job.yaml", R"(
data: {train: {format: csv, path: a.csv, target: y, id: name}}
model: {layers: [{type: linear, out_features: 1}]}
loss: {type: bce_with_logits}
optimizer: {type: sgd, lr: 10000}
train: {batch_size: 4, steps: 2}
)");
  Train(1);
  EXPECT_EQ(Succeed("predict run --inputs a.csv"),
            "id,prediction,probability,probability_+yes,probability_@no\n'=1+2,'@no,1,0,1\n"
            "\"a,\"\"b\"\"\",'+yes,1,1,0\n-5,'@no,1,0,1\n'-A1,'+yes,1,1,0\n");
}

TEST_F(FilesToPredictions, SeveralTargetsComeBackByNameInTheirOwnUnits) {
  WriteText("a.csv", "x,low,high\n-1,-3,1700000000\n1,5,1700000002\n");
  WriteText("job.yaml", R"(
data: {train: {format: csv, path: a.csv, target: [high, low]}, normalize_targets: auto}
model: {layers: [{type: linear, out_features: 2}]}
loss: {type: mse}
optimizer: {type: sgd, lr: 0.9}
train: {batch_size: 2, steps: 20}
)");
  Train(1);
  const Strings row = Predict("--inputs a.csv", "id,prediction_high,prediction_low").at(1);
  EXPECT_NEAR(std::stod(row.at(1)), 1700000002, 1e-3);
  EXPECT_NEAR(std::stod(row.at(2)), 5, 1e-3);
}

TEST_F(FilesToPredictions, TheExampleOfEachFormatLearns) {
  fs::create_directory_symlink(start_folder_ / "configs/formats", "examples");
  ASSERT_EQ(
      Process({start_folder_ / "external/env/python", "examples/write_samples.py"}).Wait().code, 0);
  for (const auto& [format, most_loss] : {std::pair{"csv", 0.02},
                                          {"image_folder", 0.3},
                                          {"npy", 0.1},
                                          {"text", 2.0},
                                          {"tokens", 1.5}}) {
    Succeed(absl::StrCat("train examples/", format, ".yaml -n 2 --output run --overwrite"));
    EXPECT_LT(Field("eval", "loss").back(), most_loss) << format;
  }
}

TEST_F(FilesToPredictions, AModelOfBytesLearnsTheNextOne) {
  std::string text;
  for (int i = 0; i < 100; ++i) text += "lockstep ";
  WriteText("a.txt", text);
  WriteText("job.yaml", R"(
data: {train: {format: text, path: "*.txt", sequence_length: 8}, eval: {split: 0.2}}
model:
  layers:
    - {type: embedding, num_embeddings: 256, embedding_dim: 8}
    - {type: linear, out_features: 256}
loss: {type: cross_entropy}
optimizer: {type: adam, lr: 0.1}
train: {batch_size: 16, steps: 20}
)");
  Train(2);
  EXPECT_EQ(Field("eval", "accuracy").back(), 1);
  ExpectRefusal("predict run --inputs a.txt", {"lockstep generate"});
}

}  // namespace
}  // namespace lockstep::test
