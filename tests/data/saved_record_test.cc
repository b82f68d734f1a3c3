// How data is read by a job whose weights come from a run.

#include <unistd.h>

#include <numeric>
#include <set>

#include "absl/strings/str_replace.h"
#include "core/base/random.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

class SavedRecord : public DataFiles {
 protected:
  using Samples = std::set<double>;

  // Opens the data as a job does whose weights come from the last run, if there is one.
  absl::StatusOr<JobData> OpenAfterRun(const std::string& keys, uint64_t seed = 1,
                                       bool trains = true) const {
    LS_TRY_ASSIGN(DataSpec spec, Spec(keys));
    if (has_run_) spec.record = "data.json";
    InputFiles files;
    return JobData::Open(spec, seed, trains, files);
  }

  // The same, for a job that then becomes the last run.
  JobData Run(const std::string& keys, uint64_t seed = 1) {
    JobData data = Must(OpenAfterRun(keys, seed));
    WriteText("data.json", FormatDataRecord(data.record));
    has_run_ = true;
    return data;
  }

  static Floats Count(int first, int end) {
    Floats numbers(end - first);
    std::iota(numbers.begin(), numbers.end(), first);
    return numbers;
  }

  // A sample's input is its name.
  static void WriteSamples(const Floats& inputs) {
    Floats labels;
    for (const double input : inputs) labels.push_back(static_cast<int>(input) % 3);
    WriteNpy("x.npy", {{std::ssize(inputs)}, inputs});
    WriteNpy("y.npy", {{std::ssize(inputs)}, labels});
  }

  static Samples In(const std::optional<Dataset>& data) {
    const Floats inputs = Flat(*data.value().inputs);
    return {inputs.begin(), inputs.end()};
  }

  static std::string Split(double fraction) {
    return absl::StrCat(kArrays, "eval: {split: ", fraction, "}");
  }

  static constexpr const char* kArrays = "train: {format: npy, inputs: x.npy, targets: y.npy}, ";
  static constexpr const char* kTable = "train: {format: csv, path: a.csv, target: y}, ";
  bool has_run_ = false;
};

TEST_F(SavedRecord, NewRowsKeepTheStatisticsFillValuesCategoriesAndClassNumbers) {
  const std::string keys =
      "train: {format: csv, path: a.csv, target: y, missing: mean}, normalize: auto";
  WriteText("a.csv", "x,town,y\n0,Bonn,ant\n4,Kiel,bee\n0,Ulm,cow\n4,Ulm,ant\n");
  Run(keys);
  WriteText("a.csv", "town,y,x\nUlm,cow,100\nKiel,bee,\n");
  const JobData data = Run(keys);
  EXPECT_EQ(Values(*data.train->inputs), (Rows{{49, 0, 0, 1}, {0, 0, 1, 0}}));
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(2, 1));

  const JobData anew = Run(keys + ", refit: true");
  EXPECT_EQ(Values(*anew.train->inputs), (Rows{{0, 1, 0}, {1, 0, 0}}));
  EXPECT_THAT(Flat(*anew.train->targets), ElementsAre(1, 0));
}

TEST_F(SavedRecord, FewerClassFoldersKeepTheirNumbersAndANewOneIsRefused) {
  const auto add_class = [](const std::string& name) {
    WriteText("photos/" + name + "/0.png", PngFile({1, 1, 1, name.substr(0, 1)}));
  };
  const std::string keys = "train: {format: image_folder, path: photos, size: 2}";
  for (const char* name : {"ant", "bee", "cow"}) add_class(name);
  Run(keys);
  std::filesystem::remove_all("photos/ant");
  EXPECT_THAT(Flat(*Run(keys).train->targets), ElementsAre(1, 2));
  add_class("doe");
  EXPECT_TRUE(FailsWith(OpenAfterRun(keys).status(), {"'doe'", "data.refit: true"}));
  EXPECT_THAT(Flat(*Run(keys + ", refit: true").train->targets), ElementsAre(0, 1, 2));
}

