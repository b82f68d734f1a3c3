// A rank catches up with its peers, and then trains, evaluates and saves with them. The state that
// it holds lasts from group to group.

#include <unistd.h>

#include <array>
#include <chrono>

#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/train/trainer.h"
#include "launcher/job_file/memory.h"
#include "launcher/protocol/events.h"
#include "launcher/system/log.h"
#include "launcher/system/process.h"
#include "launcher/system/signals.h"
#include "launcher/worker/peer_rendezvous.h"
#include "launcher/worker/profiler.h"
#include "launcher/worker/rank_times.h"
#include "launcher/worker/repairs.h"
#include "launcher/worker/state_files.h"
#include "launcher/worker/straggler_detector.h"
#include "launcher/worker/task.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;
using Phase = Activity::Phase;

// Weights that have diverged would otherwise have every step skipped, to the end of the run.
constexpr int kMaxSkipsInARow = 100;

class TrainingTask : public WorkerTask {
 public:
  explicit TrainingTask(const WorkerParts& parts)
      : parts_(parts),
        rules_(parts.file.job.checkpoint),
        repairs_(parts.registry, parts.file, parts.launcher) {}

  absl::Status Prepare(Mode mode) {
    const WorkerConfig& config = parts_.config;
    for (const auto& [descriptor, path] : config.files) inputs_.Adopt(path, Fd(descriptor));
    PlanOptions sizes = PlanOptionsOf(parts_.file, config.ranks, mode);
    sizes.max_ranks = config.max_ranks;
    LS_TRY_ASSIGN(plan_, JobPlan::Create(parts_.registry, parts_.file.job, sizes, inputs_));
    LS_TRY_ASSIGN(replica_, Replica::Create(*plan_, parts_.device));
    if (mode == Mode::kEvaluation) return absl::OkStatus();
    files_.emplace(*plan_, config.folder,
                   Provenance{config.run, config.job_text, config.fingerprints,
                              DescribePlatform(parts_.device)},
                   parts_.launcher);
    LS_TRY_ASSIGN(saver_, Saver::Create(*plan_, parts_.device, [this](const Snapshot& snapshot) {
                    parts_.activity.SetWriting(true);
                    absl::Status status = files_->Write(snapshot);
                    parts_.activity.SetWriting(false);
                    return status;
                  }));
    return absl::OkStatus();
  }

  absl::StatusOr<Next> RunIn(const Group& group, Range writers) override {
    writers_ = writers;
    absl::StatusOr<Next> next = ConnectAndWork(group);
    LS_TRY(AdviseOnMemory(*plan_, next.status()));
    return next;
  }

  // A save that is under way is from before any error, and still good.
  void Finish() override {
    if (saver_) saver_->Wait().IgnoreError();
  }

 private:
  absl::StatusOr<Next> ConnectAndWork(const Group& group) {
    if (group.assignment.generation > 1) parts_.activity.Enter(Phase::kRecovery);
    LS_TRY(AgreeOnRepairs(group));
    LS_TRY_ASSIGN(auto connected,
                  repairs_.Connect(*group.rendezvous, parts_.device, parts_.fault_injector,
                                   parts_.activity.step(), group.assignment.must_stop));
    Timeline* const timeline = parts_.config.profiles ? &profiler_.emplace().timeline() : nullptr;
    const std::unique_ptr<Communicator> communicator =
        Trace(std::move(connected), parts_.activity.trace(), timeline);
    absl::StatusOr<Next> next = Work({parts_.device, *communicator, *group.rendezvous, timeline},
                                     group.assignment.must_stop);
    if (saver_) repairs_.Note(saver_->status(), parts_.activity.step());
    if (!Repairs::CanTry(next.status())) return next;
    repairs_.Note(next.status(), parts_.activity.step());
    return AsFault(FaultKindOf(next.status()), absl::AbortedError(next.status().message()));
  }

