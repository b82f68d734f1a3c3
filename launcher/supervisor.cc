#include "launcher/supervisor.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "core/cluster/coordinator.h"
#include "launcher/events.h"
#include "launcher/process.h"
#include "launcher/worker.h"

namespace lockstep {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(50);
// After a failure, how long workers get to hand in their records and their side of the story.
constexpr absl::Duration kGracePeriod = absl::Milliseconds(750);

absl::StatusOr<Fd> OpenLog(const Launch& launch, int slot) {
  if (launch.log_paths.empty()) return CreateMemoryFile("lockstep-log");
  const std::string& path = launch.log_paths[slot];
  Fd log(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!log.valid()) return SystemError("cannot create ", path);
  return log;
}

// The line in which a worker that could not tell the coordinator said why it was stopping.
std::string LastWords(const Fd& log) {
  const auto mapping = Mapping::Create(log, Mapping::Access::kRead);
  if (!mapping.ok()) return "";
  std::string words;
  for (const std::string_view line : absl::StrSplit((*mapping)->bytes(), '\n')) {
    for (const char* sign : {"stopped: ", "lockstep: ", "Check failed: ", "what(): "}) {
      if (!absl::StrContains(line, sign)) continue;
      words = absl::StrCat("; its log says: ", line.substr(line.find(sign)));
    }
  }
  return words;
}

class Supervisor {
 public:
  Supervisor(const Launch& launch, Coordinator& coordinator,
             const std::function<absl::Status(const std::string&)>& on_event)
      : launch_(launch), coordinator_(coordinator), on_event_(on_event) {}

  absl::Status StartWorkers() {
    LS_TRY_ASSIGN(const Fd job, CreateMemoryFile("lockstep-job"));
    LS_TRY(At("the job's text", WriteAll(job, launch_.job_text)));
    WorkerOptions options = {.coordinator = coordinator_.address(),
                             .threads = launch_.threads,
                             .job_descriptor = job.get(),
                             .model_path = launch_.model_path};
    std::vector<int> inherited = {job.get()};
    for (const auto& [path, file] : launch_.files.descriptors()) {
      options.files.emplace_back(file.get(), path);
      inherited.push_back(file.get());
    }
    for (; options.slot < launch_.membership.ranks; ++options.slot) {
      LS_TRY_ASSIGN(Fd log, OpenLog(launch_, options.slot));
      LS_TRY_ASSIGN(Child child, Child::Start(WorkerArguments(options), log, inherited));
      workers_.push_back({std::move(child), std::move(log)});
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Outcome> Watch(SignalWatch& signals) {
    Outcome outcome;
    absl::Time deadline = absl::InfiniteFuture();
    do {
      outcome.stop_signal = signals.Wait(kPollPeriod);
      ReportExits();
      LS_TRY(ForwardEvents());
      outcome.failure = coordinator_.Snapshot().failure();
      if (outcome.failure) deadline = std::min(deadline, absl::Now() + kGracePeriod);
    } while (!outcome.stop_signal && absl::Now() < deadline &&
             std::ranges::any_of(workers_, [](const Worker& w) { return w.process.running(); }));
    // A signal to the whole process group can reach the workers first.
    if (outcome.failure && !outcome.stop_signal) outcome.stop_signal = signals.Wait({});
    if (outcome.stop_signal) outcome.failure.reset();
    return outcome;
  }

 private:
  struct Worker {
    Child process;
    Fd log;
  };

  void ReportExits() {
    for (int slot = 0; slot < std::ssize(workers_); ++slot) {
      if (const std::optional<std::string> how = workers_[slot].process.Reap()) {
        coordinator_.ReportExit({HostName(), slot}, *how + LastWords(workers_[slot].log));
      }
    }
  }

  // Takes the records first, so that the group that made them is sure to be announced before them.
  absl::Status ForwardEvents() {
    const std::vector<std::string> records = coordinator_.TakeRecords();
    const Membership group = coordinator_.Snapshot();
    if (std::exchange(generation_, group.generation()) != group.generation()) {
      LS_TRY(on_event_(MembershipEvent(group, coordinator_.formed_at(), launch_.communicator)));
    }
    for (const std::string& record : records) LS_TRY(on_event_(record));
    return absl::OkStatus();
  }

  const Launch& launch_;
  Coordinator& coordinator_;
  const std::function<absl::Status(const std::string&)>& on_event_;
  std::vector<Worker> workers_;
  int64_t generation_ = 0;
};

}  // namespace

absl::StatusOr<Outcome> Supervise(const Launch& launch,
                                  const std::function<absl::Status(const std::string&)>& on_event) {
  LS_TRY_ASSIGN(SignalWatch signals, SignalWatch::Create());
  LS_TRY_ASSIGN(const auto coordinator, Coordinator::Start(launch.membership));
  Supervisor supervisor(launch, *coordinator, on_event);
  LS_TRY(supervisor.StartWorkers());
  return supervisor.Watch(signals);
}

}  // namespace lockstep
