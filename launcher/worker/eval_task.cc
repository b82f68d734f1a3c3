// A rank of `lockstep eval`.

#include "core/train/trainer.h"
#include "launcher/protocol/events.h"
#include "launcher/system/log.h"
#include "launcher/worker/model_task.h"

namespace lockstep {
namespace {

class EvalTask : public ModelTask {
 public:
  explicit EvalTask(const WorkerParts& parts) : ModelTask(parts) {}

  absl::Status Prepare() {
    LS_TRY(Plan(Mode::kEvaluation));
    LS_TRY_ASSIGN(replica_, Replica::Create(plan_->layout(), plan_->frozen(), parts_.device));
    return absl::OkStatus();
  }

 private:
  absl::Status BeginGroup(const Group& group, Range) override {
    const auto load_again = [&] {
      replica_->Forget();
      return absl::OkStatus();
    };
    return repairs_.Agree(*group.rendezvous, {}, load_again).status();
  }

  absl::StatusOr<Next> Work(const RankContext& rank, bool must_stop) override {
    LS_TRY(
        replica_->Synchronize(rank, [&] { return plan_->InitialStateOn(rank.rendezvous.rank()); }));
    parts_.activity.SetStep(0);
    if (must_stop) return Next::kStop;
    LS_TRY_ASSIGN(const auto trainer, Trainer::Create(*plan_, *replica_, rank));
    LS_TRY_ASSIGN(const std::vector<Fallback> fallbacks, trainer->FindFallbacks());
    for (const Fallback& fallback : fallbacks)
      parts_.launcher.AddRecord(FallbackEvent(fallback, rank.rendezvous.size()));
    Log("ready after 0 steps");
    parts_.activity.Enter(Activity::Phase::kEvaluation);
    LS_TRY_ASSIGN(const EvalReport report, trainer->Evaluate());
    Log("evaluated after step ", report.step, ": ", FormatEval(report));
    parts_.launcher.AddRecord(EvalEvent(report));
    return Next::kFinish;
  }

  std::unique_ptr<Replica> replica_;
};

}  // namespace

TaskOrError CreateEvalTask(const WorkerParts& parts) {
  auto task = std::make_unique<EvalTask>(parts);
  LS_TRY(task->Prepare());
  return task;
}

}  // namespace lockstep
