#include "launcher/supervisor/supervisor.h"

#include <array>
#include <csignal>
#include <deque>

#include "absl/functional/overload.h"
#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "core/base/pausable_timer.h"
#include "launcher/protocol/encoding.h"
#include "launcher/supervisor/worker_pool.h"
#include "launcher/system/signals.h"
#include "launcher/system/time_scale.h"

namespace lockstep {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(50);
// Once the job is over, how long workers get to send their last records and errors.
constexpr absl::Duration kGracePeriod = absl::Milliseconds(750);
// The same for workers that have yet to offer their state, or whose libraries are closing down.
constexpr absl::Duration kClosingPeriod = absl::Seconds(10);
// How long a worker waits for this launcher to learn of the worker's group.
constexpr absl::Duration kEnterGroupTimeout = absl::Seconds(5);
// How long the coordinator is away before the user is told.
const absl::Duration kAwayAfter = Scaled(absl::Seconds(1));
// How long workers that were asked to stop may wait for a coordinator that is away, or in a stall.
const absl::Duration kLongestStop = Scaled(absl::Seconds(5));
// After an outage a worker may reach the coordinator first, and exit on learning that its machine
// was dropped. Its launcher has this long to learn the same.
constexpr absl::Duration kLongestReconnection = absl::Seconds(7);

const char* TaskName(TaskKind task) {
  constexpr std::array kNames = {"train", "eval", "bench", "doctor", "trial"};
  return kNames.at(static_cast<size_t>(task));
}

// Runs one round on this machine.
class Supervisor {
 public:
  Supervisor(const WorkerSpec& spec, Machine& machine, JobObserver& observer, WorkerPool workers)
      : spec_(spec),
        machine_(machine),
        link_(machine.link()),
        observer_(observer),
        workers_(std::move(workers)) {}

  // Gives nothing if the job has gone on without this machine.
  absl::StatusOr<std::optional<Outcome>> Run() {
    round_ = link_.AskFor(spec_.round);
    PausableTimer since_start;
    std::optional<PausableTimer> since_end;
    while (true) {
      const bool goes_on = HandleSignals(machine_.signals().Wait(kPollPeriod));
      LS_TRY_ASSIGN(const MachineLink::View view, Poll());
      if (view.is_dropped && !IsEnding())
        return IsStopping() ? std::optional(Stopped()) : std::nullopt;
      if (!goes_on || (outcome_.stop_signal && !saves())) {
        gave_up_ = absl::OkStatus();
        break;
      }
      if (since_start.Elapsed() > spec_.timeout)
        return absl::DeadlineExceededError("it hung for " + absl::FormatDuration(spec_.timeout));
      if (!IsEnding()) WatchCoordinator(view);
      if (!IsEnding()) WatchStall();
      AnswerOffers(/*is_away=*/!view.trouble.ok());
      if (!IsEnding()) continue;
      if (!since_end || IsSavingAlone()) since_end.emplace();
      const bool takes_long = workers_.any_closing() || AwaitsOffer();
      if (since_end->Elapsed() > (takes_long ? kClosingPeriod : kGracePeriod)) break;
      if (workers_.any_running()) continue;
      LS_TRY(gave_up_);
      link_.Refresh(kGracePeriod);  // The last workers may have improved the account of a failure.
      LS_TRY(Poll().status());
      break;
    }
    LS_TRY(gave_up_);
    if (outcome_.ending && outcome_.ending->failure && outcome_.ending->failure->lost) {
      outcome_.during = workers_.LastActivity(*outcome_.ending->failure->lost);
    }
    return outcome_;
  }

 private:
  // A worker that waits for the reply to its EnterGroup.
  struct Entering {
    Member member;
    int64_t generation;
    PausableTimer waited;
  };

  bool IsEnding() const { return outcome_.ending || !gave_up_.ok(); }
  bool saves() const { return spec_.worker.task == TaskKind::kTrain; }
  bool IsStopping() const { return outcome_.stop_signal.has_value(); }
  Outcome Stopped() const {
    return {.stop_signal = outcome_.stop_signal, .ending = Ending(), .has_departed = true};
  }

  // Gives false if the job must end at once.
  bool HandleSignals(const std::vector<int>& signals) {
    for (const int signal : signals) {
      Stop(SignalName(signal), /*is_own=*/true);
      if (signal == SIGINT && ++interrupts_ > 1) return false;
    }
    return true;
  }

