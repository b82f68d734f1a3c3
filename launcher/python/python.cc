#include "launcher/python/python.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "absl/time/clock.h"
#include "core/base/pausable_timer.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The current directory is taken off the path, so that no file of the user's stands in for a
// module.
constexpr const char* kBootstrap = R"(import sys
if sys.version_info < (3, 10): sys.exit("Lockstep needs Python 3.10 or later")
sys.path = [folder for folder in sys.argv[3:] + sys.path if folder]
sys.dont_write_bytecode = True
from importlib import import_module
import_module(sys.argv[2]).serve(int(sys.argv[1])))";

constexpr std::string_view kChoosePython =
    "set LOCKSTEP_PYTHON to a Python of version 3.10 or later, after pip install transformers "
    "jinja2 (or pyarrow, for Parquet) in it, or install Lockstep's wheel with the extra "
    "lockstep[text], lockstep[parquet] or lockstep[pretrained]";

fs::path ProgramPath() {
  std::error_code ignored;
  return fs::read_symlink("/proc/self/exe", ignored);
}

std::string ChoosePython() {
  const char* chosen = std::getenv("LOCKSTEP_PYTHON");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  const fs::path of_wheel = ProgramPath().parent_path() / "lockstep-python";
  return Exists(of_wheel) ? of_wheel.string() : "python3";
}

// Gives the folder that holds the package that came with this program. It is empty if there is
// none, and Python then looks among its own packages.
fs::path PythonPackageFolder() {
  const fs::path program = ProgramPath();
  // The first is an installation's, and the second is where Bazel puts it.
  for (const fs::path& folder : {program.parent_path().parent_path() / "share/lockstep/python",
                                 fs::path(program.string() + ".runfiles/lockstep/python")}) {
    if (Exists(folder / "lockstep/service.py")) return folder;
  }
  return {};
}

}  // namespace

absl::StatusOr<Python> StartImporter() {
  LS_TRY_ASSIGN(Python python, Python::Start({}, "lockstep.pretrained.service"));
  LS_TRY(python.Call("use_program", {{"path", ProgramPath().string()}}).status());
  return python;
}

absl::StatusOr<Python> Python::Start(std::vector<int> inherited, const std::string& module) {
  std::string program = ChoosePython();
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("cannot start ", program);
  }
  Fd ours(ends[0]);
  const Fd theirs(ends[1]);
  inherited.push_back(theirs.get());
  signal(SIGCHLD, SIG_DFL);  // If it were inherited as ignored, the child's status would be lost.
  LS_TRY_ASSIGN(Child child,
                Child::StartCommand({program, "-c", kBootstrap, absl::StrCat(theirs.get()), module,
                                     PythonPackageFolder().string()},
                                    inherited));
  return Python(std::move(program), std::move(child), std::move(ours));
}

absl::StatusOr<std::string> Python::Exchange(const nlohmann::json& call) {
  const std::string line =
      call.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace) + "\n";
  if (!WriteAll(channel_, line).ok()) return ExplainEnd();
  std::string reply;
  for (std::array<char, 4096> buffer; !reply.ends_with('\n');) {
    pollfd watched = {channel_.get(), POLLIN};
    const bool is_ready = poll(&watched, 1, /*timeout=*/100) > 0;
    child_.ShowOutput();
    if (!is_ready) continue;
    const ssize_t count = read(channel_.get(), buffer.data(), buffer.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return ExplainEnd();
    reply.append(buffer.data(), count);
  }
  return reply;
}

absl::Status Python::ExplainEnd() {
  std::optional<Child::End> end = child_.Reap();
  for (PausableTimer timer; !end && timer.Elapsed() < absl::Seconds(5); end = child_.Reap())
    absl::SleepFor(absl::Milliseconds(1));
  child_.ShowOutput();
  if (end && end->status == Child::kCannotRun) {
    return Invalid("tokenizers, Parquet, the Hub and the importer need Python, but ", program_,
                   " cannot be run; ", kChoosePython);
  }
  return absl::UnavailableError(
      absl::StrCat(program_, " ", end ? end->how : "fell silent", " before it answered",
                   end && end->signal != 0 ? "" : absl::StrCat("; ", kChoosePython)));
}

}  // namespace lockstep