TEST_F(SavedRecord, TheScaleIsKeptWhetherOrNotTheNextJobAsksForOne) {
  WriteSamples({0, 4});
  Run(absl::StrCat(kArrays, "normalize: auto"));
  WriteSamples({10, 12});
  EXPECT_THAT(Flat(*Run(kArrays).train->inputs), ElementsAre(4, 5));
  const JobData given = Must(OpenAfterRun(absl::StrCat(kArrays, "normalize: {mean: 10}")));
  EXPECT_THAT(Flat(*given.train->inputs), ElementsAre(0, 2));
  EXPECT_THAT(NotesOf(given), HasSubstr("trained with other statistics"));

  Run(absl::StrCat(kArrays, "refit: true"));
  EXPECT_THAT(Flat(*Run(absl::StrCat(kArrays, "normalize: auto")).train->inputs),
              ElementsAre(10, 12));
}

TEST_F(SavedRecord, DataThatTheRecordCannotReadIsRefusedUntilItIsRefitted) {
  WriteText("a.csv", "x,town,y\n0,Bonn,ant\n4,Kiel,bee\n");
  Run(kTable);
  for (const auto& [rows, cause] :
       {std::pair{"x,town,y\n0,Bonn,ant\n4,Kiel,cow\n", "'cow'"},
        {"x,town,y\n0,Bonn,ant\n4,Ulm,bee\n", "a.csv:3: column 'town' holds a category"},
        {"x,town,y\n0,7,ant\n4,8,bee\n", "a.csv:2: column 'town' holds a category"},
        {"x,z,town,y\n0,1,Bonn,ant\n4,2,Kiel,bee\n", "without the column 'z'"},
        {"town,y\nBonn,ant\nKiel,bee\n", "'x'"}}) {
    WriteText("a.csv", rows);
    EXPECT_TRUE(FailsWith(OpenAfterRun(kTable).status(), {cause, "weights=null"})) << rows;
    EXPECT_OK(OpenAfterRun(absl::StrCat(kTable, "refit: true")).status());
  }
  WriteText("a.csv", "x,town,y\n0,Bonn,ant\n4,Kiel,bee\n");
  for (const char* key : {"categorical: x", "exclude: x"}) {
    const auto keys = absl::StrCat("train: {format: csv, path: a.csv, target: y, ", key, "}");
    EXPECT_TRUE(FailsWith(OpenAfterRun(keys).status(), {"'x'", "weights=null"})) << key;
  }
  WriteSamples({1, 2});
  EXPECT_TRUE(FailsWith(OpenAfterRun(kArrays).status(), {"the data is npy", "data.refit"}));

  WriteNpy("x.npy", {{2, 2}, {1, 2, 3, 4}});
  Run(absl::StrCat(kArrays, "normalize: auto, refit: true"));
  WriteNpy("x.npy", {{2, 3}, {1, 2, 3, 4, 5, 6}});
  EXPECT_TRUE(FailsWith(OpenAfterRun(kArrays).status(), {"statistics for 2", "data.refit"}));
}

TEST_F(SavedRecord, NoSampleThatAChainOfRunsWasTrainedOnIsHeldOut) {
  auto random = SeededRandom();
  Floats rows = Count(0, 100);
  Samples trained;
  for (int run = 0; run < 12; ++run) {
    // Some runs change only the seed and the fraction.
    if (run % 3 != 2) {
      std::ranges::shuffle(rows, random);
      rows.resize(rows.size() - random() % 20);
      std::ranges::copy(Count(100 * (run + 1), 100 * (run + 1) + 15), std::back_inserter(rows));
    }
    WriteSamples(rows);
    const std::string keys = Split(0.1 + 0.05 * static_cast<double>(random() % 5));
    const uint64_t seed = random() % 1000;
    const JobData data = Run(keys + (run == 7 ? ", refit: true" : ""), seed);
    EXPECT_EQ(data.train->size() + data.eval->size(), std::ssize(rows));
    trained.merge(In(data.train));
    for (const double sample : In(data.eval)) EXPECT_FALSE(trained.contains(sample)) << run;
    // The run is evaluated on its own split, and a resume leaves its record as it is.
    EXPECT_EQ(In(Must(OpenAfterRun(keys, seed, /*trains=*/false)).eval), In(data.eval));
    EXPECT_EQ(FormatDataRecord(Must(OpenAfterRun(keys, seed)).record), ReadText("data.json"));
  }
}

