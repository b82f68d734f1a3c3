#include "tests/support/scenario.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "core/base/file.h"

namespace lockstep::test {

Process::Process(const Strings& command) {
  static int count = 0;
  output_stem_ = absl::StrCat(testing::TempDir(), "/process-", getpid(), "-", ++count);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_addopen(&actions, stream,
                                     absl::StrCat(output_stem_, ".", stream).c_str(),
                                     O_WRONLY | O_CREAT | O_TRUNC, 0600);
  }
  // As from a terminal, even if the tests run under nohup.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);

  std::vector<char*> argv;
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  CHECK_EQ(posix_spawnp(&pid_, argv[0], &actions, &attributes, argv.data(), environ), 0) << argv[0];
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
}

Process::~Process() {
  if (ended_) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

Result Process::Wait() {
  int status = 0;
  WaitUntil([&] { return waitpid(pid_, &status, WNOHANG) == pid_; });
  ended_ = true;
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
          ReadText(output_stem_ + ".1"), ReadText(output_stem_ + ".2")};
}

void WaitUntil(const std::function<bool()>& done) {
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (!done()) {
    if (absl::Now() > deadline) throw std::runtime_error("waited a minute in vain");
    absl::SleepFor(absl::Milliseconds(5));
  }
}

bool IsAlive(pid_t pid) {
  const auto status = ReadFile(absl::StrCat("/proc/", pid, "/status"), 1 << 20);
  return status.ok() && !absl::StrContains(*status, "State:\tZ");
}

Strings Scenario::Command(const std::string& arguments) const {
  Strings command = absl::StrSplit(arguments, ' ', absl::SkipEmpty());
  command.insert(command.begin(), start_folder_ / "launcher/lockstep");
  return command;
}

Arrays Scenario::Train(int ranks, const std::string& more_arguments) const {
  NoteRanks(ranks);
  const Result result = Lockstep(
      absl::StrCat("train job.yaml --output run --overwrite -n ", ranks, " ", more_arguments));
  if (result.code != 0) throw std::runtime_error("training failed: " + result.err);
  return ParseArrays(ReadText("run/model.safetensors"));
}

std::unique_ptr<Process> Scenario::StartEndless(int ranks,
                                                const std::string& more_arguments) const {
  NoteRanks(ranks);
  std::filesystem::remove_all("run");
  auto process = std::make_unique<Process>(Command(
      absl::StrCat("train job.yaml --output run --set train.steps=1e9 --set data.eval=null -n ",
                   ranks, " ", more_arguments)));
  WaitUntil([] {
    return absl::StrContains(ReadFile("run/metrics.jsonl", 1 << 30).value_or(""), "\"step\"");
  });
  return process;
}

void Scenario::WriteJob(const Array& inputs, const Array& targets, const std::string& rest) {
  WriteNpy("x.npy", inputs);
  WriteNpy("y.npy", targets);
  WriteText("job.yaml", R"(data:
  train: {format: npy, inputs: x.npy, targets: y.npy}
  eval: {format: npy, inputs: x.npy, targets: y.npy})" +
                            rest);
}

void Scenario::WriteClassifier(int64_t samples) {
  auto random = SeededRandom();
  const Array inputs = Array::Normal({samples, 4}, random);
  WriteJob(inputs, Array::Below({samples}, 3, random), R"(
model:                                               # 4
  layers:
    - {type: linear, name: hidden, out_features: 8}  # 6
    - {type: tanh}
    - {type: linear, name: head, out_features: 3}    # 8
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}                      # 10
train: {batch_size: 4, epochs: 2}
)");
}

std::vector<Json> Scenario::Events(const std::string& kind) {
  Strings lines = absl::StrSplit(ReadText("run/metrics.jsonl"), '\n');
  lines.pop_back();  // Empty, or still being written.
  std::vector<Json> events;
  for (const std::string& line : lines) {
    if (absl::StrContains(line, "{\"event\":\"" + kind)) events.push_back(Json::parse(line));
  }
  return events;
}

std::vector<double> Scenario::Field(const std::string& kind, const std::string& field) {
  std::vector<double> values;
  for (const Json& event : Events(kind)) values.push_back(event.at(field));
  return values;
}

std::vector<pid_t> Scenario::WorkerPids() {
  std::vector<pid_t> pids;
  const Json membership = Events("membership").at(0);
  for (const Json& rank : membership.at("ranks")) pids.push_back(rank.at("pid"));
  return pids;
}

}  // namespace lockstep::test
