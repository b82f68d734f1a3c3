#include "lockstep/training.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "core/data/formats/array_formats.h"
#include "core/state/weights.h"
#include "core/train/learnability.h"
#include "core/train/memory_estimate.h"
#include "core/train/memory_savers.h"
#include "lockstep/checkpoint_folder.h"
#include "lockstep/thread_group.h"

namespace lockstep {
namespace {

template <typename T>
TensorView CheckedView(std::span<const T> values, DType dtype, Shape shape) {
  CHECK(CheckShape(shape).ok() && NumElements(shape) == std::ssize(values))
      << values.size() << " values do not fill the shape " << FormatShape(shape);
  return {{dtype, std::move(shape)}, reinterpret_cast<const char*>(values.data())};
}

// A nameless .npy file, so that an array is read and checked as a file's is.
absl::StatusOr<Fd> CopyToFile(const TensorView& array) {
  const TensorSpec& spec = array.spec;
  LS_TRY(CheckShape(spec.shape));
  if (spec.dtype == DType::kBF16) return Invalid("data cannot be bfloat16; give it as float32");
  // NumPy's letter for a kind of number is the first of its name.
  const std::string header =
      absl::StrCat("{'descr': '", array.big_endian ? ">" : "<", DTypeName(spec.dtype).substr(0, 1),
                   SizeOf(spec.dtype), "', 'fortran_order': False, 'shape': (",
                   absl::StrJoin(spec.shape, ", "), spec.shape.size() == 1 ? "," : "", ")}\n");
  const std::string version_and_size = {1, 0, static_cast<char>(header.size()),
                                        static_cast<char>(header.size() >> 8)};
  LS_TRY_ASSIGN(Fd file, CreateMemoryFile("lockstep-array"));
  LS_TRY(WriteAll(file, absl::StrCat(kNpyMagic, version_and_size, header)));
  LS_TRY(WriteAll(file, {array.data, spec.bytes()}));
  return file;
}

// Checks what the job file's reader checks for the program, and JobPlan takes for granted.
absl::Status CheckSettings(const Job& job) {
  absl::Status status;
  const auto check = [&](const char* name, std::optional<double> value, Bounds bounds) {
    if (value)
      status.Update(CheckParam(Optional(name, ParamType::kFloat, bounds), *value).status());
  };
  check("train.auto_micro_batch_size", job.train.auto_micro_batch_size, kSize);
  check("train.epochs", job.train.epochs, kSize);
  check("train.steps", job.train.steps, kSize);
  check("train.eval_every_steps", job.train.eval_every_steps, kSize);
  check("train.clip_grad_norm", job.train.clip_grad_norm, kPositive);
  check("schedule.warmup_steps", job.schedule.warmup_steps, kSizeOrZero);
  check("schedule.warmup_ratio", job.schedule.warmup_ratio, kZeroToOne);
  check("schedule.total_steps", job.schedule.total_steps, kSize);
  check("schedule.step_size", job.schedule.step_size, kSize);
  check("schedule.min_lr", job.schedule.min_lr, kNonNegative);
  check("schedule.gamma", job.schedule.gamma, kNonNegative);
  check("checkpoint.every_steps", job.checkpoint.every_steps, kSize);
  check("checkpoint.keep", job.checkpoint.keep, kSize);
  check("checks.replicas_every_steps", job.checks.replicas_every_steps, kSizeOrZero);
  check("checks.audit_every_steps", job.checks.audit_every_steps, kSizeOrZero);
  const DataSpec& data = job.data;
  if (data.augment) check("data.augment.crop_padding", data.augment->crop_padding, kSizeOrZero);
  check("data.train.max_samples", data.train.max_samples, kPositive);
  if (data.eval) check("data.eval.max_samples", data.eval->max_samples, kPositive);
  for (const ParameterGroup& group : job.parameter_groups) {
    check("optimizer.groups.lr", group.lr, kNonNegative);
    check("optimizer.groups.weight_decay", group.weight_decay, kNonNegative);
  }
  if (job.train.ema) {
    check("train.ema_decay", job.train.ema->decay,
          {0, 1, /*excludes_min=*/true, /*excludes_max=*/true});
  }
  if (const std::optional<EarlyStopping>& rule = job.train.early_stopping) {
    check("train.early_stopping.patience", rule->patience, kSize);
    check("train.early_stopping.min_delta", rule->min_delta, kNonNegative);
  }
  if (const std::optional<BestRule>& best = job.checkpoint.best) {
    status.Update(
        CheckParam(Choice("checkpoint.best.metric", {kEvalMetrics.begin(), kEvalMetrics.end()}),
                   best->metric)
            .status());
  }
  return status;
}

absl::Status CheckOptions(const Job& job, const TrainOptions& options) {
  if (options.ranks.count < 1) return Invalid("ranks.count must be at least 1");
  if (job.start.steps != 0) return Invalid("leave the job's `start` unset; `resume` finds it");
  if (options.output.empty() &&
      (options.resume || job.checkpoint.every_steps ||
       job.checkpoint.every != CheckpointSpec().every || job.checkpoint.best)) {
    return Invalid("checkpoints need a folder; set the options' `output`");
  }
  return CheckSettings(job);
}

// It leaves out the kernels' scratch memory and the caller's own, so it keeps a share spare.
bool FitsInMemory(const Registry& registry, const JobPlan& plan, const RankOptions& ranks) {
  const auto def = registry.Find<DeviceDef>(ranks.device);
  const Inventory inventory =
      def.ok() && (*def)->list ? (*def)->list().value_or(Inventory()) : Inventory();
  return !MemoryRoom::OfThisMachine(inventory, ranks.count)
              .FindShortage(EstimateMemory(plan, ranks.device), /*share=*/0.9);
}

absl::StatusOr<std::unique_ptr<JobPlan>> PlanWithArrays(const Registry& registry, Job job,
                                                        const TrainOptions& options) {
  InputFiles files;
  for (const auto& [name, array] : options.arrays) {
    LS_TRY_ASSIGN(Fd file, At(name, CopyToFile(array)));
    files.Adopt(name, std::move(file));
  }
  const auto create = [&] {
    return JobPlan::Create(
        registry, job, {.ranks = options.ranks.count, .device_kind = options.ranks.device}, files);
  };
  LS_TRY_ASSIGN(auto plan, create());
  for (const TrainSpec& leaner : LeanerSpecs(job.train, options.ranks.count)) {
    if (FitsInMemory(registry, *plan, options.ranks)) break;
    job.train = leaner;
    // A job that fits in no way goes on unsharded, as that takes fewer copies of the weights.
    if (auto lean = create();
        lean.ok() && (leaner.shard != true || FitsInMemory(registry, **lean, options.ranks)))
      plan = *std::move(lean);
  }
  LS_TRY(plan->CheckValues());
  LS_TRY(CheckModelCanLearn(*plan));
  return plan;
}

// Keeps the resulting weights in memory, and leaves all else to `files`, if there are any.
class WeightsInMemory : public StateStore {
 public:
  WeightsInMemory(const JobPlan& plan, StateFiles* files, std::string& weights)
      : plan_(plan), files_(files), weights_(weights) {}