  // `is_own` means that the signal came to this machine rather than to another.
  void Stop(const std::string& signal, bool is_own) {
    if (IsStopping()) return;
    outcome_.stop_signal = signal;
    outcome_.has_departed = is_own && spec_.worker.departs;
    if (is_own && !outcome_.has_departed) link_.TellOfStop(signal);
    workers_.AskToStop();
    observer_.OnStopping(signal, outcome_.has_departed);
  }

  // Messages are handled before the cluster's events, since workers send a group's records before
  // they do anything that ends the group.
  absl::StatusOr<MachineLink::View> Poll() {
    MachineLink::View view = link_.Look();
    LS_TRY(view.refusal);
    if (view.is_in_round && !has_started_) LS_TRY(StartWorkers(view.is_sharded));
    exits_ = workers_.Reap();
    LS_TRY_ASSIGN(const auto messages, workers_.Receive());
    for (const auto& [member, message] : messages) LS_TRY(Handle(member, message));
    if (!view.stopped_by.empty()) Stop(view.stopped_by, /*is_own=*/false);
    // A machine that has given up is out of the job, whose orders must not end its save.
    if (gave_up_.ok()) {
      for (const ClusterEvent& event : view.events) LS_TRY(Handle(event));
    }
    ReplyToEntering();
    for (const WorkerExit& exit : exits_) {
      observer_.OnWorkerGone(exit.member.pid);
      if (last_exit_ && last_exit_->exit_reason == ExitReason::kFinished) continue;
      last_exit_ = exit;
    }
    if (!gave_up_.ok()) return view;  // Nor must its workers' exits end the job for the others.
    if (has_started_) link_.TellOfWorkers(workers_.Running(), workers_.Suspended(), exits_);
    if (view.ending) outcome_.ending = view.ending;
    if (outcome_.has_departed && !outcome_.ending && !workers_.any_running())
      outcome_.ending = Ending();
    return view;
  }

  absl::Status StartWorkers(bool is_sharded) {
    if (spec_.round.is_sharded && !is_sharded) {
      return Invalid(
          "the job fits in this machine's memory only if it is sharded, but it is running ",
          "unsharded; start it again with train.shard: true");
    }
    if (is_sharded && !spec_.round.is_sharded)
      observer_.OnNote(
          "the job shards its state (train.shard: auto), as it would not fit on another machine");
    workers_.SetSharding(is_sharded);
    has_started_ = true;
    for (int local_rank = 0; local_rank < spec_.ranks; ++local_rank) {
      LS_TRY(workers_.Start(
          {.id = {HostName(), local_rank, machine_.assignment().node}, .round = round_}));
    }
    return absl::OkStatus();
  }

  // WorkerPool keeps the reasons for exits to itself.
  absl::Status Handle(const Member& member, const WorkerMessage& message) {
    idle_ = PausableTimer();
    is_stalled_ = false;
    const auto* enter = std::get_if<EnterGroup>(&message);
    if (enter != nullptr && enter->generation == kNoGroup) {
      offers_.push_back(member);
    } else if (enter != nullptr) {
      entering_.push_back({member, enter->generation});
      if (enter->generation > generation_) link_.Refresh(absl::ZeroDuration());
    } else if (const auto* notice = std::get_if<Notice>(&message)) {
      if (const auto* stop = std::get_if<notice::StopAsked>(notice))
        Stop(stop->signal, /*is_own=*/true);
      LS_TRY(observer_.OnNotice(*notice));
      workers_.Reply(member, {writers_});
    } else if (const auto* request = std::get_if<SaveRequest>(&message)) {
      workers_.Reply(member, {.save_step = observer_.PlanSave(*request)});
    } else if (const auto& numbered = std::get<NumberedRecord>(message);
               numbered.generation == generation_ && numbered.index == records_) {
      ++records_;
      return observer_.OnRecord(numbered.record);
    }
    return absl::OkStatus();
  }

  // A worker may learn of a group before its launcher does, and then has to wait.
  void ReplyToEntering() {
    for (auto worker = entering_.begin(); worker != entering_.end();) {
      if (worker->generation > generation_ && worker->waited.Elapsed() < kEnterGroupTimeout) {
        ++worker;
        continue;
      }
      workers_.Reply(worker->member,
                     {worker->generation == generation_ ? std::optional(writers_) : std::nullopt});
      worker = entering_.erase(worker);
    }
  }

