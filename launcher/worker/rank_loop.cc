#include "launcher/worker/rank_loop.h"

#include "core/base/text.h"
#include "launcher/events.h"
#include "launcher/process.h"
#include "launcher/worker/log.h"

namespace lockstep {

using Phase = Activity::Phase;

absl::StatusOr<std::unique_ptr<RankLoop>> RankLoop::Create(const Parts& parts) {
  std::unique_ptr<RankLoop> loop(new RankLoop(parts));
  LS_TRY_ASSIGN(loop->replica_, Replica::Create(parts.plan, parts.device));
  if (parts.files == nullptr) return loop;
  const auto write = [parts](const Snapshot& snapshot) {
    parts.activity.SetWriting(true);
    absl::Status status = parts.files->Write(snapshot);
    parts.activity.SetWriting(false);
    return status;
  };
  LS_TRY_ASSIGN(loop->saver_, Saver::Create(parts.device, parts.plan.state_bytes(), write));
  return loop;
}

absl::StatusOr<RankLoop::Next> RankLoop::RunIn(const Group& group) {
  if (group.assignment.generation > 1) parts_.activity.Enter(Phase::kRecovery);
  LS_TRY_ASSIGN(auto connected, parts_.communicator.connect(*group.rendezvous, parts_.device));
  const std::unique_ptr<Communicator> communicator = parts_.activity.Watch(std::move(connected));
  const RankContext rank = {parts_.device, *communicator, *group.rendezvous};
  LS_TRY(CatchUp(group, rank));
  if (group.assignment.must_stop) return SaveAndLeave(/*finished=*/false);
  LS_TRY_ASSIGN(const auto trainer, Trainer::Create(*replica_, rank));
  Log("ready after ", Plural(replica_->position().steps, "step"));
  if (saver_) return Train(rank, *trainer);
  LS_TRY_ASSIGN(const EvalReport report, Evaluate(*trainer));
  parts_.coordinator.AddRecord(EvalEvent(report));
  return Next::kLeave;
}

absl::Status RankLoop::CatchUp(const Group& group, const RankContext& rank) {
  if (!saver_) return replica_->Synchronize(rank, [&] { return InitialState(parts_.plan); });
  saver_->Attach(group.background);
  // Best weights that only some ranks hold must be on disk before the others take them for saved.
  if (rules_.best) LS_TRY(saver_->Wait());
  LS_TRY(replica_->Synchronize(rank, [&] { return parts_.files->Load(); }));
  parts_.coordinator.SetStep(replica_->position().steps);
  return absl::OkStatus();
}

absl::StatusOr<RankLoop::Next> RankLoop::Train(const RankContext& rank, Trainer& trainer) {
  LS_TRY_ASSIGN(Ballot ballot, Ballot::Create(rank));
  const RunPosition& position = replica_->position();
  const int64_t steps_before = position.steps;
  while (true) {
    LS_TRY(saver_->status());
    LS_TRY_ASSIGN(const Wishes own, OwnWishes(/*may_regroup=*/position.steps > steps_before));
    LS_TRY_ASSIGN(const Wishes wishes, ballot.Hold(own));
    if (wishes.stop) return SaveAndLeave(/*finished=*/false);
    if (!position.settled) LS_TRY(Settle(trainer, wishes.save));
    if (position.steps == parts_.plan.total_steps()) return SaveAndLeave(/*finished=*/true);
    if (wishes.regroup) return Next::kRegroup;
    LS_TRY(Step(trainer));
  }
}

absl::StatusOr<Wishes> RankLoop::OwnWishes(bool may_regroup) {
  if (const std::optional<std::string> signal =
          stop_is_asked_ ? std::nullopt : PendingStopSignal()) {
    stop_is_asked_ = true;
    LS_TRY(parts_.coordinator.Report(
        EncodeReport({.kind = Report::Kind::kStopAsked, .text = *signal})));
  }
  return Wishes{.stop = stop_is_asked_,
                .save = absl::FromChrono(Clock::now() - last_checkpoint_) >= rules_.every,
                .regroup = may_regroup && parts_.coordinator.newcomer_waits()};
}

absl::Status RankLoop::Step(Trainer& trainer) {
  parts_.activity.Enter(Phase::kStep);
  parts_.coordinator.SetStep(replica_->position().steps + 1);
  if (!step_start_) step_start_ = Clock::now();
  LS_TRY_ASSIGN(const StepReport report, trainer.Step());
  const Clock::time_point end = Clock::now();
  parts_.coordinator.AddRecord(
      StepEvent(report, absl::FromChrono(end - std::exchange(*step_start_, end))));
  return absl::OkStatus();
}

absl::StatusOr<EvalReport> RankLoop::Evaluate(Trainer& trainer) {
  parts_.activity.Enter(Phase::kEvaluation);
  const Clock::time_point start = Clock::now();
  LS_TRY_ASSIGN(const EvalReport report, trainer.Evaluate());
  if (step_start_) *step_start_ += Clock::now() - start;
  Log("evaluated after step ", report.step, ": ", FormatEval(report));
  return report;
}

// The position changes only once all is done, so that a later group does it all or not at all.
absl::Status RankLoop::Settle(Trainer& trainer, bool save_is_wished) {
  SaveOrder order = {.position = replica_->position()};
  RunPosition& next = order.position;
  next.settled = true;
  std::optional<std::string> record;
  if (parts_.plan.EvaluatesAfter(next.steps)) {
    LS_TRY_ASSIGN(const EvalReport report, Evaluate(trainer));
    record = EvalEvent(report);
    if (rules_.best) {
      const double value = *report.Metric(rules_.best->metric);
      order.best = !next.best || (rules_.best->maximize ? value > *next.best : value < *next.best);
      if (order.best) next.best = value;
    }
  }
  const bool is_due = rules_.every_steps && next.steps % *rules_.every_steps == 0;
  order.checkpoint = (is_due || save_is_wished) && next.steps < parts_.plan.total_steps();
  // Before the save, whose report takes the records along: no checkpoint is ahead of the metrics.
  if (record) parts_.coordinator.AddRecord(*std::move(record));
  if (order.best || order.checkpoint) LS_TRY(Save(order));
  replica_->position() = next;
  return absl::OkStatus();
}

absl::Status RankLoop::Save(const SaveOrder& order) {
  parts_.activity.Enter(Phase::kSave);
  LS_TRY(saver_->Save(*replica_, order));
  if (order.checkpoint) last_checkpoint_ = Clock::now();
  return absl::OkStatus();
}

absl::StatusOr<RankLoop::Next> RankLoop::SaveAndLeave(bool finished) {
  if (!saver_) return Next::kLeave;
  const RunPosition& position = replica_->position();
  if (finished || position.steps > parts_.plan.job().start.steps) {
    LS_TRY(Save({.position = position, .checkpoint = true, .model = finished}));
  }
  LS_TRY(saver_->Wait());
  return Next::kLeave;
}

}  // namespace lockstep
