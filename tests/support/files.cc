#include "tests/support/files.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "core/base/file.h"
#include "core/tensor/safetensors.h"

namespace lockstep::test {

InTempFolder::InTempFolder() {
  std::string name = testing::TempDir() + "/case-XXXXXX";
  PCHECK(mkdtemp(name.data()) != nullptr);
  folder_ = name;
  std::filesystem::current_path(folder_);
  for (char** entry = environ; *entry != nullptr; ++entry) environment_.emplace_back(*entry);
}

void InTempFolder::SetVariable(const std::string& name, const std::optional<std::string>& value) {
  value ? setenv(name.c_str(), value->c_str(), /*replace=*/1) : unsetenv(name.c_str());
}

InTempFolder::~InTempFolder() {
  clearenv();
  for (const std::string& entry : environment_) {
    const size_t equals = entry.find('=');
    SetVariable(entry.substr(0, equals), entry.substr(equals + 1));
  }
  std::filesystem::current_path(start_folder_);
  // A failed test leaves its logs.
  if (!testing::Test::HasFailure()) std::filesystem::remove_all(folder_);
}

void WriteText(const std::string& path, std::string_view bytes) {
  std::filesystem::create_directories(std::filesystem::absolute(path).parent_path());
  CHECK(std::ofstream(path, std::ios::binary) << bytes) << path;
}

std::string ReadText(const std::string& path) { return Must(ReadFile(path, 1 << 30)); }

std::string NpyBytes(std::string dict, std::string_view data) {
  dict.append(63 - (dict.size() + 10) % 64, ' ') += '\n';
  const std::string length = {static_cast<char>(dict.size() % 256),
                              static_cast<char>(dict.size() / 256)};
  return absl::StrCat(std::string_view("\x93NUMPY\x01\x00", 8), length, dict, data);
}

void WriteNpy(const std::string& path, const Array& array, DType dtype) {
  std::string sizes;
  for (const int64_t size : array.shape) absl::StrAppend(&sizes, size, ", ");
  WriteText(path,
            NpyBytes(absl::StrCat("{'descr': '<", IsFloating(dtype) ? "f" : "i", SizeOf(dtype),
                                  "', 'fortran_order': False, 'shape': (", sizes, "), }"),
                     array.ToBytes(dtype)));
}

void WriteWeights(const std::string& path, const Arrays& weights) {
  std::map<std::string, std::string> bytes;
  NamedTensors tensors;
  for (const auto& [name, array] : weights) {
    bytes[name] = array.ToBytes(DType::kF32);
    tensors[name] = {{DType::kF32, array.shape}, bytes[name].data()};
  }
  WriteText(path, SafetensorsFile(tensors).Join());
}

Arrays ParseArrays(std::string_view safetensors) {
  Arrays arrays;
  for (const auto& [name, view] : Must(ParseSafetensors(safetensors))) {
    arrays[name] = Array::From(view);
  }
  return arrays;
}

testing::AssertionResult Close(const Arrays& actual, const Arrays& expected, double tolerance) {
  if (actual.size() != expected.size() || actual.empty()) {
    return testing::AssertionFailure() << actual.size() << " tensors against " << expected.size();
  }
  for (const auto& [name, array] : expected) {
    if (auto close = Close(actual.at(name), array, tolerance); !close) {
      return close << " in " << name;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace lockstep::test
