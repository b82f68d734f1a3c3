// libFuzzer's entry points. LOCKSTEP_FUZZ_TARGET names the parser. The last argument is the folder
// of the corpus, to which the target's samples are added, or a file to run.

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "tests/fuzz/targets.h"

namespace {

lockstep::test::FuzzTarget target;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const char* name = std::getenv("LOCKSTEP_FUZZ_TARGET");
  const auto targets = lockstep::test::FuzzTargets();
  CHECK(name != nullptr && targets.contains(name)) << "set LOCKSTEP_FUZZ_TARGET to a parser's name";
  target = targets.at(name);
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  for (size_t i = 0; std::filesystem::is_directory(corpus) && i < target.samples.size(); ++i) {
    std::ofstream(corpus / absl::StrCat("sample-", i), std::ios::binary) << target.samples[i];
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target.parse({reinterpret_cast<const char*>(data), size}).IgnoreError();
  return 0;
}
