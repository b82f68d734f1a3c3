// What is done to data of any format: splits, statistics, augmentation, and sharing with workers.

#include <unistd.h>

#include <cmath>
#include <numeric>
#include <set>

#include "core/base/hash.h"
#include "core/data/augment.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

class AnyFormat : public DataFiles {
 protected:
  // Sample i has the input i. Classes come in runs, as in a sorted file.
  static void WriteClasses(const Ints& sizes) {
    Floats labels;
    for (size_t label = 0; label < sizes.size(); ++label)
      labels.insert(labels.end(), sizes[label], label);
    WriteNpy("x.npy", Counting({std::ssize(labels)}));
    WriteNpy("y.npy", {{std::ssize(labels)}, labels});
  }

  static Array Counting(const Shape& shape) {
    Array array = Array::Filled(shape, 0);
    std::iota(array.values.begin(), array.values.end(), 0);
    return array;
  }

  static Ints CountByClass(const Dataset& data) {
    Ints counts(3);
    for (const double label : Flat(*data.targets)) ++counts.at(static_cast<size_t>(label));
    return counts;
  }

  const std::string npy_ = "train: {format: npy, inputs: x.npy, targets: y.npy}, ";
};

TEST_F(AnyFormat, ASplitIsStratifiedDisjointSeededAndNotAugmented) {
  WriteClasses({150, 40, 10});
  const JobData data = Must(Open(npy_ + "eval: {split: 0.1}"));
  EXPECT_THAT(CountByClass(*data.eval), ElementsAre(15, 4, 1));
  Floats all;
  std::ranges::merge(Flat(*data.train->inputs), Flat(*data.eval->inputs), std::back_inserter(all));
  EXPECT_EQ(all, Counting({200}).values);
  EXPECT_EQ(Must(Open(npy_ + "eval: {split: 0.1}")).Fingerprints(), data.Fingerprints());
  EXPECT_NE(Must(Open(npy_ + "eval: {split: 0.1}", 2)).Fingerprints().at("data.train.inputs"),
            data.Fingerprints().at("data.train.inputs"));
  EXPECT_TRUE(FailsWith(Open(npy_ + "eval: {split: 0.001}").status(), {"none to evaluate"}));

  WriteNpy("x.npy", Counting({200, 1, 2, 2}));
  const JobData images = Must(Open(npy_ + "eval: {split: 0.1}, augment: {flip: true}"));
  EXPECT_TRUE(images.train->augmentation && !images.eval->augmentation);
}

TEST_F(AnyFormat, EverySampleIsAsLikelyToBeHeldOut) {
  WriteClasses({1, 2, 7});
  Ints times(10);
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    const Floats held = Flat(*Must(Open(npy_ + "eval: {split: 0.3}", seed)).eval->inputs);
    ASSERT_EQ(held.size(), 3);
    for (const double sample : held) ++times[static_cast<size_t>(sample)];
  }
  for (const int64_t count : times) EXPECT_NEAR(count, 300, 55);
}

// Saved runs depend on these exact samples and hashes.
TEST_F(AnyFormat, TheSplitAndTheFingerprintsNeverChange) {
  WriteClasses({6, 4});
  EXPECT_THAT(Flat(*Must(Open(npy_ + "eval: {split: 0.3}")).eval->inputs), ElementsAre(2, 3, 8));
  EXPECT_EQ(Must(Open(npy_ + "eval: {split: 0.3}")).Fingerprints().at("data.eval.inputs"),
            "7c16e6fcd5fa82ba");
  EXPECT_EQ(Must(Open(npy_ + "normalize: auto")).Fingerprints().at("data.train.inputs"),
            FormatHash(HashBytes("float32 10,1\n" + Counting({10}).ToBytes(DType::kF32))));
}

