#include "core/train/session.h"

#include "core/base/fault.h"
#include "core/train/changed_data.h"
#include "core/train/early_stopping.h"

namespace lockstep {
namespace {

// Weights that have diverged would otherwise have every step skipped, to the end of the run.
constexpr int kMaxSkipsInARow = 100;

// A group of one rank.
class LoneRendezvous final : public Rendezvous {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  absl::Status health() const override { return absl::OkStatus(); }
  NetworkLocation location() const override { return {}; }
  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view, std::string_view value,
                                                    absl::Duration) override {
    return std::vector{std::string(value)};
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Session>> Session::Create(const JobPlan& plan, Device& device,
                                                         StateStore& store,
                                                         SnapshotMemory snapshot) {
  std::unique_ptr<Session> session(new Session(plan, store));
  LS_TRY_ASSIGN(session->replica_, Replica::Create(plan.layout(), plan.frozen(), device));
  const auto write = [&store](const Snapshot& taken) { return store.Write(taken); };
  LS_TRY_ASSIGN(session->saver_, Saver::Create(plan.layout(), std::move(snapshot), device, write,
                                               std::bind_front(&StateStore::WriteShard, &store)));
  return session;
}

absl::StatusOr<Session::Outcome> Session::Run(const RankContext& rank, SessionObserver& observer,
                                              std::optional<Outcome> at_once) {
  LS_TRY(Synchronize(rank, observer, /*trains=*/!at_once));
  if (!replica_->position_if_any()) {
    LS_TRY(saver_->Wait());
    return *at_once;
  }
  observer.OnSynchronized();
  peers_ = &rank.communicator;
  has_audits_ = HasAudits(plan_, rank);
  if (at_once) {
    if (has_audits_ && !position().audited) LS_TRY(AuditWithoutTraining(rank));
    return SaveAndEnd(*at_once, observer);
  }
  const auto tap = [&](Stream& stream, Region& gradient) {
    return observer.OnGradient(stream, gradient);
  };
  LS_TRY_ASSIGN(const auto trainer, Trainer::Create(plan_, *replica_, rank, {.tap = tap}));
  LS_TRY_ASSIGN(const std::vector<Fallback> fallbacks, trainer->FindFallbacks());
  for (const Fallback& fallback : fallbacks) observer.OnFallback(fallback);
  LS_TRY(saver_->KeepFirstCopy(*replica_, peers_));
  // The snapshots that are left may lack shards, so new ones are taken after the first step.
  if (plan_.layout().is_sharded() && !position().audited)
    comparison_is_owed_ = audit_is_owed_ = true;
  observer.OnReady();
  absl::StatusOr<Outcome> outcome = Train(*trainer, rank.rendezvous, observer);
  if (IsChangedData(outcome.status()))
    LS_TRY(AuditSaveAndEnd(*trainer, Outcome::kStop, observer).status());
  return outcome;
}

absl::Status Session::Synchronize(const RankContext& rank, SessionObserver& observer, bool trains) {
  bool is_lost = false;
  bool has_loaded = false;
  const auto load = [&] {
    has_loaded = true;
    return store_.Load(rank.rendezvous);
  };
  const auto roll_back = [&] {
    is_lost = true;
    return saver_->RollBack(*replica_);
  };
  LS_TRY(replica_->Synchronize(rank, load, {plan_.fewest_shards(), trains, roll_back}));
  return is_lost ? observer.OnShardLost(has_loaded) : absl::OkStatus();
}

absl::Status Session::SaveAlone(bool has_finding) {
  saver_->Wait().IgnoreError();
  saver_->Inspect();
  if (has_finding || IsDamage(replica_->Verify())) {
    LS_TRY(saver_->RollBack(*replica_));
    if (!replica_->position_if_any()) return absl::DataLossError("no state has passed the checks");
  }
  // This rank's shards replace the snapshot, and the machine's other ranks may never add the rest.
  if (replica_->shards() != nullptr && !replica_->shards()->claim().is_whole())
    saver_->OrderCheckpoint({plan_.job().start.steps + 1, position().steps});
  saver_->Attach({std::make_shared<LoneRendezvous>()});
  if (position().steps > plan_.job().start.steps) {
    LS_TRY(saver_->Save(*replica_, {.position = position(), .checkpoint = true, .is_last = true},
                        /*peers=*/nullptr));
  }
  return saver_->Wait();
}

absl::StatusOr<Session::Outcome> Session::Train(Trainer& trainer, Rendezvous& rendezvous,
                                                SessionObserver& observer) {
  LS_TRY_ASSIGN(Votes own, VoteAfter(position().steps, observer));
  LS_TRY_ASSIGN(Votes sum, trainer.ballot().Hold(own));
  sum.regroup = 0;  // Every group makes a step, however fast new ranks arrive.
  while (true) {
    LS_TRY(saver_->status());
    LS_TRY(observer.OnBallot(sum));
    if (sum.stop > 0) return AuditSaveAndEnd(trainer, Outcome::kStop, observer);
    if (sum.best_unsaved > 0) LS_TRY(ForgetUnsavedBest(rendezvous));
    if (!position().settled) LS_TRY(Settle(trainer, sum, observer));
    if (plan_.EndsAt(position())) return AuditSaveAndEnd(trainer, Outcome::kFinish, observer);
    // A departure is worth a save, since the other ranks may be about to get the same signal.
    if (sum.depart > 0)
      return AuditSaveAndEnd(trainer, own.depart > 0 ? Outcome::kDepart : Outcome::kRegroup,
                             observer);
    if (sum.regroup > 0) return Outcome::kRegroup;

    const int64_t step = position().steps + 1;
    LS_TRY(observer.BeforeStep(step));
    LS_TRY_ASSIGN(own, VoteAfter(step, observer));
    sum = own;
    LS_TRY_ASSIGN(const StepReport report, trainer.Step(&sum));
    observer.OnStep(report);
    LS_TRY(CountSkips(report));
    LS_TRY(observer.AfterStep(report, own, sum));
  }
}

// Gives this rank's votes on what to do after `step`.
absl::StatusOr<Votes> Session::VoteAfter(int64_t step, SessionObserver& observer) {
  LS_TRY_ASSIGN(Votes votes, observer.Vote());
  const Job& job = plan_.job();
  const auto is_due = [&](int64_t period) { return period > 0 && step % period == 0; };
  votes.save = absl::FromChrono(Clock::now() - last_checkpoint_) >= job.checkpoint.every ||
               saver_->owes_checkpoint();
  votes.compare_replicas = comparison_is_owed_ || is_due(job.checks.replicas_every_steps);
  votes.audit = has_audits_ && (audit_is_owed_ || is_due(job.checks.audit_every_steps));
  votes.still_saving = saver_->is_busy();
  votes.best_unsaved = store_.TakeUnsavedBest();
  return votes;
}

absl::Status Session::CountSkips(const StepReport& report) {
  const absl::Status& why = report.skipped;
  skips_in_a_row_ = why.ok() ? 0 : skips_in_a_row_ + 1;
  if (skips_in_a_row_ != kMaxSkipsInARow) return absl::OkStatus();
  return AsFault(
      fault::kNonFinite,
      NonFinite(why.message(), ", and ", kMaxSkipsInARow,
                " steps in a row have been skipped; lower optimizer.lr or normalize the data"),
      FaultRanksOf(why));
}

// Later evaluations must beat the weights that are on the disk, not those that could not be
// written.
absl::Status Session::ForgetUnsavedBest(Rendezvous& rendezvous) {
  const StateVersion own = {{.best = store_.ReadBestValue()}};
  LS_TRY_ASSIGN(const StateVersions versions,
                CompareVersions(rendezvous, "best on disk", own, kSetupTimeout));
  position().best = versions.latest().position.best;
  return absl::OkStatus();
}

// Notes in `order` what follows from the evaluation.
absl::Status Session::Evaluate(Trainer& trainer, SessionObserver& observer, SaveOrder& order) {
  const Job& job = plan_.job();
  RunPosition& next = order.position;
  observer.BeforeEvaluation();
  LS_TRY_ASSIGN(EvalReport report, trainer.Evaluate());
  if (const std::optional<EarlyStopping>& rule = job.train.early_stopping) {
    // A run that is made longer must stop where one of that length would have stopped.
    if (plan_.HasPeriodicEvaluationAfter(next.steps)) CountEvaluation(*rule, report, next.plateau);
    if (IsOutOfPatience(job, next.plateau) && next.steps < plan_.total_steps())
      report.early_stop = DescribePlateau(*rule, next.plateau);
  }
  // This comes before the save, so that no checkpoint is ahead of the metrics.
  observer.OnEvaluation(report);
  if (const std::optional<BestRule>& rule = job.checkpoint.best) {
    const double value = *report.Metric(rule->metric);
    order.best = !next.best || (rule->maximize ? value > *next.best : value < *next.best);
    if (order.best) next.best = value;
  }
  return absl::OkStatus();
}

// Does the evaluation and the save that follow a step. The position changes only at the end, so
// that after an error the next group does all of it again.
absl::Status Session::Settle(Trainer& trainer, const Votes& votes, SessionObserver& observer) {
  const CheckpointSpec& rules = plan_.job().checkpoint;
  SaveOrder order = {.position = position()};
  RunPosition& next = order.position;
  next.settled = true;
  if (plan_.EvaluatesAfter(next.steps) || IsOutOfPatience(plan_.job(), next.plateau))
    LS_TRY(Evaluate(trainer, observer, order));
  const bool is_last = plan_.EndsAt(next);  // The final save follows.
  const bool is_due = rules.every_steps && next.steps % *rules.every_steps == 0;
  order.checkpoint = (is_due || votes.save > 0) && !is_last;
  // A snapshot that only serves the checks is not worth waiting for a slow disk.
  comparison_is_owed_ = votes.compare_replicas > 0 && !is_last;
  audit_is_owed_ = votes.audit > 0 && !is_last;
  const bool has_files = order.has_files();
  if (has_files || ((comparison_is_owed_ || audit_is_owed_) && votes.still_saving == 0)) {
    if (has_files || audit_is_owed_ || !has_audits_) LS_TRY(Audit(trainer));
    next.audited = position().audited;
    LS_TRY(Save(order, observer));
  }
  position() = next;
  return absl::OkStatus();
}

absl::Status Session::Audit(Trainer& trainer) {
  if (!position().audited) LS_TRY(trainer.Audit());
  position().audited = true;
  audit_is_owed_ = false;
  return absl::OkStatus();
}

// The job may be stopping for lack of memory. If a rank has none for an audit, all go without.
absl::Status Session::AuditWithoutTraining(const RankContext& rank) {
  const auto trainer = Trainer::Create(plan_, *replica_, rank, {.only_audits = true});
  if (!absl::IsResourceExhausted(trainer.status())) LS_TRY(trainer.status());
  LS_TRY_ASSIGN(const Votes sum, Ballot(rank.communicator).Hold({.audit = trainer.ok()}));
  return sum.audit == rank.communicator.size() ? Audit(**trainer) : absl::OkStatus();
}

absl::Status Session::Save(const SaveOrder& order, SessionObserver& observer) {
  observer.BeforeSave();
  LS_TRY(saver_->Save(*replica_, order, peers_));
  comparison_is_owed_ = false;
  if (order.checkpoint) last_checkpoint_ = Clock::now();
  return absl::OkStatus();
}

absl::StatusOr<Session::Outcome> Session::AuditSaveAndEnd(Trainer& trainer, Outcome outcome,
                                                          SessionObserver& observer) {
  LS_TRY(Audit(trainer));
  return SaveAndEnd(outcome, observer);
}

absl::StatusOr<Session::Outcome> Session::SaveAndEnd(Outcome outcome, SessionObserver& observer) {
  const bool finished = outcome == Outcome::kFinish;
  if (finished || position().steps > plan_.job().start.steps) {
    LS_TRY(Save({.position = position(),
                 .checkpoint = true,
                 .model = finished,
                 .is_last = outcome != Outcome::kRegroup},
                observer));
  }
  LS_TRY(saver_->Wait());
  return outcome;
}

}  // namespace lockstep
