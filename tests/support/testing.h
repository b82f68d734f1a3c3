// What nearly every test needs.

#ifndef LOCKSTEP_TESTS_SUPPORT_TESTING_H_
#define LOCKSTEP_TESTS_SUPPORT_TESTING_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/base/attrs.h"
#include "core/plugin/registry.h"
#include "core/tensor/tensor_spec.h"

#define EXPECT_OK(status) EXPECT_EQ((status), absl::OkStatus())
#define ASSERT_OK(status) ASSERT_EQ((status), absl::OkStatus())

namespace lockstep::test {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Pointwise;

// An error ends the test as failed.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// Succeeds if `text` holds every one of `parts`.
testing::AssertionResult Mentions(std::string_view text, const std::vector<std::string>& parts);
// The same for an error's message. Success fails.
testing::AssertionResult FailsWith(const absl::Status& status,
                                   const std::vector<std::string>& parts);

// LOCKSTEP_TEST_DEVICE, or "cpu".
std::string DeviceUnderTest();

// With the plugins for that device, from LOCKSTEP_PLUGIN_DIR.
const Registry& Builtins();

// Seeded by LOCKSTEP_TEST_SEED, or 1. It prints the seed.
std::mt19937_64 SeededRandom();

// Whether campaigns run in full, as `./dev campaign` asks, or only a slice.
inline bool IsLongRun() { return std::getenv("LOCKSTEP_LONG_RUN") != nullptr; }

// Records that this test runs `ranks` ranks; `./dev test` fails if no test ran several.
void NoteRanks(int ranks);

// A tensor in float64, for references and test data.
struct Array {
  Shape shape;
  std::vector<double> values;

  static Array Filled(const Shape& shape, double value);
  // Both give values that float32 holds exactly.
  static Array Normal(const Shape& shape, std::mt19937_64& random);
  static Array Below(const Shape& shape, int limit, std::mt19937_64& random);

  double& at(const Shape& index) { return values.at(Offset(index)); }
  double at(const Shape& index) const { return values.at(Offset(index)); }
  size_t Offset(const Shape& index) const;

  // As kF32, kF64, kI32 or kI64.
  std::string ToBytes(DType dtype) const;
  static Array From(const TensorView& view);
};

// Succeeds if no element is further off than `tolerance` times the larger of 1 and its size.
testing::AssertionResult Close(const Array& actual, const Array& expected, double tolerance);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SUPPORT_TESTING_H_