  absl::Status AgreeOnRepairs(const Group& group) {
    if (!saver_) return repairs_.Agree(*group.rendezvous, {}).status();
    LS_TRY_ASSIGN(agreement_, repairs_.Agree(*group.rendezvous,
                                             {saver_->agreed_step(), saver_->holds_unsaved_best(),
                                              replica_->position_if_any()}));
    if (agreement_.rolls_back) LS_TRY(saver_->RollBack(*replica_));
    std::shared_ptr<Rendezvous> channel = group.background;
    if (parts_.config.is_in_cluster) {  // Saves must go on while the coordinator is away.
      LS_TRY_ASSIGN(channel,
                    ConnectPeerRendezvous(parts_.registry, group.rendezvous, parts_.device));
    }
    saver_->Attach(channel, writers_);
    return absl::OkStatus();
  }

  absl::StatusOr<Next> Work(const RankContext& rank, bool must_stop) {
    // Best weights that only some ranks hold must be on disk before the others take them for saved.
    if (agreement_.unsaved_best) LS_TRY(saver_->Wait());
    LS_TRY(replica_->Synchronize(rank, [&]() -> absl::StatusOr<std::optional<HostState>> {
      if (files_) return files_->Load(rank.rendezvous, writers_, parts_.config.came_late);
      if (rank.rendezvous.rank() > 0) return std::nullopt;
      return InitialState(*plan_);
    }));
    parts_.activity.SetStep(position().steps);
    if (must_stop) return saver_ ? SaveAnd(Next::kStop) : Next::kStop;
    const auto tap = [&](Stream& stream, Region& gradient) {
      return parts_.fault_injector.OnGradient(stream, gradient);
    };
    LS_TRY_ASSIGN(const auto trainer, Trainer::Create(*replica_, rank, {.tap = tap}));
    Log("ready after ", Plural(position().steps, "step"));
    if (saver_) {
      LS_TRY(saver_->KeepFirstCopy(*replica_));
      return Train(rank, *trainer);
    }
    LS_TRY_ASSIGN(const EvalReport report, Evaluate(*trainer));
    parts_.launcher.AddRecord(EvalEvent(report));
    return Next::kFinish;
  }

  absl::StatusOr<Next> Train(const RankContext& rank, Trainer& trainer) {
    last_work_ = {};
    if (profiler_) profiler_->Plan(position().steps, plan_->total_steps(), rank.rendezvous.size());
    rank_times_ = {};
    LS_TRY_ASSIGN(Votes votes, OwnVotes(position().steps));
    LS_TRY_ASSIGN(votes, trainer.ballot().Hold(votes));
    votes.regroup = 0;  // Every group makes a step, however fast newcomers come.
    while (true) {
      LS_TRY(saver_->status());
      if (profiler_ && profiler_->IsDue(position().steps, /*is_stopping=*/votes.stop > 0))
        LS_TRY(ReportProfile(rank));
      if (votes.stop > 0) return SaveAnd(Next::kStop);
      if (votes.best_unsaved > 0) LS_TRY(ForgetUnsavedBest(rank.rendezvous));
      if (!position().settled) LS_TRY(Settle(trainer, votes));
      if (position().steps == plan_->total_steps()) return SaveAnd(Next::kFinish);
      // The others may be about to get the same signal.
      if (votes.depart > 0)
        return SaveAnd(stop_is_asked_ && parts_.config.departs ? Next::kDepart : Next::kRegroup);
      if (votes.regroup > 0) return Next::kRegroup;
      LS_TRY_ASSIGN(votes, Step(rank, trainer));
    }
  }

