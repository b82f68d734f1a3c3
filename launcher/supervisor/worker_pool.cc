#include "launcher/supervisor/worker_pool.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "core/base/resources.h"
#include "launcher/system/cores.h"

namespace lockstep {
namespace {

// A killed process that had much memory takes a while to end.
constexpr absl::Duration kMemoryKillWindow = absl::Seconds(5);

absl::StatusOr<Fd> OpenLog(const WorkerSpec& spec, int slot) {
  if (spec.log_paths.empty()) return CreateMemoryFile("lockstep-log");
  const std::string& path = spec.log_paths[slot];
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

absl::StatusOr<WorkerPool> WorkerPool::Create(const WorkerSpec& spec, const Access& access) {
  WorkerPool workers;
  LS_TRY_ASSIGN(workers.job_, CreateMemoryFile("lockstep-job"));
  LS_TRY(At("the job's text", WriteAll(workers.job_, spec.job_text)));
  WorkerOptions& options = workers.options_ = spec.worker;
  LS_TRY_ASSIGN(workers.access_, CreateMemoryFile("lockstep-access"));
  LS_TRY(At("the job's token", WriteAll(workers.access_, PackAccess(access))));
  options.access_descriptor = workers.access_.get();
  options.job_descriptor = workers.job_.get();
  for (const auto& [path, file] : spec.files.descriptors())
    options.files.emplace_back(file.get(), path);
  workers.slots_.resize(spec.ranks);
  for (int slot = 0; slot < spec.ranks; ++slot) {
    LS_TRY_ASSIGN(workers.slots_[slot].log, OpenLog(spec, slot));
  }
  if (spec.binds_cores) {
    const auto shares = DivideCores(AllowedCores(), spec.ranks, options.threads, SystemRoot());
    for (size_t slot = 0; slot < shares.size(); ++slot) workers.slots_[slot].cores = shares[slot];
  }
  workers.memory_kills_ = CountOutOfMemoryKills();
  return workers;
}

absl::Status WorkerPool::Start(const Member& member) {
  Slot& slot = slots_.at(member.id.local_rank);
  LS_TRY_ASSIGN(const Fd activity, CreateMemoryFile("lockstep-activity"));
  LS_TRY_ASSIGN(activities_[std::pair(member.id, member.incarnation)], Activity::In(activity));
  Fd line;
  LS_TRY_ASSIGN(slot.line, WorkerChannel::Create(line));
  slot.exit_reason.reset();
  options_.channel_descriptor = line.get();
  options_.node = member.id.node;
  options_.round = member.round;
  options_.slot = member.id.local_rank;
  options_.incarnation = member.incarnation;
  options_.activity_descriptor = activity.get();
  std::vector<int> inherited = {job_.get(), access_.get(), activity.get(), line.get()};
  for (const auto& [descriptor, path] : options_.files) inherited.push_back(descriptor);
  slot.log_start = lseek(slot.log.get(), 0, SEEK_END);
  const CoreBinding binding(slot.cores);
  LS_TRY_ASSIGN(Child child, Child::Start(WorkerArguments(options_), slot.log, inherited));
  slot.member = member;
  slot.member.pid = child.pid();
  if (stopping_) child.Signal(SIGUSR1);
  slot.process.emplace(std::move(child));
  return absl::OkStatus();
}

WorkerPool::Slot* WorkerPool::Find(const Member& member) {
  const auto is_it = [&](const Slot& slot) {
    return slot.line && slot.member.id == member.id &&
           slot.member.incarnation == member.incarnation;
  };
  const auto found = std::ranges::find_if(slots_, is_it);
  return found == slots_.end() ? nullptr : &*found;
}

void WorkerPool::Kill(const Member& member) {
  Slot* slot = Find(member);
  if (slot == nullptr) return;
  if (slot->process) slot->process->Signal(SIGKILL);
  slot->line.reset();
}

void WorkerPool::Read(Slot& slot) {
  if (!slot.line) return;
  for (ChannelMessage& message : slot.line->Read()) {
    if (message.kind == ChannelMessage::Kind::kExitReason) {
      slot.exit_reason = static_cast<ExitReason>(message.number);
    } else {
      heard_.emplace_back(slot.member, std::move(message));
    }
  }
}

std::vector<std::pair<Member, ChannelMessage>> WorkerPool::Listen() {
  for (Slot& slot : slots_) Read(slot);
  return std::exchange(heard_, {});
}

void WorkerPool::Answer(const Member& member, std::optional<Range> writers) {
  if (const Slot* slot = Find(member)) slot->line->Answer(writers);
}

void WorkerPool::AskToStop() {
  stopping_ = true;
  for (const Slot& slot : slots_) {
    if (slot.process) slot.process->Signal(SIGUSR1);
  }
}

std::vector<WorkerExit> WorkerPool::Reap() {
  SampleOutOfMemoryKills();
  std::vector<WorkerExit> exits;
  for (Slot& slot : slots_) {
    const std::optional<Child::End> end = slot.process ? slot.process->Reap() : std::nullopt;
    if (!end) continue;
    Read(slot);
    exits.push_back(Explain(slot, *end));
    exits.back().exit_reason = slot.exit_reason;
    slot.line.reset();
    slot.process.reset();
  }
  return exits;
}

std::vector<Member> WorkerPool::Suspended() const {
  std::vector<Member> members;
  for (const Slot& slot : slots_) {
    if (slot.process && slot.process->IsSuspended()) members.push_back(slot.member);
  }
  return members;
}

std::vector<Member> WorkerPool::Running() const {
  std::vector<Member> members;
  for (const Slot& slot : slots_) {
    if (slot.process) members.push_back(slot.member);
  }
  return members;
}

bool WorkerPool::any_closing() const {
  return std::ranges::any_of(slots_,
                             [](const Slot& slot) { return slot.process && slot.exit_reason; });
}

bool WorkerPool::any_computing() const {
  return std::ranges::any_of(Running(), [&](const Member& member) {
    const Strings doing = LastActivity(member);
    return doing == Strings{"step"} || doing == Strings{"evaluation"} || doing.back() == "save";
  });
}

Strings WorkerPool::LastActivity(const Member& member) const {
  const auto found = activities_.find({member.id, member.incarnation});
  return found == activities_.end() ? Strings() : found->second.Describe();
}

// A worker that stopped for a reason of its own would do so again, and so would its replacement.
WorkerExit WorkerPool::Explain(const Slot& slot, const Child::End& end) const {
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

void WorkerPool::SampleOutOfMemoryKills() {
  if (absl::Now() < next_sample_) return;
  next_sample_ = absl::Now() + kMemoryKillWindow;
  earlier_memory_kills_ = std::exchange(memory_kills_, CountOutOfMemoryKills());
}

}  // namespace lockstep