TEST_F(SavedRecord, SamplesAreStillKnownInAnArrayOfAnotherPrecision) {
  Floats rows = Count(0, 100);
  for (double& row : rows) row += 0.1;
  WriteSamples(rows);
  WriteNpy("x.npy", {{100, 1}, rows}, DType::kF64);
  const Samples held_out = In(Run(Split(0.2)).eval);
  WriteNpy("x.npy", {{100, 1}, rows}, DType::kF32);
  EXPECT_EQ(In(Must(OpenAfterRun(Split(0.2), 7)).eval), held_out);
}

TEST_F(SavedRecord, HeldOutSamplesStayHeldOutAndNewOnesMakeUpTheRest) {
  WriteSamples(Count(0, 100));
  const Samples first = In(Run(Split(0.2)).eval);
  EXPECT_EQ(In(Must(OpenAfterRun(Split(0.2), 7)).eval), first);
  const JobData larger = Must(OpenAfterRun(Split(0.5)));
  EXPECT_EQ(In(larger.eval), first);
  EXPECT_THAT(NotesOf(larger), HasSubstr("20 samples rather than 50"));

  WriteSamples(Count(-10, 100));
  for (const bool trains : {false, true}) {
    const Samples more = In(Must(OpenAfterRun(Split(0.2), 1, trains)).eval);
    EXPECT_EQ(more.size(), 22);
    EXPECT_THAT(more, testing::IsSupersetOf(first));
    EXPECT_LT(*std::next(more.begin()), 0);
  }
  WriteSamples(Count(500, 600));
  EXPECT_EQ(In(Must(OpenAfterRun(Split(0.2))).eval), In(Must(Open(Split(0.2))).eval));
}

TEST_F(SavedRecord, ARunThatTrainsOnTheHeldOutSamplesLeavesNoneToHoldOut) {
  WriteSamples(Count(0, 20));
  Run(Split(0.2));
  Run(kArrays);
  EXPECT_TRUE(FailsWith(OpenAfterRun(Split(0.2)).status(), {"all of them", "files of its own"}));
  EXPECT_OK(OpenAfterRun(absl::StrCat(kArrays, "eval: {inputs: x.npy, targets: y.npy}")).status());
}

TEST_F(SavedRecord, TrainedTextIsFoundWhenItHasMovedOrIsCutToAnotherLength) {
  // Each token occurs once, so a trained token in the evaluation data is trained text.
  const auto write_tokens = [](const Floats& ids) {
    WriteText("t.bin", EncodeIntegers(Ints(ids.begin(), ids.end()), 2));
  };
  const auto keys = [](int length) {
    return absl::StrCat("train: {format: tokens, path: t.bin, sequence_length: ", length,
                        "}, eval: {split: 0.4}");
  };
  write_tokens(Count(100, 901));
  const Samples trained = In(Run(keys(8)).train);
  for (const auto& [first, length] : {std::pair{97, 8}, {100, 5}, {100, 16}}) {
    write_tokens(Count(first, 901));
    const Samples held_out = In(Must(OpenAfterRun(keys(length))).eval);
    EXPECT_GE(held_out.size(), 32);
    for (const double token : held_out) EXPECT_FALSE(trained.contains(token)) << token;
  }
}