  // On what to do after `step`.
  absl::StatusOr<Votes> OwnVotes(int64_t step) {
    if (const std::optional<std::string> signal =
            stop_is_asked_ ? std::nullopt : PendingStopSignal()) {
      stop_is_asked_ = true;
      LS_TRY(parts_.launcher.Notify(notice::StopAsked{*signal}));
    }
    const int64_t period = plan_->max_ranks() > 1 ? plan_->job().checks.replicas_every_steps : 0;
    const auto vote = [](bool yes) { return yes ? 1 : 0; };
    return Votes{
        .stop = vote(stop_is_asked_ && !parts_.config.departs),
        .save = vote(absl::FromChrono(Clock::now() - last_checkpoint_) >= rules_.every),
        .regroup = vote(parts_.coordinator.newcomer_waits()),
        .depart = vote(stop_is_asked_ && parts_.config.departs),
        .compare_replicas = vote(comparison_is_owed_ || (period > 0 && step % period == 0)),
        .still_saving = vote(saver_->is_busy()),
        .best_unsaved = vote(files_->TakeUnsavedBest()),
        .microseconds = last_work_.microseconds,
        .samples = last_work_.samples};
  }

  // Gives the ranks' votes.
  absl::StatusOr<Votes> Step(const RankContext& rank, Trainer& trainer) {
    const int64_t step = position().steps + 1;
    const Clock::time_point start = Clock::now();
    const absl::Duration waited_before = parts_.activity.time_in_collectives();
    parts_.activity.Enter(Phase::kStep);
    parts_.activity.SetStep(step);
    const Timeline::Scope timed =
        profiler_ ? profiler_->TimeStep(step) : Timeline::Scope(nullptr, 0);
    if (!previous_end_) previous_end_ = start;
    LS_TRY(parts_.fault_injector.BeforeStep(step, replica_->stream(),
                                            &replica_->variables().region()));
    LS_TRY_ASSIGN(const Votes own, OwnVotes(step));
    Votes votes = own;
    LS_TRY_ASSIGN(const StepReport report, trainer.Step(&votes));
    const Clock::time_point end = Clock::now();
    parts_.launcher.AddRecord(
        StepEvent(report, absl::FromChrono(end - std::exchange(*previous_end_, end))));
    LS_TRY(NoteSkip(report));

    const int self = rank.communicator.rank();
    const int ranks = rank.communicator.size();
    const absl::Duration waited = parts_.activity.time_in_collectives() - waited_before;
    last_work_ = {.microseconds = absl::ToInt64Microseconds(absl::FromChrono(end - start) - waited),
                  .samples = plan_->ShareOf(self, ranks).Samples(report.samples).size()};
    if (const std::optional<std::string> slow = pace_.Judge(own, votes, ranks)) {
      const std::string text =
          absl::StrCat("rank ", self, " (pid ", getpid(), " on ", HostName(), ") ", *slow);
      LS_TRY(parts_.launcher.Notify(notice::Finding{
          step, AsFault(fault::kStall, absl::DeadlineExceededError(text), std::array{self})}));
    }
    LS_TRY_ASSIGN(const auto pace, rank_times_.Add(step - 1, own, votes, rank.communicator));
    if (pace) parts_.launcher.AddRecord(PaceEvent(*pace));
    return votes;
  }

  absl::Status ReportProfile(const RankContext& rank) {
    LS_TRY_ASSIGN(std::vector<RankProfile> profiles, profiler_->Collect(rank, replica_->stream()));
    if (profiles.empty() || writers_.size() == 0 || rank.communicator.rank() != writers_.begin)
      return absl::OkStatus();
    return parts_.launcher.Notify(notice::Profiles{std::move(profiles)});
  }

  absl::Status NoteSkip(const StepReport& report) {
    const absl::Status& why = report.skipped;
    skips_in_a_row_ = why.ok() ? 0 : skips_in_a_row_ + 1;
    if (why.ok()) return why;
    if (skips_in_a_row_ == kMaxSkipsInARow) {
      return AsFault(
          fault::kNonFinite,
          NonFinite(why.message(), ", and ", kMaxSkipsInARow,
                    " steps in a row have been skipped; lower optimizer.lr or normalize the data"),
          FaultRanksOf(why));
    }
    parts_.launcher.AddRecord(FindingEvent(why, report.step, "skip", "all ranks skip the step"));
    return absl::OkStatus();
  }

