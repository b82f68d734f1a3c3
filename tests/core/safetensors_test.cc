#include "core/tensor/safetensors.h"

#include "tests/support/files.h"

namespace lockstep::test {
namespace {

std::string FileWith(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

TEST(Safetensors, ReadsHalfPrecisionScalarsAndEmptyTensors) {
  const Arrays arrays = ParseArrays(FileWith(
      R"({"__metadata__":{"a":"b"},"h":{"dtype":"F16","shape":[2],"data_offsets":[2,6]},
          "b":{"dtype":"BF16","shape":[],"data_offsets":[0,2]},
          "e":{"dtype":"F32","shape":[0,3],"data_offsets":[6,6]}}  )",
      std::string("\x20\xc0\x00\x3e\x01\x00", 6)));
  EXPECT_THAT(arrays.at("b").values, ElementsAre(-2.5));
  EXPECT_THAT(arrays.at("h").values, ElementsAre(1.5, 0x1p-24));
  EXPECT_EQ(arrays.at("e").shape, (Shape{0, 3}));
}

TEST(Safetensors, WritesSortedAlignedAndExactlyCovered) {
  const std::string bytes = "0123456789ab";
  EXPECT_EQ(
      SafetensorsFile(
          {{"a", {{DType::kF32, {1}}, bytes.data()}}, {"n", {{DType::kI64, {}}, &bytes[4]}}})
          .Join(),
      FileWith(
          R"({"__metadata__":{"format":"pt"},"a":{"data_offsets":[8,12],"dtype":"F32","shape":[1]},)"
          R"("n":{"data_offsets":[0,8],"dtype":"I64","shape":[]}}      )",
          "456789ab0123"));
}

// Quadratic time would take minutes.
TEST(Safetensors, ReadsVeryManyTensors) {
  std::string header = "{";
  for (int i = 0; i < 50'000; ++i) {
    absl::StrAppend(&header, "\"", i, R"(":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},)");
  }
  header.back() = '}';
  EXPECT_EQ(Must(ParseSafetensors(FileWith(header, ""))).size(), 50'000);
}

TEST(Safetensors, RefusesDamagedFiles) {
  const auto error = [](const std::string& header, size_t bytes) {
    return ParseSafetensors(FileWith(header, std::string(bytes, 0))).status();
  };
  const std::string entry = R"({"dtype":"F32","shape":[1],"data_offsets":[0,4]})";
  EXPECT_TRUE(FailsWith(error("{\"a\":" + entry + ",\"a\":" + entry + "}", 4), {"'a' twice"}));
  EXPECT_TRUE(FailsWith(error("{\"a\":" + entry + ",\"b\":" + entry + "}", 4), {"overlap"}));
  EXPECT_TRUE(FailsWith(error("{\"a\":" + entry + "}", 5), {"1 byte after"}));
  EXPECT_TRUE(FailsWith(error(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}})", 4),
                        {"does not fill"}));
  EXPECT_TRUE(FailsWith(
      error(R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0),
      {"too many elements"}));
  EXPECT_TRUE(FailsWith(error(R"({"a":7})", 0), {"'a'", "damaged"}));
  EXPECT_TRUE(FailsWith(error("{\"a\":" + std::string(100000, '['), 0), {"not valid JSON"}));
  EXPECT_TRUE(FailsWith(ParseSafetensors("PK\x03\x04 a pickle in a zip").status(), {"save_file"}));
  const std::string whole = FileWith("{\"a\":" + entry + "}", "1234");
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(FailsWith(ParseSafetensors(whole.substr(0, size)).status(), {"truncated"}));
  }
}

}  // namespace
}  // namespace lockstep::test
