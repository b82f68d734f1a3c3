#include "core/train/job_plan.h"

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/data/formats/array_pixels.h"
#include "core/model/layer.h"
#include "core/reduce/sum_plan.h"
#include "core/state/adapters.h"
#include "core/state/frozen_file.h"
#include "core/train/class_axis.h"
#include "core/train/class_weights.h"
#include "core/train/classifier_head.h"
#include "core/train/early_stopping.h"
#include "core/train/frozen_source.h"
#include "core/train/learnability.h"
#include "core/train/metrics.h"
#include "core/train/model_warnings.h"
#include "core/train/outside_weights.h"

namespace lockstep {
namespace {

absl::Status CheckNamesNoTargets(const DataSource& source, const Component& loss) {
  if (source.targets.empty() && source.csv.target.empty() && source.masks.empty())
    return absl::OkStatus();
  return At(source.origin, Invalid("the loss ", loss.type, " reads no targets; remove them, or ",
                                   "give them to the model as one of its inputs"));
}

// If masks held a class beyond the named ones, the names would be shifted, and no prediction would
// ever choose it.
ValueRule RuleOfTargets(const Model& model, const DataRecord& record) {
  ValueRule rule = model.target_rule;
  const auto last = static_cast<double>(std::ssize(record.class_names) - 1);
  if (!record.images.has_masks || last < 0 || last >= rule.max) return rule;
  rule.max = last;
  rule.explanation = absl::StrCat("'classes' names only the numbers up to ", last,
                                  "; name every class, starting with the background's 0");
  return rule;
}

}  // namespace

absl::StatusOr<std::unique_ptr<JobPlan>> JobPlan::Create(const Registry& registry, Job job,
                                                         PlanOptions options, InputFiles& files) {
  if (job.train.early_stopping && !job.checkpoint.best)
    job.checkpoint.best = BestRuleOf(*job.train.early_stopping);
  if (const auto loss = registry.Find<LossDef>(job.loss.type); loss.ok())
    job.data.needs_targets = (*loss)->needs_targets;
  if (!job.data.needs_targets) {
    LS_TRY(CheckNamesNoTargets(job.data.train, job.loss));
    if (job.data.eval) LS_TRY(CheckNamesNoTargets(*job.data.eval, job.loss));
  }
  std::unique_ptr<JobPlan> plan(new JobPlan(registry, std::move(job), std::move(options)));
  LS_TRY(plan->OpenFiles(files));
  LS_TRY(plan->PlanLossAndBatches(files));
  LS_TRY(plan->PlanModel());
  if (plan->mode() == Mode::kTraining) LS_TRY(plan->PlanTraining());
  LS_TRY(CheckMetrics(*plan));
  LS_TRY(plan->CheckLoneSamples());
  LS_TRY(plan->OpenWeights(files));
  return plan;
}

absl::Status JobPlan::OpenFiles(InputFiles& files) {
  LS_TRY_ASSIGN(data_, JobData::Open(job_.data, job_.seed, mode() == Mode::kTraining, files));
  if (StoredWeights::AreNamedBy(job_.model) && job_.start.steps == 0) {
    const bool refits = job_.data.refits && mode() == Mode::kTraining;
    LS_TRY_ASSIGN(stored_weights_, StoredWeights::Open(registry_, job_.model, files, refits));
  }
  return SettleNumClasses(registry_, job_, stored_weights_, data_);
}

absl::StatusOr<Model> JobPlan::Build(int64_t micro_batch_size, Mode mode, int ranks) const {
  const Dataset& dataset = *data(mode);
  LS_TRY_ASSIGN(Model model,
                BuildModel(registry_, job_.model, loss_,
                           {*dataset.inputs, *dataset.targets,
                            std::max(std::ssize(dataset.class_names), data_.record.num_classes),
                            dataset.fields, dataset.input_name},
                           micro_batch_size, mode, split(mode).is_one_group() && ranks > 1));
  model.graph.set_options({job_.train.precision, job_.train.recompute.value_or(false)});
  return model;
}

// Only a built model can tell whether it mixes samples, so one is built first for an even split.
absl::Status JobPlan::PlanBatches() {
  const TrainSpec& train = job_.train;
  if (train.batch_size < 1 || train.micro_batch_size.value_or(1) < 1) {
    return At(train.origin, Invalid("batch sizes must be at least 1"));
  }
  const int64_t samples =
      std::max(data(mode())->size(), train.reproducible && data_.eval ? data_.eval->size() : 0);
  const BatchSplit even = BatchSplit::Even(train, samples, ranks());
  splits_ = {{Mode::kTraining, even}, {Mode::kEvaluation, even}};
  LS_TRY_ASSIGN(model_, Build(micro_batch_size(), mode(), ranks()));
  if (train.reproducible && !train.micro_batch_size) {
    return At(
        train.origin,
        Invalid("reproducible needs micro_batch_size, which fixes how a batch is split on any "
                "number of ranks; set it, to batch_size over the most ranks that you will use",
                model_->mixes_samples.empty()
                    ? ""
                    : ", and note that batch norm then normalizes groups of that size"));
  }
  if (model_->mixes_samples.empty()) return absl::OkStatus();
  splits_.at(mode()) = even.InGroups(train, mode(), data(mode())->size());
  LS_TRY_ASSIGN(model_, Build(micro_batch_size(), mode(), ranks()));
  if (mode() == Mode::kEvaluation || !data_.eval) return absl::OkStatus();
  LS_TRY_ASSIGN(const Model evaluated, Build(1, Mode::kEvaluation, ranks()));
  if (!evaluated.mixes_samples.empty())
    splits_.at(Mode::kEvaluation) = even.InGroups(train, Mode::kEvaluation, data_.eval->size());
  return absl::OkStatus();
}

// Only a built model can tell how many classes there are to balance.
absl::Status JobPlan::PlanLossAndBatches(InputFiles& files) {
  const std::optional<Component> unbalanced = WithoutBalancing(job_.loss);
  loss_ = unbalanced.value_or(job_.loss);
  LS_TRY(PlanBatches());
  if (!unbalanced) return absl::OkStatus();
  LS_TRY_ASSIGN(loss_, BalanceLoss(job_, data_, *model_, files));
  LS_TRY_ASSIGN(model_, Build(micro_batch_size(), mode(), ranks()));
  return absl::OkStatus();
}

absl::Status JobPlan::PlanModel() {
  if (job_.data.train.format != "image_folder" &&
      std::ranges::count(model_->graph.nodes(), "conv2d", &Node::op) > 0) {
    LS_TRY(At(job_.data.train.origin,
              CheckChannelAxis(*data(mode())->inputs, data_.record.images.settings)));
  }
  model_->notes.insert(model_->notes.begin(), data_.notes.begin(), data_.notes.end());
  std::ranges::move(ModelWarnings(job_, *data(mode()), *model_), std::back_inserter(model_->notes));
  std::ranges::move(NotesOnOverrides(job_.model), std::back_inserter(model_->notes));
  layout_.emplace(*model_, options_.bucket_bytes, options_.device_kind,
                  mode() == Mode::kTraining && job_.train.shard.value_or(false));
  layout_->Attach(*model_, mode());
  if (!stored_weights_) return absl::OkStatus();
  if (auto note = stored_weights_->adapters().DescribeNewOnes(*model_))
    model_->notes.push_back(*std::move(note));
  if (const std::optional<std::string> note = stored_weights_->DescribeNewHead(*model_)) {
    if (mode() == Mode::kEvaluation) {
      return At(job_.model.origin, Invalid(*note, "; train the model before you evaluate it"));
    }
    model_->notes.push_back(*note);
    return absl::OkStatus();
  }
  return CheckClassOrder(job_, data_.record, *model_, mode());
}

// Looks for groups of one sample. An epoch's short batch is left out, as it comes only once an
// epoch.
absl::Status JobPlan::CheckLoneSamples() {
  if (model_->needs_several_samples.empty()) return absl::OkStatus();
  const int64_t batch_size = sampler(mode()).largest_batch();
  const int parts = split(mode()).is_one_group() ? 1 : ranks();
  int64_t lone = 0;
  for (int part = 0; part < parts; ++part) {
    const Share share = split(mode()).ShareOf(part, parts);
    const int64_t samples = share.Samples(batch_size).size();
    const int64_t group = share.micro_batch_size;
    lone += group == 1 ? samples : static_cast<int64_t>(samples % group == 1);
  }
  if (lone == 0) return absl::OkStatus();
  const TrainSpec& train = job_.train;
  std::string fix = GroupSize(train) < train.batch_size ? "change train.micro_batch_size"
                                                        : "change train.batch_size";
  if (train.groups_follow_ranks && !train.reproducible && ranks() > 1) fix = "use fewer ranks";
  const std::string problem = absl::StrCat(
      "layer '", model_->needs_several_samples, "' normalizes across samples, but it gets ", lone,
      " of every ", batch_size, " in groups of one sample, which it turns into its bias; ", fix);
  if (2 * lone > batch_size) return At(train.origin, Invalid(problem));
  model_->notes.push_back(problem);
  return absl::OkStatus();
}

absl::Status JobPlan::PlanTraining() {
  const TrainSpec& train = job_.train;
  if (train.epochs.has_value() == train.steps.has_value()) {
    return At(train.origin, Invalid("set exactly one of train.epochs and train.steps"));
  }
  const int64_t steps_per_epoch = sampler(Mode::kTraining).steps_per_epoch();
  if (steps_per_epoch == 0) {
    return At(train.origin, Invalid("drop_last leaves no batch of ", train.batch_size, " from ",
                                    Plural(data_.train->size(), "sample"), "; lower batch_size"));
  }
  total_steps_ = train.steps ? *train.steps : sampler(Mode::kTraining).LastStepOf(*train.epochs);
  if (train.eval_every_steps && !data_.eval) {
    return At(train.origin, Invalid("eval_every_steps needs data.eval; add that, or remove this"));
  }
  if (layout_->trained().empty()) {
    const Patterns& freeze = job_.model.freeze;
    if (!freeze.globs.empty()) {
      return At(freeze.origin, Invalid("freeze leaves nothing to train; narrow its patterns"));
    }
    return At(job_.optimizer.origin,
              Invalid("the model has no parameters to train; add a layer such as linear"));
  }
  if (train.ema) layout_->AddAverage();
  LS_TRY_ASSIGN(commit_, BuildCommitGraph(job_, *model_, *layout_));
  layout_->AddOptimizerState(commit_->state_names);
  LS_TRY(At(job_.schedule.origin, CheckSchedule()));
  std::ranges::move(LearningWarnings(*this), std::back_inserter(model_->notes));
  return absl::OkStatus();
}

StateLayout JobPlan::ShardedLayout() const {
  StateLayout layout(*model_, options_.bucket_bytes, options_.device_kind, /*is_sharded=*/true);
  if (layout_->has_average()) layout.AddAverage();
  layout.AddOptimizerState(layout_->optimizer_state());
  return layout;
}

absl::Status JobPlan::CheckSchedule() const {
  const Schedule& schedule = job_.schedule;
  if (schedule.warmup_ratio && schedule.warmup_steps > 0)
    return Invalid("schedule has both 'warmup_steps' and 'warmup_ratio'; keep one");
  if (schedule.min_lr > commit_->lr) {
    return Invalid("min_lr is above the optimizer's lr of ", FormatNumber(commit_->lr),
                   "; lower it");
  }
  for (const double lr : commit_->group_lrs) {
    if (schedule.min_lr <= lr) continue;
    return Invalid("min_lr is above a group's lr of ", FormatNumber(lr),
                   ", and all groups fall to the same min_lr; lower it");
  }
  return absl::OkStatus();
}

absl::Status JobPlan::CheckValues() const {
  if (job_.start.steps == 0) LS_TRY(CheckTextSuitsWeights(job_, data_.record, *model_));
  LS_TRY(CheckClassAxis(job_, *data(mode())->targets, *model_, mode()));
  LS_TRY(data_.Check(model_->input_rule, RuleOfTargets(*model_, data_.record)));
  for (const Dataset* dataset : {data(Mode::kTraining), data(Mode::kEvaluation)}) {
    for (size_t i = 0; dataset != nullptr && i < model_->fields.size(); ++i) {
      if (const auto& rule = model_->fields[i].rule)
        LS_TRY(dataset->fields.at(i).column->Check(*rule));
    }
  }
  LS_TRY(CheckAucIsDefined(*this));
  if (stored_weights_) {
    LS_TRY(stored_weights_->Verify());
    LS_TRY(InitialState().read([](size_t, std::string_view) { return absl::OkStatus(); }));
  }
  return frozen_->Scan();
}

const Dataset* JobPlan::data(Mode mode) const {
  const std::optional<Dataset>& dataset = mode == Mode::kTraining ? data_.train : data_.eval;
  return dataset ? &*dataset : nullptr;
}

Sampler JobPlan::sampler(Mode mode) const {
  const int64_t samples = data(mode)->size();
  if (mode == Mode::kEvaluation) return Sampler({samples, samples, job_.seed, /*shuffle=*/false});
  return Sampler({samples, job_.train.batch_size, job_.seed, job_.data.shuffle, job_.data.drop_last,
                  job_.start});
}

bool JobPlan::EvaluatesAfter(int64_t step) const {
  return HasPeriodicEvaluationAfter(step) || (data_.eval && step == total_steps_);
}

bool JobPlan::HasPeriodicEvaluationAfter(int64_t step) const {
  const std::optional<int64_t>& period = job_.train.eval_every_steps;
  return data_.eval && (period ? step % *period == 0 : sampler(Mode::kTraining).EndsEpoch(step));
}

bool JobPlan::EndsAt(const RunPosition& position) const {
  return position.steps == total_steps_ || IsOutOfPatience(job_, position.plateau);
}

int JobPlan::SumSlots(Mode mode) const {
  int slots = 1;
  for (const int64_t batch_size : sampler(mode).BatchSizes()) {
    for (int left = options_.min_ranks.value_or(ranks()); left <= max_ranks(); ++left) {
      for (int rank = 0; rank < left; ++rank) {
        slots = std::max(slots, SumPlan(split(mode).ShareOf(rank, left), batch_size).slots());
      }
    }
  }
  return slots;
}

absl::StatusOr<Graph> JobPlan::BuildGraph(int64_t micro_batch_size, Mode mode, int ranks) const {
  LS_TRY_ASSIGN(Model model, Build(micro_batch_size, mode, ranks));
  layout_->Attach(model, mode);
  if (model.scores && ScorerOptionsOf(*this)) model.graph.Store(*model.scores, {kEvalScoresPort});
  return std::move(model.graph);
}

absl::Status JobPlan::OpenWeights(InputFiles& files) {
  TensorSources resumed;
  if (job_.start.steps == 0) {
    LS_TRY_ASSIGN(first_weights_, stored_weights_ ? stored_weights_->Match(*model_, job_.seed)
                                                  : DrawWeights(*model_, job_.seed));
  } else if (layout_->frozen_bytes() > 0) {
    LS_TRY_ASSIGN(resumed, OpenFrozenSource(job_, *model_, *layout_, files));
  }
  LS_TRY_ASSIGN(frozen_,
                FrozenWeights::Create(*model_, *layout_,
                                      job_.start.steps == 0 ? first_weights_ : resumed, files));
  return absl::OkStatus();
}

StoredState JobPlan::InitialState() const {
  CHECK_EQ(job_.start.steps, 0);
  return {.read = [this](ArenaSink sink) {
    LS_TRY(ReadWeights(*model_, *layout_, first_weights_, kStatePort, sink));
    return ReadAverage(*model_, *layout_, first_weights_, sink);
  }};
}

absl::StatusOr<std::string> JobPlan::FingerprintWeights() const {
  LS_TRY(frozen_->Scan());
  Hasher hasher;
  hasher.Add(frozen_->seal());
  LS_TRY(InitialState().read([&](size_t, std::string_view bytes) {
    hasher.Add(bytes);
    return absl::OkStatus();
  }));
  return FormatHash(hasher.hash());
}

Metadata JobPlan::LabelOfTrainedWeights() const {
  Metadata label;
  if (!frozen_->empty()) label[kFrozenSeal] = frozen_->seal();
  if (job_.model.lora) label[kLoraScaling] = FormatNumber(job_.model.lora->scaling());
  if (model_->class_axis == 1) label[kClassAxis] = "1";
  if (layout_->has_average()) label["ema_decay"] = FormatNumber(job_.train.ema->decay);
  return label;
}

absl::StatusOr<WeightsFile> JobPlan::WholeWeights(TensorSources state, Metadata metadata) const {
  metadata.merge(LabelOfTrainedWeights());
  metadata.erase(kFrozenSeal);
  AddFrozenTensors(frozen_->File().tensors, state);
  return Sealed(std::move(state), std::move(metadata));
}

absl::StatusOr<std::optional<StoredState>> JobPlan::InitialStateOn(int rank) const {
  if (rank > 0) return std::nullopt;
  return InitialState();
}

absl::Status JobPlan::CheckEndsAfterStart() const {
  const DataPosition& start = job_.start;
  if (total_steps_ >= start.steps && job_.train.epochs.value_or(start.epoch) >= start.epoch)
    return absl::OkStatus();
  return Invalid("it has already made ", Plural(start.steps, "step"),
                 ", more than this job asks for; raise train.steps or train.epochs");
}

}  // namespace lockstep