  absl::StatusOr<EvalReport> Evaluate(Trainer& trainer) {
    parts_.activity.Enter(Phase::kEvaluation);
    const Clock::time_point start = Clock::now();
    LS_TRY_ASSIGN(const EvalReport report, trainer.Evaluate());
    if (previous_end_) *previous_end_ += Clock::now() - start;
    Log("evaluated after step ", report.step, ": ", FormatEval(report));
    return report;
  }

  // Later evaluations then have to beat what is on the disk, not what could not be written.
  absl::Status ForgetUnsavedBest(Rendezvous& rendezvous) {
    const std::optional<double> own = files_->ReadBestValue();
    LS_TRY_ASSIGN(
        const StateVersions offers,
        CompareVersions(rendezvous, "best on disk", StateVersion{{.best = own}}, kSetupTimeout));
    position().best = offers.latest().position.best;
    return absl::OkStatus();
  }

  // The position changes only once all is done, so that a later group does it all or not at all.
  absl::Status Settle(Trainer& trainer, const Votes& votes) {
    SaveOrder order = {.position = position()};
    RunPosition& next = order.position;
    next.settled = true;
    if (plan_->EvaluatesAfter(next.steps)) {
      LS_TRY_ASSIGN(const EvalReport report, Evaluate(trainer));
      // Before the save, whose report takes the records along: no checkpoint is ahead of the
      // metrics.
      parts_.launcher.AddRecord(EvalEvent(report));
      if (rules_.best) {
        const double value = *report.Metric(rules_.best->metric);
        order.best =
            !next.best || (rules_.best->maximize ? value > *next.best : value < *next.best);
        if (order.best) next.best = value;
      }
    }
    const bool is_last = next.steps == plan_->total_steps();  // The final save follows.
    const bool is_due = rules_.every_steps && next.steps % *rules_.every_steps == 0;
    order.checkpoint = (is_due || votes.save > 0) && !is_last;
    // A comparison alone is not worth waiting for a slow disk.
    comparison_is_owed_ = votes.compare_replicas > 0 && !is_last;
    if (order.best || order.checkpoint || (comparison_is_owed_ && votes.still_saving == 0))
      LS_TRY(Save(order));
    position() = next;
    return absl::OkStatus();
  }

  absl::Status Save(const SaveOrder& order) {
    parts_.activity.Enter(Phase::kSave);
    LS_TRY(saver_->Save(*replica_, order));
    comparison_is_owed_ = false;
    if (order.checkpoint) last_checkpoint_ = Clock::now();
    return absl::OkStatus();
  }

  absl::StatusOr<Next> SaveAnd(Next next) {
    const bool finished = next == Next::kFinish;
    if (finished || position().steps > plan_->job().start.steps) {
      LS_TRY(Save({.position = position(), .checkpoint = true, .model = finished}));
    }
    LS_TRY(saver_->Wait());
    return next;
  }

  RunPosition& position() { return replica_->position(); }

  const WorkerParts parts_;
  const CheckpointSpec& rules_;
  InputFiles inputs_;
  std::unique_ptr<JobPlan> plan_;
  std::unique_ptr<Replica> replica_;
  std::optional<StateFiles> files_;  // These two are absent if the job only evaluates.
  std::unique_ptr<Saver> saver_;
  Range writers_;
  Repairs repairs_;
  Repairs::Agreement agreement_;
  StragglerDetector pace_;
  std::optional<Profiler> profiler_;  // Of this group.
  RankTimes rank_times_;
  Votes last_work_;
  bool stop_is_asked_ = false;
  bool comparison_is_owed_ = false;
  int skips_in_a_row_ = 0;
  Clock::time_point last_checkpoint_ = Clock::now();
  std::optional<Clock::time_point> previous_end_;  // Of a step, moved on by evaluations.
};

}  // namespace

TaskOrError CreateTrainingTask(const WorkerParts& parts, Mode mode) {
  auto task = std::make_unique<TrainingTask>(parts);
  LS_TRY(task->Prepare(mode));
  return task;
}

}  // namespace lockstep