  absl::StatusOr<std::optional<StoredState>> Load(Rendezvous& rendezvous) override {
    return files_ != nullptr ? files_->Load(rendezvous) : plan_.InitialStateOn(rendezvous.rank());
  }

  absl::Status Write(const Snapshot& snapshot) override {
    Snapshot rest = snapshot;
    rest.order.model = false;
    if (plan_.job().train.early_stopping ? snapshot.order.best : snapshot.order.model) {
      LS_TRY_ASSIGN(const WeightsFile whole,
                    plan_.WholeWeights(NameWeights(plan_.model(), plan_.layout(), snapshot.arena)));
      try {
        LS_TRY_ASSIGN(weights_, JoinWeightsFile(whole));
      } catch (const std::bad_alloc&) {  // Nothing catches it on the saver's thread.
        return absl::ResourceExhaustedError("there is no memory left for the final weights");
      }
      LS_TRY(snapshot.check());
    }
    return files_ != nullptr ? files_->Write(rest) : absl::OkStatus();
  }

  // Shards' files belong to a checkpoint, and so there is a folder.
  absl::StatusOr<WrittenFile> WriteShard(const std::string& draft, const ShardMap& map, int shard,
                                         const ArenaSource& arena) override {
    return files_->WriteShard(draft, map, shard, arena);
  }

  // A save that no folder takes ends the run, so no best weights are ever left unsaved.
  bool TakeUnsavedBest() override { return false; }
  std::optional<double> ReadBestValue() const override { return std::nullopt; }

 private:
  const JobPlan& plan_;
  StateFiles* files_;
  std::string& weights_;
};

// Passes rank 0's reports on to the caller.
class CallbackObserver : public SessionObserver {
 public:
  CallbackObserver(bool is_rank_0, const TrainOptions& options, TrainedModel& result)
      : is_rank_0_(is_rank_0), options_(options), result_(result) {}

  // Puts the number of the step that failed, if one did, before the error.
  absl::Status Locate(const absl::Status& error) const {
    return step_ ? At(absl::StrCat("step ", *step_), error) : error;
  }

