// For each line of input, which names a job file, prints one line: "ok", or why the parser refuses
// it. Unlike `lockstep check` it opens no data, and takes a fraction of a millisecond.

#include <iostream>

#include "absl/strings/str_replace.h"
#include "launcher/job_file/job_file.h"
#include "launcher/job_file/overlay.h"
#include "launcher/job_file/plugins.h"
#include "lockstep/builtins.h"

namespace lockstep {
namespace {

absl::Status Parse(Registry& registry, const std::string& path) {
  LS_TRY_ASSIGN(YamlNode tree, LoadJobTree(path, {}));
  LS_TRY(LoadPlugins(tree, registry));
  return ReadJobFile(registry, std::move(tree)).status();
}

}  // namespace
}  // namespace lockstep

int main() {
  lockstep::Registry registry = lockstep::BuiltinRegistry();
  for (std::string path; std::getline(std::cin, path);) {
    const absl::Status status = lockstep::Parse(registry, path);
    std::cout << (status.ok() ? "ok" : absl::StrReplaceAll(status.message(), {{"\n", " "}})) << "\n"
              << std::flush;
  }
}
