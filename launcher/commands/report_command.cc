#include <unistd.h>

#include "launcher/commands/commands.h"
#include "launcher/report/page.h"
#include "launcher/run/names.h"
#include "launcher/run/report_mark.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Each folder's own name, or its path as given if another has the same name.
Strings NamesOf(const Strings& folders) {
  Strings own;
  for (const std::string& folder : folders) {
    std::error_code ignored;
    own.push_back((fs::absolute(folder, ignored) / "").lexically_normal().parent_path().filename());
  }
  Strings names;
  for (size_t i = 0; i < own.size(); ++i)
    names.push_back(std::ranges::count(own, own[i]) == 1 ? own[i] : folders[i]);
  return names;
}

}  // namespace

ExitCode ReportCommand(const ReportOptions& options) {
  const Strings names = NamesOf(options.folders);
  std::vector<NamedHistory> runs;
  for (size_t i = 0; i < names.size(); ++i) {
    absl::StatusOr<History> history = History::Read(options.folders[i]);
    if (!history.ok()) return PrintError(ExitCode::kBadInput, history.status());
    runs.push_back({names[i], *std::move(history)});
  }
  const fs::path path = options.output.empty()
                            ? fs::path(options.folders.front()) / run_file::kReport
                            : fs::path(options.output);
  if (Exists(path) && !IsOurReport(path)) {
    return PrintError(ExitCode::kBadInput,
                      Invalid(path.string(), " is in the way, and is not a Lockstep report; ",
                              "remove it, or name another file with --output"));
  }
  for (const NamedHistory& run : runs) {
    for (const std::string& warning : run.history.warnings)
      std::cerr << "Warning: " << warning << "\n";
  }
  // A browser that reloads meanwhile gets the earlier page or the new one.
  const absl::Status written = ReplaceFile(path, FormatPage(runs), run_file::DraftSuffix(getpid()));
  if (!written.ok()) {
    return PrintError(ExitCode::kFailed,
                      Invalid(written.message(), "; choose another place with --output"));
  }
  std::cout << "Wrote " << path.string() << "\n";
  return ExitCode::kDone;
}

}  // namespace lockstep
