#include "launcher/cli/command_line.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

ExitCode Main(int argc, char** argv) {
  PrepareProcess();
  try {
    const ExitCode code = RunCommandLine(argc, argv);
    if (std::cout.flush()) return code;
    return PrintError(ExitCode::kFailed, SystemError("cannot write to standard output"));
  } catch (const std::exception& error) {  // The system refused memory or a thread.
    return PrintError(ExitCode::kFailed, absl::InternalError(absl::StrCat(
                                             error.what(), "; check the limits in `ulimit -a`")));
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return static_cast<int>(lockstep::Main(argc, argv)); }