  // Workers save alone only once no group can save any more, and one at a time. The next is thus
  // wanted only if the first has failed or was a step behind.
  void AnswerOffers(bool is_away) {
    if (!IsEnding() && !(is_away && offers_.size() >= workers_.Running().size())) return;
    while (!offers_.empty() && !IsSavingAlone()) {
      const Member worker = offers_.front();
      offers_.pop_front();
      has_answered_offer_ = true;
      const bool is_wanted = IsStateSound() && observer_.WantsState(workers_.StepOf(worker));
      if (is_wanted) lone_saver_ = worker.pid;
      workers_.Reply(worker, {Range{0, is_wanted ? 1 : 0}});
    }
  }

  bool IsSavingAlone() const {
    return std::ranges::count(workers_.Running(), lone_saver_, &Member::pid) > 0;
  }

  bool IsStateSound() const {
    if (!outcome_.ending || !outcome_.ending->failure) return true;
    return LeavesStateSound(outcome_.ending->failure->kind, outcome_.ending->failure->status);
  }

  bool AwaitsOffer() const {
    return !has_answered_offer_ && IsStateSound() &&
           workers_.Any([](const Activity& worker) { return worker.step() > 0; });
  }

  absl::Status Handle(const ClusterEvent& event) {
    absl::Status status;
    std::visit(absl::Overload{
                   [&](const decision::Formed& group) { status = BeginGroup(event.time, group); },
                   [&](const decision::Evict& order) { workers_.Kill(order.member); },
                   [&](const decision::Start& order) { StartReplacement(order.member); },
                   [&](const decision::Survived& fault) {
                     const std::optional<Member>& lost = fault.failure.lost;
                     observer_.OnFault(event.time, fault,
                                       lost ? workers_.LastActivity(*lost) : Strings());
                   },
                   [&](const ClusterEvent::Stall& stall) {
                     is_stalled_ = true;
                     observer_.OnStall(event.time, stall.failure);
                   }},
               event.what);
    return status;
  }

  absl::Status BeginGroup(absl::Time time, const decision::Formed& group) {
    const bool has_missed_one = generation_ > 0 && group.generation > generation_ + 1;
    generation_ = group.generation;
    records_ = 0;
    LS_TRY(observer_.OnGroup(time, group));
    const auto own = std::ranges::equal_range(group.members, machine_.assignment().node, {},
                                              [](const Member& member) { return member.id.node; });
    writers_ = observer_.keeps_folder()
                   ? Range{own.begin() - group.members.begin(), own.end() - group.members.begin()}
                   : Range{0, 0};
    // A group without this machine may save newer files, which its snapshot must not replace.
    return own.empty() || has_missed_one ? workers_.DiscardSnapshot() : absl::OkStatus();
  }

  void StartReplacement(Member member) {
    if (member.id.node != machine_.assignment().node) return;
    member.round = round_;
    if (const absl::Status status = workers_.Start(member); !status.ok()) {
      exits_.push_back({member, absl::StrCat("did not start: ", status.message())});
    }
  }

  // Training goes on without the coordinator, but a wait for it must end. This tells the user of an
  // outage, and ends the round if nothing is left to do or nothing gets done.
  void WatchCoordinator(const MachineLink::View& view) {
    const bool is_away = !view.trouble.ok() || !view.waits_for.empty();
    if (!is_away || workers_.Any(&Activity::IsComputing)) idle_ = PausableTimer();
    if (!is_away) away_ = PausableTimer();
    const std::string state =
        view.trouble.ok() ? view.waits_for
                          : absl::StrCat("the coordinator at ", machine_.address(), " is away");
    if (has_started_ && machine_.placement().is_cluster()) {
      if (is_away && away_.Elapsed() > kAwayAfter && std::exchange(last_note_, state) != state) {
        observer_.OnNote(
            state + (view.trouble.ok()
                         ? ""
                         : "; training goes on, but recovery from a fault has to wait for it"));
      }
      if (!is_away && !std::exchange(last_note_, "").empty())
        observer_.OnNote("the coordinator is back");
    }
    if (!is_away || !last_exit_ || workers_.any_running() || machine_.serves_coordinator()) {
      alone_ = PausableTimer();
    } else if (last_exit_->exit_reason || IsStopping() || alone_.Elapsed() > kLongestReconnection) {
      outcome_.ending = EndingAfter(*last_exit_);
    }
    const bool hurries = IsInAHurry();
    const absl::Duration limit = hurries ? kLongestStop : machine_.join_timeout();
    if (outcome_.ending || idle_.Elapsed() <= limit) return;
    GiveUp(absl::StrCat("gave up after ", absl::FormatDuration(limit), " without progress",
                        hurries ? "" : " (cluster.join_timeout)", ": ", state));
  }

