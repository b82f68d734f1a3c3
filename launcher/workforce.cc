#include "launcher/workforce.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "core/base/resources.h"

namespace lockstep {
namespace {

// A killed process that had much memory takes a while to end.
constexpr absl::Duration kMemoryKillWindow = absl::Seconds(5);

absl::StatusOr<Fd> OpenLog(const Launch& launch, int slot) {
  if (launch.log_paths.empty()) return CreateMemoryFile("lockstep-log");
  const std::string& path = launch.log_paths[slot];
  Fd log(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!log.valid()) return SystemError("cannot create ", path);
  return log;
}

// The line in which a worker that could not tell the coordinator said why it was stopping.
std::string LastWords(const Fd& log, size_t start) {
  const auto mapping = Mapping::Create(log, Mapping::Access::kRead);
  if (!mapping.ok() || start > (*mapping)->bytes().size()) return "";
  std::string words;
  for (const std::string_view line : absl::StrSplit((*mapping)->bytes().substr(start), '\n')) {
    for (const char* sign : {"stopped: ", "lockstep: ", "Check failed: ", "what(): "}) {
      if (!absl::StrContains(line, sign)) continue;
      words = absl::StrCat("; its log says: ", line.substr(line.find(sign)));
    }
  }
  return words;
}

}  // namespace

absl::StatusOr<Workforce> Workforce::Create(const Launch& launch, const std::string& coordinator) {
  Workforce workforce;
  LS_TRY_ASSIGN(workforce.job_, CreateMemoryFile("lockstep-job"));
  LS_TRY(At("the job's text", WriteAll(workforce.job_, launch.job_text)));
  WorkerOptions& options = workforce.options_ = launch.worker;
  options.coordinator = coordinator;
  options.job_descriptor = workforce.job_.get();
  for (const auto& [path, file] : launch.files.descriptors())
    options.files.emplace_back(file.get(), path);
  workforce.slots_.resize(launch.membership.ranks);
  for (int slot = 0; slot < launch.membership.ranks; ++slot) {
    LS_TRY_ASSIGN(workforce.slots_[slot].log, OpenLog(launch, slot));
  }
  workforce.memory_kills_ = CountOutOfMemoryKills();
  return workforce;
}

absl::Status Workforce::Start(const Member& member) {
  Slot& slot = slots_.at(member.id.slot);
  LS_TRY_ASSIGN(const Fd activity, CreateMemoryFile("lockstep-activity"));
  LS_TRY_ASSIGN(activities_[std::pair(member.id.slot, member.incarnation)], Activity::In(activity));
  options_.slot = member.id.slot;
  options_.incarnation = member.incarnation;
  options_.activity_descriptor = activity.get();
  std::vector<int> inherited = {job_.get(), activity.get()};
  for (const auto& [descriptor, path] : options_.files) inherited.push_back(descriptor);
  slot.log_start = lseek(slot.log.get(), 0, SEEK_END);
  LS_TRY_ASSIGN(Child child, Child::Start(WorkerArguments(options_), slot.log, inherited));
  slot.member = member;
  slot.member.pid = child.pid();
  if (stopping_) child.Signal(SIGUSR1);
  slot.process.emplace(std::move(child));
  return absl::OkStatus();
}

void Workforce::Kill(const Member& member) const {
  const Slot& slot = slots_.at(member.id.slot);
  if (slot.process && slot.member.incarnation == member.incarnation) slot.process->Signal(SIGKILL);
}

void Workforce::AskToStop() {
  stopping_ = true;
  for (const Slot& slot : slots_) {
    if (slot.process) slot.process->Signal(SIGUSR1);
  }
}

std::vector<Workforce::Exit> Workforce::Reap() {
  SampleOutOfMemoryKills();
  std::vector<Exit> exits;
  for (Slot& slot : slots_) {
    const std::optional<Child::End> end = slot.process ? slot.process->Reap() : std::nullopt;
    if (!end) continue;
    exits.push_back(Explain(slot, *end));
    slot.process.reset();
  }
  return exits;
}

std::vector<Member> Workforce::Suspended() const {
  std::vector<Member> members;
  for (const Slot& slot : slots_) {
    if (slot.process && slot.process->IsSuspended()) members.push_back(slot.member);
  }
  return members;
}

bool Workforce::any_running() const {
  return std::ranges::any_of(slots_, [](const Slot& slot) { return slot.process.has_value(); });
}

Strings Workforce::LastActivity(const Member& member) const {
  const auto found = activities_.find({member.id.slot, member.incarnation});
  return found == activities_.end() ? Strings() : found->second.Describe();
}

// A worker that stopped for a reason of its own would do so again, and so would its replacement.
Workforce::Exit Workforce::Explain(const Slot& slot, const Child::End& end) const {
  if (end.signal == SIGKILL && CountOutOfMemoryKills() > earlier_memory_kills_) {
    return {slot.member,
            "was killed by the system for lack of memory; lower train.micro_batch_size or use "
            "fewer ranks",
            true};
  }
  if (end.signal == SIGBUS)
    return {slot.member, end.how + " (was a data file shortened while in use?)", true};
  const std::string words = LastWords(slot.log, slot.log_start);
  if (end.status == kDeviceLostStatus) return {slot.member, "lost its device" + words, false};
  return {slot.member, end.how + words, end.signal == 0 || !words.empty()};
}

void Workforce::SampleOutOfMemoryKills() {
  if (absl::Now() < next_sample_) return;
  next_sample_ = absl::Now() + kMemoryKillWindow;
  earlier_memory_kills_ = std::exchange(memory_kills_, CountOutOfMemoryKills());
}

}  // namespace lockstep
