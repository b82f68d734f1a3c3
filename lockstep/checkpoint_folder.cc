#include "lockstep/checkpoint_folder.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/cluster/access.h"
#include "core/model/graph_file.h"
#include "core/train/early_stopping.h"
#include "core/train/frozen_source.h"
#include "core/train/learnability.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// To resume, the program compares job files. A C++ program has none, so its checkpoints list its
// settings among the data's fingerprints. How they are spelt must never change.
constexpr const char* kModelKey = "model";
constexpr const char* kLengthKey = "train.steps";
constexpr const char* kAutoSizeKey = "train.auto_micro_batch_size";

std::string SpellLayers(const std::vector<LayerSpec>& layers) {
  std::string text;
  for (const LayerSpec& layer : layers) {
    absl::StrAppend(&text, layer.name, ":", layer.type, "(", absl::StrJoin(layer.inputs, ","), "){",
                    SpellAttrs(layer.attrs), "}[", SpellLayers(layer.layers), "]");
  }
  return text;
}

std::string FingerprintModel(const Job& job) {
  const ModelSpec& model = job.model;
  Attrs rest = {{"family", model.family}, {"freeze", model.freeze.globs}};
  if (model.graph_file) rest.Set("graph", model.graph_file->checksum);
  if (const std::optional<LoraSpec>& lora = model.lora) {
    rest.Set("lora", Floats{static_cast<double>(lora->r), lora->scaling(), lora->lora_dropout});
    rest.Set("lora.target_modules", lora->target_modules);
  }
  for (const auto& [key, scale] : {std::pair("inputs", &job.data.normalize),
                                   std::pair("targets", &job.data.normalize_targets)}) {
    if (!*scale) continue;
    rest.Set(absl::StrCat(key, ".mean"), (*scale)->mean);
    rest.Set(absl::StrCat(key, ".std"), (*scale)->std);
  }
  return FormatHash(
      HashBytes(SpellLayers(model.layers) + SpellAttrs(model.config) + SpellAttrs(rest)));
}

std::string SpellGroups(const std::vector<ParameterGroup>& groups) {
  std::string text;
  for (const auto& [match, lr, weight_decay] : groups) {
    absl::StrAppend(&text, "[", absl::StrJoin(match.globs, ","), ";", lr ? FormatNumber(*lr) : "",
                    ";", weight_decay ? FormatNumber(*weight_decay) : "", "]");
  }
  return text;
}

// The settings that may change when a run is resumed, by the job file's keys.
std::map<std::string, std::string> SpellSettings(const JobPlan& plan) {
  const Job& job = plan.job();
  const Schedule& schedule = job.schedule;
  const bool has_length =
      schedule.decay == Schedule::Decay::kLinear || schedule.decay == Schedule::Decay::kCosine;
  return {
      {"seed", absl::StrCat(job.seed)},
      {"data.shuffle", absl::StrCat(job.data.shuffle)},
      {"data.drop_last", absl::StrCat(job.data.drop_last)},
      {"data.augment",
       job.data.augment ? absl::StrCat(job.data.augment->flip, ",", job.data.augment->crop_padding)
                        : ""},
      {"model.weights", job.model.weights},
      {"model.pretrained", job.model.pretrained},
      {"model.adapter", job.model.adapter},
      {"loss", job.loss.type + ":" + SpellAttrs(job.loss.attrs)},
      {"optimizer",
       absl::StrCat(job.optimizer.type, ":", SpellAttrs(job.optimizer.attrs),
                    absl::StrJoin(job.no_decay.globs, ","), SpellGroups(job.parameter_groups))},
      {"schedule",
       absl::StrCat(static_cast<int>(schedule.decay), ",", schedule.WarmupSteps(plan.total_steps()),
                    ",", FormatNumber(schedule.min_lr), ",", schedule.step_size, ",",
                    FormatNumber(schedule.gamma), ",", has_length ? plan.schedule_steps() : 0)},
      {"train.batch_size", absl::StrCat(job.train.batch_size)},
      {"train.micro_batch_size", absl::StrCat(job.train.micro_batch_size.value_or(0))},
      {kAutoSizeKey,
       absl::StrCat(job.train.auto_micro_batch_size.value_or(plan.micro_batch_size()))},
      {"train.clip_grad_norm", FormatNumber(job.train.clip_grad_norm.value_or(0))},
      {"train.ema_decay", job.train.ema ? absl::StrCat(FormatNumber(job.train.ema->decay), ",",
                                                       job.train.ema->warms_up)
                                        : ""},
      {"train.precision", std::string(PrecisionName(job.train.precision))}};
}

}  // namespace

