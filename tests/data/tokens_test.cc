#include <numeric>

#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

using Tokens = DataFiles;

TEST_F(Tokens, TargetsAreTheNextBytesAndNoSampleCrossesTwoFiles) {
  WriteText("in [brackets]/b.txt", "uvw\xFFyz");
  WriteText("in [brackets]/a.txt", "abcdefg");
  WriteText("in [brackets]/c.txt", "123");
  WriteText("in [brackets]/d.txt", "");
  const JobData data =
      Must(Open("train: {format: text, path: 'in [brackets]/*.txt', sequence_length: 3}"));
  EXPECT_EQ(Values(*data.train->inputs), (Rows{{'a', 'b', 'c'}, {'d', 'e', 'f'}, {'u', 'v', 'w'}}));
  EXPECT_EQ(Values(*data.train->targets),
            (Rows{{'b', 'c', 'd'}, {'e', 'f', 'g'}, {'v', 'w', 255}}));
  EXPECT_TRUE(Mentions(NotesOf(data), {"2 files of fewer than 4 bytes", "c.txt"}));
  EXPECT_OK(data.Check(Ids(256), Ids(256)));
  EXPECT_TRUE(FailsWith(data.Check(Ids(128), Ids(128)), {"b.txt: byte 3 ", "holds 255"}));
}

TEST_F(Tokens, BareAndHeadedFilesGiveTheSameSamples) {
  const Ints tokens = {50256, 0, 7, 65535, 300};
  for (const std::string& file :
       {EncodeIntegers(tokens, 2), TokenFile(tokens, 2), TokenFile(tokens, 4)}) {
    WriteText("t.bin", file);
    const JobData data =
        Must(Open("train: {format: tokens, path: t.bin, sequence_length: 2}, eval: {path: t.bin}"));
    EXPECT_EQ(Values(*data.eval->inputs), (Rows{{50256, 0}, {7, 65535}}));
    EXPECT_EQ(Values(*data.eval->targets), (Rows{{0, 7}, {65535, 300}}));
    EXPECT_TRUE(FailsWith(data.Check(Ids(50257), Ids(50257)), {"t.bin: token 3 ", "65535"}));
  }
}

TEST_F(Tokens, ManyShardsTakeFewDescriptors) {
  for (int i = 0; i < 300; ++i) WriteText(absl::StrCat(1000 + i, ".bin"), TokenFile({i, i + 1}, 2));
  InputFiles files;
  const JobData data = Must(JobData::Open(
      Must(Spec("train: {format: tokens, path: '*.bin', sequence_length: 1}")), 0, true, files));
  Floats expected(300);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(Flat(*data.train->inputs), expected);
  EXPECT_LT(files.descriptors().size(), 10);
}

TEST_F(Tokens, FilesThatWouldBeMisreadAreRefused) {
  Ints tokens(200);
  std::iota(tokens.begin(), tokens.end(), 1000);
  const std::string whole = TokenFile(tokens, 2);
  const std::vector<std::pair<std::string, Strings>> cases = {
      {whole.substr(0, 1000), {"truncated"}},
      {whole.substr(0, 1100), {"truncated", "200 tokens"}},
      {whole + "ab", {"402 follow"}},
      {std::string(whole).replace(4, 1, "\x02"), {"version 2"}},
      {EncodeIntegers(tokens, 4), {"32-bit"}},
      {EncodeIntegers(tokens, 8), {"64-bit"}},
      {EncodeIntegers(tokens, 2) + "x", {"odd number"}},
      {std::string(300, 'a') + " caf\xC3\xA9\r\n", {"format: text"}},
      {NpyFile(1, "{}", ""), {"tofile"}},
      {EncodeIntegers({1, 2}, 2), {"needs 3 tokens"}}};
  for (const auto& [file, parts] : cases) {
    WriteText("t.bin", file);
    const absl::Status status =
        Open("train: {format: tokens, path: t.bin, sequence_length: 2}").status();
    EXPECT_TRUE(FailsWith(status, parts));
    EXPECT_TRUE(FailsWith(status, {"t.bin"}));
  }
  WriteText("t.txt", "\xFF\xFE" + EncodeIntegers({'h', 'i'}, 2));
  EXPECT_TRUE(FailsWith(Open("train: {format: text, path: t.txt, sequence_length: 2}").status(),
                        {"t.txt is UTF-16"}));
  EXPECT_TRUE(FailsWith(Open("train: {format: text, path: 'x*', sequence_length: 2}").status(),
                        {"job.yaml:1:", "no file matches"}));
  EXPECT_TRUE(
      FailsWith(Open("train: {format: text, path: ., sequence_length: 2}").status(), {"a folder"}));
}

}  // namespace
}  // namespace lockstep::test
