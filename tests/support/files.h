#ifndef LOCKSTEP_TESTS_SUPPORT_FILES_H_
#define LOCKSTEP_TESTS_SUPPORT_FILES_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "tests/support/testing.h"

namespace lockstep::test {

// Runs each test in a new, empty current directory, and restores the environment after it.
class InTempFolder : public testing::Test {
 protected:
  InTempFolder();
  ~InTempFolder() override;

  // Sets or removes an environment variable, until the test ends.
  static void SetVariable(const std::string& name, const std::optional<std::string>& value);

  const std::filesystem::path start_folder_ = std::filesystem::current_path();

 private:
  std::filesystem::path folder_;
  Strings environment_;
};

using Arrays = std::map<std::string, Array>;

void WriteText(const std::string& path, std::string_view bytes);
std::string ReadText(const std::string& path);

// A version 1 .npy file with the given header dict and data.
std::string NpyBytes(std::string dict, std::string_view data);
void WriteNpy(const std::string& path, const Array& array, DType dtype = DType::kF32);

void WriteWeights(const std::string& path, const Arrays& weights);
Arrays ParseArrays(std::string_view safetensors);

testing::AssertionResult Close(const Arrays& actual, const Arrays& expected, double tolerance);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SUPPORT_FILES_H_