TEST_F(AnyFormat, MaxSamplesKeepsTheClassesSharesAndChecksOnlyWhatItKeeps) {
  WriteClasses({150, 40, 10});
  const std::string keys =
      "train: {format: npy, inputs: x.npy, targets: y.npy, max_samples: 20}, "
      "eval: {split: 0.5, max_samples: 1e9}";
  const JobData data = Must(Open(keys));
  EXPECT_THAT(CountByClass(*data.train), ElementsAre(15, 4, 1));
  EXPECT_EQ(data.eval->size(), 100);
  Array inputs = Array::Filled({200}, NAN);
  for (const Dataset& part : {*data.train, *data.eval}) {
    for (const double sample : Flat(*part.inputs)) inputs.values[static_cast<size_t>(sample)] = 0;
  }
  const auto last = static_cast<size_t>(Flat(*data.eval->inputs).back());
  WriteNpy("x.npy", inputs);
  EXPECT_OK(Must(Open(keys)).Check({}, Ids(3)));
  inputs.values[last] = NAN;
  WriteNpy("x.npy", inputs);
  EXPECT_TRUE(FailsWith(Must(Open(keys)).Check({}, Ids(3)), {absl::StrCat("sample ", last, " ")}));
}

TEST_F(AnyFormat, AutoMeasuresEachChannelOnTheTrainingPartAlone) {
  auto random = SeededRandom();
  Array inputs = Array::Normal({50, 3, 4}, random);
  for (size_t i = 0; i < inputs.values.size(); ++i) {
    const size_t channel = i / 4 % 3;
    inputs.values[i] = channel == 2 ? 7 : inputs.values[i] * 3 + channel * 1.7e9;
  }
  WriteNpy("x.npy", inputs, DType::kF64);
  WriteNpy("y.npy", Array::Normal({50}, random));
  const Floats values =
      Flat(*Must(Open(npy_ + "eval: {split: 0.5}, normalize: auto")).train->inputs);
  Floats means(3);
  Floats squares(3);
  for (size_t i = 0; i < values.size(); ++i) {
    means[i / 4 % 3] += values[i] / 100;
    squares[i / 4 % 3] += values[i] * values[i] / 100;
  }
  EXPECT_THAT(means, testing::Each(DoubleNear(0, 1e-6)));
  EXPECT_THAT(squares, Pointwise(DoubleNear(1e-6), Floats{1, 1, 0}));
}

TEST_F(AnyFormat, EachColumnOrChannelOfTargetsHasAScaleAndOnlyARegressionHasOne) {
  WriteNpy("x.npy", Counting({2}));
  WriteNpy("y.npy", {{2, 2, 1, 2}, {0, 2, 50, 50, 0, 2, 70, 70}});
  EXPECT_THAT(Must(Open(npy_ + "normalize_targets: auto")).train->target_units, ElementsAre(1, 10));
  WriteNpy("y.npy", {{2, 2}, {99, 3, 101, 17}});
  EXPECT_THAT(
      Flat(*Must(Open(npy_ + "normalize_targets: {mean: [99, 1], std: [2, 4]}")).train->targets),
      ElementsAre(0, 0.5, 1, 4));
  const JobData data = Must(Open(npy_ + "normalize_targets: auto"));
  EXPECT_THAT(data.train->target_units, ElementsAre(1, 7));
  EXPECT_THAT(Flat(*data.train->targets), Pointwise(DoubleNear(1e-6), Floats{-1, -1, 1, 1}));
  EXPECT_NE(data.Fingerprints(), Must(Open(npy_)).Fingerprints());
  EXPECT_TRUE(FailsWith(data.Check({}, Ids(200)), {"job.yaml:1:", "regression"}));
}

