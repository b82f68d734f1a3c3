// The formats idx and npy.

#include <numeric>

#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;  // NOLINT(google-build-using-namespace)

class ArrayFiles : public DataFiles {
 protected:
  // Uses the same file for inputs and targets.
  static absl::StatusOr<Dataset> Read(const std::string& format, const std::string& bytes,
                                      const std::optional<Normalization>& normalization = {}) {
    WriteText("data", bytes);
    InputFiles files;
    LS_TRY_ASSIGN(JobData data,
                  JobData::Open({.train = {format, "data", "data"}, .normalize = normalization}, 0,
                                /*trains=*/true, files));
    return *data.train;
  }

  static Floats Sample(const Column& column, int64_t index) { return Values(column).at(index); }

  static std::string Npy(const std::string& descr, const std::string& shape,
                         const std::string& data, const std::string& fortran_order = "False") {
    return NpyBytes("{'descr': " + descr + ", 'fortran_order': " + fortran_order +
                        ", 'shape': " + shape + ", }",
                    data);
  }

  const std::string idx_ = "\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x02\x01\x02\x03\xff"s;
};

TEST_F(ArrayFiles, IdxImagesGetAChannelAndMayBeGzippedInSeveralMembers) {
  for (const std::string& bytes :
       {idx_, Gzip(idx_), Gzip(idx_.substr(0, 5)) + Gzip(idx_.substr(5))}) {
    const Dataset data = Must(Read("idx", bytes));
    EXPECT_EQ(data.inputs->shape(), (Shape{2, 1, 1, 2}));
    EXPECT_THAT(Sample(*data.inputs, 1), ElementsAre(3, 255));
  }
}

TEST_F(ArrayFiles, IdxIsBigEndian) {
  EXPECT_THAT(Sample(*Must(Read("idx", "\0\0\x0b\x01\0\0\0\x01\xff\xfe"s)).inputs, 0),
              ElementsAre(-2));
  EXPECT_THAT(Sample(*Must(Read("idx", "\0\0\x0d\x01\0\0\0\x01\x3f\xc0\0\0"s)).inputs, 0),
              ElementsAre(1.5));
}

TEST_F(ArrayFiles, NpyTakesAnyNumericTypeAndByteOrder) {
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
    EXPECT_THAT(Sample(*Must(Read("npy", Npy(descr, "(1,)", bytes))).inputs, 0), ElementsAre(value))
        << descr;
  }
}

TEST_F(ArrayFiles, NpyTakesFortranOrderAndVersion2) {
  std::string bytes(12, 0);
  std::iota(bytes.begin(), bytes.end(), 0);
  const Dataset data = Must(Read("npy", Npy("'|u1'", "(2, 2, 3)", bytes, "True")));
  EXPECT_THAT(Sample(*data.inputs, 1), ElementsAre(1, 5, 9, 3, 7, 11));
  EXPECT_TRUE(FailsWith(data.inputs->Check({.max = 8}), {"sample 1", "holds 9"}));

  std::string version2 = Npy("'|u1'", "(1,)", "\x07");
  version2[6] = 2;
  EXPECT_THAT(Sample(*Must(Read("npy", version2.insert(10, 2, 0))).inputs, 0), ElementsAre(7));
}

TEST_F(ArrayFiles, NormalizesPerChannel) {
  const std::string file = Npy("'|u1'", "(1, 2, 2)", "\x02\x04\x06\x08");
  EXPECT_THAT(Sample(*Must(Read("npy", file, Normalization{{0, 4}, {2}})).inputs, 0),
              ElementsAre(1, 2, 1, 2));
  EXPECT_TRUE(
      FailsWith(Read("npy", file, Normalization{{0, 4, 1}, {2}}).status(), {"3 values", "or 2"}));
}

TEST_F(ArrayFiles, NormalizesBeforeRoundingToFloat32) {
  Array stamps = Array::Filled({1, 3, 700}, 0);
  std::iota(stamps.values.begin(), stamps.values.end(), 1.7e9);
  const Normalization per_channel = {{1.7e9, 1.7e9 + 700, 1.7e9 + 1400}, {1}};
  const auto values = Sample(
      *Must(Read("npy", Npy("'<f8'", "(1, 3, 700)", stamps.ToBytes(DType::kF64)), per_channel))
           .inputs,
      0);
  for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], i % 700);
}

TEST_F(ArrayFiles, EveryTruncationIsRefusedByName) {
  for (const auto& [format, whole] :
       {std::pair{"idx", idx_}, {"idx", Gzip(idx_)}, {"npy", Npy("'|u1'", "(3,)", "abc")}}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_TRUE(FailsWith(Read(format, whole.substr(0, size)).status(), {"data: "})) << size;
    }
    EXPECT_TRUE(FailsWith(Read(format, whole.substr(0, whole.size() - 1)).status(), {"truncated"}));
  }
}

TEST_F(ArrayFiles, WrongFilesAreRefusedWithAdvice) {
  EXPECT_TRUE(FailsWith(Read("npy", idx_).status(), {"set format: idx"}));
  EXPECT_TRUE(FailsWith(Read("npy", "PK\x03\x04").status(), {".npz"}));
  EXPECT_TRUE(FailsWith(Read("npy", Npy("'|O'", "(1,)", "x")).status(), {"'|O'", "astype"}));
  EXPECT_TRUE(FailsWith(Read("npy", Npy("'<f4'", "(0, 3)", "")).status(), {"no samples"}));
  EXPECT_TRUE(
      FailsWith(Read("npy", Npy("'<f4'", "(1000000000000, 9)", "")).status(), {"truncated"}));
  EXPECT_TRUE(
      FailsWith(Read("npy", Npy("'<f4'", "(4294967296, 4294967296)", "")).status(), {"too many"}));
  std::string damaged = Gzip(idx_);
  damaged[damaged.size() - 6] ^= 1;
  EXPECT_TRUE(FailsWith(Read("idx", damaged).status(), {"damaged"}));
}

}  // namespace
}  // namespace lockstep::test
