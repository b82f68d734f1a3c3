#include "lockstep/training.h"

#include "absl/strings/str_join.h"
#include "core/data/formats/array_formats.h"
#include "core/state/weights.h"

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

// JobPlan leaves these to the job file's reader.
absl::Status CheckNumbers(const Job& job) {
  absl::Status status;
  const auto check = [&](const char* name, std::optional<double> value, Bounds bounds) {
    if (value)
      status.Update(CheckParam(Optional(name, ParamType::kFloat, bounds), *value).status());
  };
  check("train.epochs", job.train.epochs, kSize);
  check("train.steps", job.train.steps, kSize);
  check("train.eval_every_steps", job.train.eval_every_steps, kSize);
  check("train.clip_grad_norm", job.train.clip_grad_norm, kPositive);
  check("schedule.warmup_steps", job.schedule.warmup_steps, kSizeOrZero);
  check("schedule.total_steps", job.schedule.total_steps, kSize);
  check("schedule.step_size", job.schedule.step_size, kSize);
  check("schedule.min_lr", job.schedule.min_lr, kNonNegative);
  check("schedule.gamma", job.schedule.gamma, kNonNegative);
  check("checks.replicas_every_steps", job.checks.replicas_every_steps, kSizeOrZero);
  const DataSpec& data = job.data;
  if (data.augment) check("data.augment.crop_padding", data.augment->crop_padding, kSizeOrZero);
  check("data.train.max_samples", data.train.max_samples, kPositive);
  if (data.eval) check("data.eval.max_samples", data.eval->max_samples, kPositive);
  return status;
}

absl::StatusOr<std::unique_ptr<JobPlan>> Plan(const Registry& registry, const Job& job,
                                              const TrainOptions& options) {
  if (options.ranks.count < 1) return Invalid("ranks.count must be at least 1");
  if (job.checkpoint.every_steps || job.checkpoint.every != CheckpointSpec().every ||
      job.checkpoint.best || job.start.steps != 0) {
    return Invalid("checkpoints need the lockstep program; leave `checkpoint` and `start` unset");
  }
  LS_TRY(CheckNumbers(job));
  InputFiles files;
  for (const auto& [name, array] : options.arrays) {
    LS_TRY_ASSIGN(Fd file, At(name, CopyToFile(array)));
    files.Adopt(name, std::move(file));
  }
  LS_TRY_ASSIGN(auto plan, JobPlan::Create(registry, job, {options.ranks.count}, files));
  LS_TRY(plan->CheckValues());
  return plan;
}

// Only rank 0 reports, and writes to `result`.
absl::Status TrainRank(const JobPlan& plan, const RankContext& rank, const TrainOptions& options,
                       TrainedModel& result) {
  const bool leads = rank.rendezvous.rank() == 0;
  LS_TRY_ASSIGN(const auto replica, Replica::Create(plan, rank.device));
  LS_TRY(replica->Synchronize(rank, [&]() -> absl::StatusOr<std::optional<HostState>> {
    if (leads) return InitialState(plan);
    return std::nullopt;
  }));
  LS_TRY_ASSIGN(const auto trainer, Trainer::Create(*replica, rank));
  const int64_t period = plan.job().checks.replicas_every_steps;
  for (int64_t step = 1; step <= plan.total_steps(); ++step) {
    LS_TRY_ASSIGN(const StepReport report, At(absl::StrCat("step ", step), trainer->Step()));
    if (leads && options.on_step) options.on_step(report);
    if (period > 0 && step % period == 0) {
      LS_TRY(replica->CompareWithPeers(rank.rendezvous).status());
    }
    if (!plan.EvaluatesAfter(step)) continue;
    LS_TRY_ASSIGN(const EvalReport eval, trainer->Evaluate());
    if (leads) result.eval = eval;
    if (leads && options.on_eval) options.on_eval(eval);
  }
  LS_TRY_ASSIGN(const auto state, replica->variables().ReadAgreed(rank.rendezvous));
  if (!leads) return absl::OkStatus();
  LS_TRY_ASSIGN(const NamedTensors weights, NameWeights(plan.model(), plan.layout(), state));
  result.weights = SafetensorsFile(weights).Join();
  return absl::OkStatus();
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
  LS_TRY_ASSIGN(const auto plan, Plan(registry, job, options));
  RankOptions ranks = options.ranks;
  ranks.precision = job.train.precision;
  ranks.deterministic = job.train.reproducible;
  TrainedModel result = {.notes = plan->model().notes};
  LS_TRY(RunOnThreads(registry, ranks, [&](const RankContext& rank) {
    return TrainRank(*plan, rank, options, result);
  }));
  return result;
}

}  // namespace lockstep