TEST_F(AnyFormat, AugmentationGivesEveryCropOfThePaddedImageAndItsMirrorEqually) {
  Array image = Counting({1, 2, 3, 4});
  for (double& value : image.values) ++value;
  WriteNpy("x.npy", image);
  WriteNpy("y.npy", Counting({1}));
  const Dataset data =
      *Must(Open(npy_ +
                 "normalize: {mean: [8, 16], std: 2}, augment: {flip: true, crop_padding: 1}"))
           .train;
  std::map<Floats, int> counts;
  for (int choice = 0; choice < 18; ++choice) {
    Floats crop(24);
    for (int i = 0; i < 24; ++i) {
      const int y = i / 4 % 3 + choice % 3 - 1;
      const int x = (choice < 9 ? i % 4 : 3 - i % 4) + choice / 3 % 3 - 1;
      const double stored = y >= 0 && y < 3 && x >= 0 && x < 4 ? image.at({0, i / 12, y, x}) : 0;
      crop[i] = (stored - (i < 12 ? 8 : 16)) / 2;
    }
    counts[crop] = 0;
  }
  for (uint64_t draw = 0; draw < 3600; ++draw) {
    std::vector<float> pixels(24);
    Must(ReadAugmentedInput(data, {1, draw / 60, draw % 60}, 0, nullptr, pixels.data()));
    ++counts[{pixels.begin(), pixels.end()}];
  }
  EXPECT_EQ(counts.size(), 18);
  for (const auto& [crop, count] : counts) EXPECT_NEAR(count, 200, 50);

  EXPECT_TRUE(FailsWith(Open(npy_ + "augment: {crop_padding: 3}").status(), {"lower it"}));
  WriteNpy("y.npy", Counting({1, 4, 3}));
  EXPECT_TRUE(FailsWith(Open(npy_ + "augment: {flip: true}").status(), {"line up"}));
  WriteNpy("x.npy", Counting({1, 5}));
  EXPECT_TRUE(FailsWith(Open(npy_ + "augment: {flip: true}").status(), {"[N, C, H, W]"}));
}

TEST_F(AnyFormat, AWorkerThatInheritsTheFilesWorksNothingOutAgain) {
  WriteText("a.csv", "x,y\n1,a\n2,b\n3,a\n4,b\n");
  const DataSpec spec = Must(
      Spec("train: {format: csv, path: a.csv, target: y}, eval: {split: 0.5}, normalize: auto"));
  InputFiles launcher;
  const JobData first = Must(JobData::Open(spec, 1, true, launcher));
  InputFiles worker;
  for (const auto& [name, file] : launcher.descriptors()) worker.Adopt(name, Fd(dup(file.get())));
  WriteText("a.csv", "spoilt in place");
  const JobData second = Must(JobData::Open(spec, 1, true, worker));
  EXPECT_EQ(Values(*second.eval->inputs), Values(*first.eval->inputs));
  EXPECT_EQ(worker.descriptors().size(), launcher.descriptors().size());
}

TEST_F(AnyFormat, MistakesInTheSectionAreRefusedWithTheFix) {
  const std::string csv = "train: {format: csv, path: a.csv, target: y}, ";
  const std::vector<std::pair<std::string, Strings>> mistakes = {
      {"train: {format: csv, path: a.csv}", {"no 'target'"}},
      {"train: {format: text, path: a, sequence_len: 3}", {"did you mean 'sequence_length'"}},
      {"train: {format: images, path: a}", {"image_folder"}},
      {"train: {format: image_folder, path: a, channels: 2}", {"1 for grey"}},
      {"train: {split: 0.1}", {"data.eval"}},
      {csv + "eval: {split: 10}", {"below 1"}},
      {csv + "eval: {splt: 0.1}", {"did you mean 'split'"}},
      {csv + "eval: {format: csv, split: 0.1}", {"just {split: 0.1}"}},
      {csv + "eval: {path: b.csv, target: z}", {"another 'target'"}},
      {csv + "eval: {format: npy, inputs: x, targets: y}", {"one format"}},
      {csv + "normalize: true", {"as auto"}},
      {csv + "augment: flip", {"{flip: true"}}};
  for (const auto& [keys, parts] : mistakes) {
    EXPECT_TRUE(FailsWith(Open(keys).status(), parts)) << keys;
    EXPECT_TRUE(FailsWith(Open(keys).status(), {"job.yaml:1:"})) << keys;
  }
}

}  // namespace
}  // namespace lockstep::test
