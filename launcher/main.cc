#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "launcher/cli/command_line.h"
#include "launcher/system/output_relay.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

ExitCode Main(int argc, char** argv) {
  PrepareProcess();
  const absl::Cleanup finish_output = [] {
    std::cout.flush();
    FinishRelay(STDOUT_FILENO);
    FinishRelay(STDERR_FILENO);
  };
  try {
    return RunCommandLine(argc, argv);
  } catch (const std::exception& error) {  // The system refused memory or a thread.
    return PrintError(ExitCode::kFailed, absl::InternalError(absl::StrCat(
                                             error.what(), "; check the limits in `ulimit -a`")));
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return static_cast<int>(lockstep::Main(argc, argv)); }
