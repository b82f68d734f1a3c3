#include <zlib.h>

#include <numeric>
#include <set>

#include "core/data/job_data.h"
#include "core/data/sampler.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;  // NOLINT(google-build-using-namespace)

TEST(Permute, IsABijectionForEverySize) {
  auto random = SeededRandom();
  for (const int64_t size : {1, 2, 3, 63, 64, 65, 1000, 4097}) {
    const uint64_t key = random();
    std::set<int64_t> seen;
    for (int64_t i = 0; i < size; ++i) seen.insert(Permute(i, size, key));
    EXPECT_EQ(std::ssize(seen), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
}

TEST(Permute, MakesEveryOrderOfASmallSetAboutEquallyLikely) {
  std::map<Ints, int> counts;
  for (uint64_t key = 0; key < 24000; ++key) {
    ++counts[{Permute(0, 4, key), Permute(1, 4, key), Permute(2, 4, key)}];
  }
  EXPECT_EQ(counts.size(), 24);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 130);
}

// Saved runs depend on these numbers.
TEST(Sampler, TheOrderNeverChanges) {
  const Sampler sampler({.samples = 60000, .batch_size = 128, .seed = 1});
  EXPECT_THAT((Ints{sampler.SampleAt(1, 0), sampler.SampleAt(1, 59999), sampler.SampleAt(2, 0)}),
              ElementsAre(15995, 52481, 50287));
}

TEST(Sampler, AnEpochEndsInAShortBatchUnlessItIsDropped) {
  const Sampler keeping({.samples = 10, .batch_size = 4});
  EXPECT_EQ(keeping.BatchAt(3).positions, (Range{8, 10}));
  EXPECT_EQ(keeping.BatchAt(3).epoch, 1);
  EXPECT_EQ(keeping.BatchAt(4).positions, (Range{0, 4}));
  EXPECT_EQ(keeping.BatchAt(4).epoch, 2);
  EXPECT_EQ(Sampler({.samples = 10, .batch_size = 4, .drop_last = true}).BatchAt(3).epoch, 2);
}

TEST(Sampler, AResumedOneTakesTheSameBatchesOrWithAnotherSizeTheSameSamples) {
  for (const bool drop_last : {false, true}) {
    const Sampler whole({.samples = 10, .batch_size = 4, .drop_last = drop_last});
    for (int64_t done = 0; done < 8; ++done) {
      const Sampler resumed({.samples = 10,
                             .batch_size = 4,
                             .drop_last = drop_last,
                             .start = whole.PositionAfter(done)});
      EXPECT_EQ(resumed.LastStepOf(9), whole.LastStepOf(9));
      for (int64_t step = done + 1; step < 12; ++step) {
        EXPECT_EQ(resumed.BatchAt(step).positions, whole.BatchAt(step).positions);
        EXPECT_EQ(resumed.BatchAt(step).epoch, whole.BatchAt(step).epoch);
        EXPECT_EQ(resumed.EndsEpoch(step), step % (drop_last ? 2 : 3) == 0);
      }
    }
  }
  const Sampler wider({.samples = 10, .batch_size = 7, .start = {4, 2, 4}});
  EXPECT_EQ(wider.BatchAt(5).positions, (Range{4, 10}));
  EXPECT_EQ(wider.BatchAt(6).epoch, 3);
  EXPECT_THAT(wider.BatchSizes(), ElementsAre(3, 6, 7));
}

TEST(Share, RanksAndMicroBatchesCoverABatchExactlyOnce) {
  for (int64_t batch = 1; batch <= 20; ++batch) {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      for (int64_t most = 1; most <= 5; ++most) {
        int64_t next = 0;
        for (Share share = {0, ranks, most}; share.rank < ranks; ++share.rank) {
          for (int64_t i = 0; i < share.CountMicroBatches(batch); ++i) {
            const Range part = share.MicroBatch(batch, i);
            ASSERT_TRUE(part.begin == next && part.size() >= 1 && part.size() <= most);
            next = part.end;
          }
        }
        ASSERT_EQ(next, batch);
      }
    }
  }
}

class DataFiles : public InTempFolder {
 protected:
  // Uses the one file for inputs and targets.
  static absl::StatusOr<Dataset> Open(const std::string& format, const std::string& bytes,
                                      const std::optional<Normalization>& normalization = {}) {
    WriteText("data", bytes);
    InputFiles files;
    LS_TRY_ASSIGN(JobData data,
                  JobData::Open({.train = {format, "data", "data"}, .normalize = normalization}, 0,
                                /*trains=*/true, files));
    return *data.train;
  }

  static std::vector<float> Sample(const Column& column, int64_t index) {
    std::vector<float> values(NumElements(SampleOf(column.shape())));
    Must(column.Read(index, {0, std::ssize(values)}, DType::kF32, values.data()));
    return values;
  }

  static std::string Npy(const std::string& descr, const std::string& shape,
                         const std::string& data, const std::string& fortran_order = "False") {
    return NpyBytes("{'descr': " + descr + ", 'fortran_order': " + fortran_order +
                        ", 'shape': " + shape + ", }",
                    data);
  }

  static std::string Gzip(const std::string& bytes) {
    gzFile file = gzopen("packed", "wb");
    gzwrite(file, bytes.data(), bytes.size());
    gzclose(file);
    return ReadText("packed");
  }

  const std::string idx_ = "\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x02\x01\x02\x03\xff"s;
};