CheckpointFolder::CheckpointFolder(OutputFolder output, int64_t keep)
    : output_(std::move(output)),
      retries_(output_, [this](const std::string& warning) { notes_.push_back(warning); }),
      directory_(output_.path() / run_file::kCheckpoints),
      keep_(keep) {
  if (!output_.lock_warning().empty()) notes_.push_back(output_.lock_warning());
  output_.Remember(run_file::kBest);
}

absl::StatusOr<std::unique_ptr<CheckpointFolder>> CheckpointFolder::Open(const fs::path& path,
                                                                         int64_t keep,
                                                                         bool resume) {
  OutputFolder output(path);
  LS_TRY(output.Lock());
  std::unique_ptr<CheckpointFolder> folder(new CheckpointFolder(std::move(output), keep));
  if (IsTaken(path / run_file::kJob)) {
    return Invalid(path.string(), " has a ", run_file::kJob,
                   ", so it may be a run of the lockstep program; choose another output");
  }
  if (!resume && (!folder->directory_.Steps().empty() || IsTaken(path / run_file::kBest))) {
    return Invalid(path.string(), " already holds a run; set `resume`, or choose another output");
  }
  LS_TRY_ASSIGN(CheckpointDirectory::Search search,
                CheckpointDirectory(path / run_file::kCheckpoints).FindNewest());
  if (!search.newest && !search.damaged.empty()) {
    return Invalid("no checkpoint is whole: ", search.damaged.front().message,
                   "; restore one, or choose another output");
  }
  folder->newest_ = std::move(search.newest);
  return folder;
}

void CheckpointFolder::SetStart(Job& job) const {
  if (!newest_) return;
  job.start = newest_->position();
  job.frozen_source = FindFrozenSource(*newest_);
  // The default size is a rank's share in the first run, so that fewer ranks need no more memory.
  const auto& saved = newest_->provenance().fingerprints;
  int64_t size = 0;
  if (saved.contains(kAutoSizeKey) && absl::SimpleAtoi(saved.at(kAutoSizeKey), &size))
    job.train.auto_micro_batch_size = size;
}

absl::Status CheckpointFolder::Admit(const JobPlan& plan) {
  provenance_ = {.run = newest_ ? newest_->provenance().run : FormatHash(HashBytes(FreshToken())),
                 .job_text = "# A C++ program wrote this checkpoint, so it has no job file.\n",
                 .fingerprints = plan.FingerprintData()};
  provenance_.fingerprints[kModelKey] = FingerprintModel(plan.job());
  if (newest_) LS_TRY(At("cannot resume " + output_.name().string(), CheckFits(plan)));
  NoteChanges(plan);
  provenance_.fingerprints.merge(SpellSettings(plan));
  provenance_.fingerprints[kLengthKey] = absl::StrCat(plan.total_steps());
  RemoveDrafts();
  return absl::OkStatus();
}

absl::Status CheckpointFolder::CheckFits(const JobPlan& plan) const {
  const auto& saved = newest_->provenance().fingerprints;
  if (!saved.contains(kModelKey))
    return Invalid("the lockstep program wrote it; resume it with that");
  for (const auto& [key, hash] : provenance_.fingerprints) {
    // An evaluation set may come or go.
    if (!saved.contains(key) || saved.at(key) == hash) continue;
    return Invalid(key == kModelKey ? "the model or data.normalize" : key,
                   " has changed; undo that, or choose another output");
  }
  LS_TRY(plan.CheckEndsAfterStart());
  // A run that was only interrupted may always finish.
  const auto is_kept = [&](const char* key, const std::string& text) {
    return saved.contains(key) && saved.at(key) == text;
  };
  if (is_kept(kLengthKey, absl::StrCat(plan.total_steps())) &&
      is_kept("schedule", SpellSettings(plan).at("schedule"))) {
    return absl::OkStatus();
  }
  return CheckRateIsLeft(plan);
}