TEST_F(SavedRecord, ALongStreamHoldsOutExactlyTheWindowsWithNoTrainedToken) {
  const auto keys = [](int length, double split) {
    return absl::StrCat("train: {format: tokens, path: t.bin, sequence_length: ", length,
                        "}, eval: {split: ", split, "}");
  };
  const auto write_tokens = [](int first) {
    const Floats ids = Count(first, 7301);
    WriteText("t.bin", EncodeIntegers(Ints(ids.begin(), ids.end()), 2));
  };
  write_tokens(100);
  const Samples trained = In(Run(keys(6, 0.5)).train);
  for (const auto& [first, length] : {std::pair{99, 2}, {100, 4}, {92, 7}}) {
    write_tokens(first);
    Samples expected;
    for (int start = first; start + length <= 7300; start += length) {
      const Floats window = Count(start, start + length);
      const auto is_trained = [&](double token) { return trained.contains(token); };
      if (std::ranges::none_of(window, is_trained)) expected.insert(window.begin(), window.end());
    }
    EXPECT_EQ(In(Must(OpenAfterRun(keys(length, 0.9))).eval), expected) << length;
  }
}

TEST_F(SavedRecord, ALargeSetOfSamplesIsSmallAndRarelyMistaken) {
  std::vector<uint64_t> hashes(20'000);
  for (size_t i = 0; i < hashes.size(); ++i) hashes[i] = Derive(1, i);
  const SampleSet set = SampleSet::Of(hashes, 10);
  EXPECT_EQ(set.bits.size(), 25'000);
  EXPECT_TRUE(std::ranges::all_of(hashes, [&](uint64_t hash) { return set.Contains(hash); }));
  EXPECT_LT(std::ranges::count_if(hashes, [&](uint64_t hash) { return set.Contains(~hash); }), 250);
}

// Saved runs depend on these bits.
TEST_F(SavedRecord, TheBitsOfARecordedSampleNeverChange) {
  WriteSamples({1, 2});
  EXPECT_THAT(FormatDataRecord(Must(Open(kArrays)).record),
              HasSubstr("AACAEQCABBAAAAQAAIQEAAAEBBACAcEAAMAAAAAIBBgAAAAAAgAABAEAAAAIgAAK"));
  WriteText("a.txt", "abcde");
  EXPECT_THAT(
      FormatDataRecord(Must(Open("train: {format: text, path: a.txt, sequence_length: 2}")).record),
      HasSubstr("RAQABAAEEIAQAgAAAAAgJABpAAAAAAgAuggAihAAAAAAAQACSAAIAAAAAAAAAAAA"));
}

TEST_F(SavedRecord, ADamagedHistoryIsRefused) {
  WriteSamples(Count(0, 20));
  Run(Split(0.2));
  const std::string whole = ReadText("data.json");
  for (const auto& [from, to] : {std::pair{"\"bits\": \"", "\"bits\": \"?"},
                                 {"\"probes\": ", "\"probes\": 9"},
                                 {"\"window\": 0", "\"window\": -1"},
                                 {"\"runs_before_split\": 0", "\"runs_before_split\": 2"}}) {
    WriteText("data.json", absl::StrReplaceAll(whole, {{from, to}}));
    EXPECT_TRUE(FailsWith(OpenAfterRun(Split(0.2)).status(), {"data.json: ", "damaged"})) << to;
  }
}

TEST_F(SavedRecord, AWorkerFollowsItsLaunchersRecord) {
  WriteSamples(Count(0, 20));
  Run(Split(0.2) + ", normalize: auto");
  WriteSamples(Count(5, 40));
  DataSpec spec = Must(Spec(Split(0.2) + ", normalize: auto"));
  spec.record = "data.json";
  InputFiles launcher;
  const JobData first = Must(JobData::Open(spec, 1, true, launcher));
  InputFiles worker;
  for (const auto& [name, file] : launcher.descriptors()) worker.Adopt(name, Fd(dup(file.get())));
  spec.record.clear();
  EXPECT_EQ(Values(*Must(JobData::Open(spec, 1, true, worker)).eval->inputs),
            Values(*first.eval->inputs));
  EXPECT_EQ(worker.descriptors().size(), launcher.descriptors().size());
}

}  // namespace
}  // namespace lockstep::test