  // A rank that is stuck must not keep the ranks that wait for it from saving on a signal.
  void WatchStall() {
    const auto waits = [](const Activity& worker) { return !worker.IsComputing(); };
    if (!is_stalled_ || !IsInAHurry() || !workers_.Any(waits)) stalled_stop_ = PausableTimer();
    if (stalled_stop_.Elapsed() > kLongestStop)
      GiveUp(absl::StrCat("stopped by ", *outcome_.stop_signal, " in a stall"));
  }

  // A worker that is in a save may be waiting for another machine's disk, so it is given time.
  bool IsInAHurry() const {
    return IsStopping() && !workers_.Any([](const Activity& worker) {
      return worker.phase() == Activity::Phase::kSave;
    });
  }

  void GiveUp(std::string_view why) {
    workers_.OrderToGiveUp();
    gave_up_ = absl::CancelledError(why);
  }

  // Infers the job's ending from the last worker's exit, when the coordinator cannot be asked.
  static Ending EndingAfter(const WorkerExit& exit) {
    if (exit.exit_reason) return {.finished = exit.exit_reason == ExitReason::kFinished};
    return {Failure{.kind = fault::kRankLost,
                    .status = absl::UnavailableError(
                        "while the coordinator was away, this machine's last worker " + exit.how)}};
  }

  const WorkerSpec& spec_;
  Machine& machine_;
  MachineLink& link_;
  JobObserver& observer_;
  WorkerPool workers_;
  int round_ = 0;
  bool has_started_ = false;
  int interrupts_ = 0;
  std::vector<WorkerExit> exits_;  // Those found in the current poll.
  std::optional<WorkerExit> last_exit_;
  Outcome outcome_;
  absl::Status gave_up_;     // Why this machine has stopped waiting for the others.
  bool is_stalled_ = false;  // No worker has sent anything since the coordinator told of a stall.
  PausableTimer stalled_stop_;

  std::deque<Member> offers_;  // The workers that have offered their state, and await the reply.
  bool has_answered_offer_ = false;
  int lone_saver_ = 0;  // The pid of the latest worker whose state was wanted.

  // These describe the latest group. `records_` counts the records that have been passed on.
  int64_t generation_ = 0;
  int64_t records_ = 0;
  Range writers_;
  std::vector<Entering> entering_;

  // Each timer counts only while the coordinator is away.
  PausableTimer away_;
  PausableTimer idle_;     // Since a worker last computed or sent anything.
  PausableTimer alone_;    // Since this machine's last worker ended.
  std::string last_note_;  // What the user was last told of the outage.
};

}  // namespace

absl::StatusOr<Outcome> Supervise(WorkerSpec spec, Machine& machine, JobObserver& observer) {
  spec.round.name =
      absl::StrCat(TaskName(spec.worker.task), " ", absl::StrJoin(spec.worker.communicators, " "));
  spec.round.plan = EncodeMessage(RoundPlan{spec.worker.communicators});
  spec.round.takes_newcomers = spec.worker.task == TaskKind::kTrain;
  spec.worker.coordinator = machine.address();
  spec.worker.access = machine.placement().access;
  // The others cannot go on without the machine that serves their coordinator.
  spec.worker.departs =
      spec.round.takes_newcomers && machine.placement().is_elastic && !machine.serves_coordinator();
  while (true) {
    spec.worker.came_late = machine.missed_round().has_value();
    LS_TRY(observer.OnAssignment(machine));
    LS_TRY_ASSIGN(WorkerPool workers, WorkerPool::Create(spec));
    LS_TRY_ASSIGN(const std::optional<Outcome> outcome,
                  Supervisor(spec, machine, observer, std::move(workers)).Run());
    if (outcome) return *outcome;
    if (!spec.round.takes_newcomers)
      return absl::UnavailableError("this machine was cut off, and the job has gone on without it");
    observer.OnNote(
        "this machine was cut off, and the job has gone on without it; joining it again");
    LS_TRY(machine.JoinAgain());
  }
}

}  // namespace lockstep