void CheckpointFolder::NoteChanges(const JobPlan& plan) {
  if (!newest_) {
    if (plan.job().checkpoint.best && Exists(output_.path() / run_file::kBest)) {
      notes_.push_back(absl::StrCat("there is no checkpoint, so the run starts anew and replaces ",
                                    run_file::kBest));
    }
    return;
  }
  if (auto note = DescribeLostFrozenFile(*newest_, plan.job())) notes_.push_back(*std::move(note));
  if (auto note = DescribeEarlierStop(plan.job(), newest_->progress()))
    notes_.push_back(*std::move(note));
  const auto& saved = newest_->provenance().fingerprints;
  for (const auto& [key, text] : SpellSettings(plan)) {
    if (saved.contains(key) && saved.at(key) != text)
      notes_.push_back("changed since the run was saved: " + key);
  }
}

// A process that was killed in a save leaves its draft behind.
void CheckpointFolder::RemoveDrafts() const {
  std::error_code ignored;
  for (const fs::path& prefix :
       {output_.path() / run_file::kBest, directory_.folder() / CheckpointDirectory::kPrefix,
        directory_.folder() / CheckpointDirectory::kFrozenDraft}) {
    for (const fs::path& file : fs::directory_iterator(prefix.parent_path(), ignored)) {
      if (file.string().starts_with(prefix.string()) && file.string().ends_with(kUnfinished))
        fs::remove_all(file, ignored);
    }
  }
}

Provenance CheckpointFolder::ProvenanceOn(const Device& device) const {
  Provenance provenance = provenance_;
  provenance.platform = DescribePlatform(device);
  return provenance;
}

absl::Status CheckpointFolder::Explain(const absl::Status& error) const {
  if (!output_.is_rescued()) return output_.Show(error);
  return At("the run, which is now in " + output_.name().string(), output_.Show(error));
}

// Nobody would see a warning in time, so no save may be skipped, and each is treated as a last one.
absl::StatusOr<SaveStep> CheckpointFolder::PlanSave(const SaveRequest& request) {
  const SaveStep step = retries_.Next(
      {request.is_periodic() ? SaveRequest::Occasion::kStop : request.occasion, request.is_first});
  if (step != SaveStep::kUnsaved) return step;
  if (request.occasion != SaveRequest::Occasion::kFinish) return retries_.cause();
  // The caller gets the final weights in memory.
  notes_.push_back(absl::StrCat("the last step was not saved: ", retries_.cause().message()));
  return step;
}

absl::Status CheckpointFolder::Publish(const Draft& draft) {
  const absl::Status published = GiveFinalName(draft);
  if (std::error_code ignored; !published.ok()) fs::remove_all(draft.path, ignored);
  retries_.Note(output_.Show(published));
  return absl::OkStatus();
}

absl::Status CheckpointFolder::GiveFinalName(const Draft& draft) {
  LS_TRY(draft.error);
  LS_TRY(output_.CheckIsHeld());
  if (draft.kind != Draft::Kind::kCheckpoint) {
    LS_TRY(directory_.PublishWeights(draft.path, draft.place));
    output_.Remember(run_file::kBest);
    return absl::OkStatus();
  }
  const absl::Status restored = output_.Restore();
  if (!absl::IsDataLoss(restored)) LS_TRY(restored);
  if (!restored.ok()) notes_.emplace_back(restored.message());
  LS_TRY(directory_.Publish(draft.path, draft.step));
  return directory_.Prune(keep_);
}

absl::Status CheckpointFolder::OnDamage(const CheckpointDirectory::Damage& damage) {
  notes_.push_back(output_.Show(damage.message) + "; it was set aside");
  return directory_.SetAside(damage.step);
}

absl::Status CheckpointFolder::OnNote(const std::string& note) {
  notes_.push_back(note);
  return absl::OkStatus();
}

}  // namespace lockstep