  void OnFallback(const Fallback& fallback) override {
    if (is_rank_0_) result_.notes.push_back(fallback.message);
  }

  absl::Status BeforeStep(int64_t step) override {
    step_ = step;
    return absl::OkStatus();
  }

  void OnStep(const StepReport& report) override {
    step_.reset();
    if (is_rank_0_ && options_.on_step) options_.on_step(report);
  }

  void OnEvaluation(const EvalReport& report) override {
    if (!is_rank_0_) return;
    result_.eval = report;
    if (!report.early_stop.empty())
      result_.notes.push_back(
          absl::StrCat("stopped early after step ", report.step, ": ", report.early_stop));
    if (options_.on_eval) options_.on_eval(report);
  }

 private:
  const bool is_rank_0_;
  const TrainOptions& options_;
  TrainedModel& result_;
  std::optional<int64_t> step_;  // The one under way.
};

// Only rank 0 writes to `folder` and to `result`.
absl::Status TrainRank(const JobPlan& plan, const RankContext& rank, const TrainOptions& options,
                       const SnapshotMemory& snapshot, CheckpointFolder* folder,
                       TrainedModel& result) {
  const bool is_rank_0 = rank.rendezvous.rank() == 0;
  std::optional<StateFiles> files;
  if (folder != nullptr) {
    files.emplace(plan, folder->output().path(), folder->ProvenanceOn(rank.device), *folder);
    files->SetRole(/*reads=*/is_rank_0, /*came_late=*/false);
  }
  WeightsInMemory store(plan, files ? &*files : nullptr, result.weights);
  LS_TRY_ASSIGN(const auto session, Session::Create(plan, rank.device, store, snapshot));
  PeerChannel channel = {BackgroundChannelOf(rank.rendezvous)};
  if (plan.layout().is_sharded()) {
    LS_TRY_ASSIGN(const auto* host, plan.model().graph.registry().Find<CommunicatorDef>("host"));
    LS_TRY_ASSIGN(channel.peers, host->connect(rank.rendezvous, rank.device, /*tap=*/nullptr));
  }
  session->saver().Attach(std::move(channel));
  // A save that is under way holds a state from before any error, so it is worth finishing.
  const absl::Cleanup finish_save = [&] { session->saver().Wait().IgnoreError(); };
  CallbackObserver observer(is_rank_0, options, result);
  return observer.Locate(session->Run(rank, observer).status());
}

}  // namespace

TensorView ViewOf(std::span<const float> values, Shape shape) {
  return CheckedView(values, DType::kF32, std::move(shape));
}

TensorView ViewOf(std::span<const int32_t> values, Shape shape) {
  return CheckedView(values, DType::kI32, std::move(shape));
}

absl::StatusOr<TrainedModel> TrainOnThreads(const Registry& registry, const Job& job,
                                            const TrainOptions& options) {
  LS_TRY(CheckOptions(job, options));
  Job resumed = job;
  std::unique_ptr<CheckpointFolder> folder;
  if (!options.output.empty()) {
    LS_TRY_ASSIGN(folder,
                  CheckpointFolder::Open(options.output, job.checkpoint.keep, options.resume));
    folder->SetStart(resumed);
  }
  LS_TRY_ASSIGN(const auto plan, PlanWithArrays(registry, std::move(resumed), options));
  if (folder) LS_TRY(folder->Admit(*plan));
  LS_TRY_ASSIGN(const SnapshotMemory snapshot, SnapshotMemory::Create(plan->layout()));
  RankOptions ranks = options.ranks;
  ranks.precision = job.train.precision;
  ranks.deterministic = job.train.reproducible;
  TrainedModel result = {.notes = plan->model().notes};
  if (const std::string savings = DescribeSavings(job.train, plan->job().train); !savings.empty())
    result.notes.push_back("the job " + savings + ", as it would not fit in memory otherwise");
  const absl::Status trained = RunOnThreads(registry, ranks, [&](const RankContext& rank) {
    return TrainRank(*plan, rank, options, snapshot, folder.get(), result);
  });
  LS_TRY(folder ? folder->Explain(trained) : trained);
  if (folder && result.weights.empty()) {  // The best weights are from before the resume.
    LS_TRY_ASSIGN(const WeightsFile best,
                  MapWholeWeights(folder->output().path() / run_file::kBest));
    LS_TRY_ASSIGN(result.weights, JoinWeightsFile(best));
  }
  if (folder) std::ranges::copy(folder->notes(), std::back_inserter(result.notes));
  return result;
}

}  // namespace lockstep