TEST_F(DataFiles, IdxImagesGetAChannelAndMayBeGzippedInSeveralMembers) {
  for (const std::string& bytes :
       {idx_, Gzip(idx_), Gzip(idx_.substr(0, 5)) + Gzip(idx_.substr(5))}) {
    const Dataset data = Must(Open("idx", bytes));
    EXPECT_EQ(data.inputs->shape(), (Shape{2, 1, 1, 2}));
    EXPECT_THAT(Sample(*data.inputs, 1), ElementsAre(3, 255));
  }
}

TEST_F(DataFiles, IdxIsBigEndian) {
  EXPECT_THAT(Sample(*Must(Open("idx", "\0\0\x0b\x01\0\0\0\x01\xff\xfe"s)).inputs, 0),
              ElementsAre(-2));
  EXPECT_THAT(Sample(*Must(Open("idx", "\0\0\x0d\x01\0\0\0\x01\x3f\xc0\0\0"s)).inputs, 0),
              ElementsAre(1.5));
}

TEST_F(DataFiles, NpyTakesAnyNumericTypeAndByteOrder) {
  const std::vector<std::tuple<std::string, std::string, float>> cases = {
      {"'|b1'", "\x01", 1},
      {"'|i1'", "\xfe", -2},
      {"'|u1'", "\xfe", 254},
      {"'<u2'", "\x01\x02", 513},
      {"'>i4'", "\xff\xff\xff\xfd", -3},
      {"'<i8'", "\x05\0\0\0\0\0\0\0"s, 5},
      {"'<f2'", "\0\x3e"s, 1.5},
      {"'>f8'", "\x40\x04\0\0\0\0\0\0"s, 2.5}};
  for (const auto& [descr, bytes, value] : cases) {
    EXPECT_THAT(Sample(*Must(Open("npy", Npy(descr, "(1,)", bytes))).inputs, 0), ElementsAre(value))
        << descr;
  }
}

TEST_F(DataFiles, NpyTakesFortranOrderAndVersion2) {
  std::string bytes(12, 0);
  std::iota(bytes.begin(), bytes.end(), 0);
  const Dataset data = Must(Open("npy", Npy("'|u1'", "(2, 2, 3)", bytes, "True")));
  EXPECT_THAT(Sample(*data.inputs, 1), ElementsAre(1, 5, 9, 3, 7, 11));
  EXPECT_TRUE(FailsWith(data.inputs->Check({.max = 8}), {"sample 1", "holds 9"}));

  std::string version2 = Npy("'|u1'", "(1,)", "\x07");
  version2[6] = 2;
  EXPECT_THAT(Sample(*Must(Open("npy", version2.insert(10, 2, 0))).inputs, 0), ElementsAre(7));
}

TEST_F(DataFiles, NormalizesPerChannel) {
  const std::string file = Npy("'|u1'", "(1, 2, 2)", "\x02\x04\x06\x08");
  EXPECT_THAT(Sample(*Must(Open("npy", file, Normalization{{0, 4}, {2}})).inputs, 0),
              ElementsAre(1, 2, 1, 2));
  EXPECT_TRUE(
      FailsWith(Open("npy", file, Normalization{{0, 4, 1}, {2}}).status(), {"3 values", "or 2"}));
}

TEST_F(DataFiles, NormalizesBeforeRoundingToFloat32) {
  Array stamps = Array::Filled({1, 3, 700}, 0);
  std::iota(stamps.values.begin(), stamps.values.end(), 1.7e9);
  const Normalization per_channel = {{1.7e9, 1.7e9 + 700, 1.7e9 + 1400}, {1}};
  const auto values = Sample(
      *Must(Open("npy", Npy("'<f8'", "(1, 3, 700)", stamps.ToBytes(DType::kF64)), per_channel))
           .inputs,
      0);
  for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], i % 700);
}

TEST_F(DataFiles, EveryTruncationIsRefusedByName) {
  for (const auto& [format, whole] :
       {std::pair{"idx", idx_}, {"idx", Gzip(idx_)}, {"npy", Npy("'|u1'", "(3,)", "abc")}}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_TRUE(FailsWith(Open(format, whole.substr(0, size)).status(), {"data: "})) << size;
    }
    EXPECT_TRUE(FailsWith(Open(format, whole.substr(0, whole.size() - 1)).status(), {"truncated"}));
  }
}

TEST_F(DataFiles, WrongFilesAreRefusedWithAdvice) {
  EXPECT_TRUE(FailsWith(Open("npy", idx_).status(), {"set format: idx"}));
  EXPECT_TRUE(FailsWith(Open("npy", "PK\x03\x04").status(), {".npz"}));
  EXPECT_TRUE(FailsWith(Open("npy", Npy("'|O'", "(1,)", "x")).status(), {"'|O'", "astype"}));
  EXPECT_TRUE(FailsWith(Open("npy", Npy("'<f4'", "(0, 3)", "")).status(), {"no samples"}));
  EXPECT_TRUE(
      FailsWith(Open("npy", Npy("'<f4'", "(1000000000000, 9)", "")).status(), {"truncated"}));
  EXPECT_TRUE(
      FailsWith(Open("npy", Npy("'<f4'", "(4294967296, 4294967296)", "")).status(), {"too many"}));
  std::string damaged = Gzip(idx_);
  damaged[damaged.size() - 6] ^= 1;
  EXPECT_TRUE(FailsWith(Open("idx", damaged).status(), {"damaged"}));
}

}  // namespace
}  // namespace lockstep::test
