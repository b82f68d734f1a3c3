#include "backends/host/sum.h"

#include <algorithm>
#include <array>
#include <vector>

#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

template <typename T>
host::FletcherSums SumsOf(const std::vector<T>& values) {
  return host::ChecksumOf(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}

TEST(FletcherSums, ChangeWithEveryBitAtEveryLength) {
  auto random = SeededRandom();
  for (size_t bytes = 1; bytes < 600; bytes += 1 + bytes / 16) {
    std::vector<uint8_t> data(bytes);
    std::ranges::generate(data, random);
    const host::FletcherSums right = SumsOf(data);
    for (size_t bit = 0; bit < 8 * bytes; ++bit) {
      data[bit / 8] ^= 1 << bit % 8;
      ASSERT_NE(SumsOf(data), right) << "bit " << bit << " of " << bytes << " bytes";
      data[bit / 8] ^= 1 << bit % 8;
    }
  }
}

TEST(FletcherSums, TellRoundNumbersFromZeros) {
  for (const double value : {2.0, 1.0, -0.0}) {
    for (size_t count = 1; count <= 1 << 16; count *= 2) {
      EXPECT_NE(SumsOf(std::vector(count, value)), SumsOf(std::vector(count, 0.0)));
      EXPECT_NE(SumsOf(std::vector(count, static_cast<float>(value))),
                SumsOf(std::vector(count, 0.0F)));
    }
  }
}

TEST(FletcherSums, ChangeWhenValuesTradePlaces) {
  std::vector<double> values(1 << 14);
  for (const double value : {2.0, 0x1p-1074}) {
    values[0] = value;
    const host::FletcherSums right = SumsOf(values);
    for (size_t distance = 1; distance < values.size(); distance *= 2) {
      std::swap(values[0], values[distance]);
      EXPECT_NE(SumsOf(values), right) << distance;
      std::swap(values[0], values[distance]);
    }
  }
}

TEST(SumAndChecksum, AddsInOrderAndGivesTheChecksumsOfWhatItReadAndWrote) {
  auto random = SeededRandom();
  for (const size_t ranks : {2, 5, 20}) {
    for (int64_t count = 0; count < 1500; count += 1 + count / 4) {
      std::vector addends(ranks, std::vector<float>(count));
      std::vector<const char*> sources;
      std::vector<float> expected(count);
      for (std::vector<float>& addend : addends) {
        for (int64_t i = 0; i < count; ++i)
          expected[i] += addend[i] = std::lognormal_distribution<float>(0, 5)(random);
        sources.push_back(reinterpret_cast<const char*>(addend.data()));
      }
      std::vector<float> sum(count + 1, -1);
      std::vector<float> copy = sum;
      const std::array targets = {reinterpret_cast<char*>(sum.data()),
                                  reinterpret_cast<char*>(copy.data())};
      std::vector<host::FletcherSums> read(ranks);
      EXPECT_EQ(host::SumAndChecksum(DType::kF32, sources, count, targets, 1, read),
                SumsOf(expected));
      expected.push_back(-1);
      EXPECT_EQ(sum, expected);
      EXPECT_EQ(copy, expected);
      for (size_t r = 0; r < ranks; ++r) EXPECT_TRUE(r == 1 || read[r] == SumsOf(addends[r]));
    }
  }
}

}  // namespace
}  // namespace lockstep::test
