#include "launcher/run/resumption.h"

#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/train/early_stopping.h"
#include "core/train/frozen_source.h"
#include "core/train/learnability.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/published_vision.h"

namespace lockstep {
namespace {

constexpr std::string_view kStartAnew = "or start a new run with --overwrite or another --output";

bool AffectsLength(const Change& change) {
  return change.key == "train.steps" || change.key == "train.epochs" ||
         change.IsUnder("train.early_stopping");
}

bool AffectsResult(const Change& change) {
  return !change.IsUnder("cluster") && !change.IsUnder("checkpoint") && !change.IsUnder("device") &&
         !change.IsUnder("checks") && change.key != "train.recompute" &&
         change.key != "train.shard";
}

// The data's fingerprints do not cover these settings.
bool ResizesImages(const Change& change) {
  return change.key.starts_with("data.train.crop_") || change.key == "data.train.interpolation";
}

// A folder may have been moved, but another commit is another model.
bool MovesToOtherCommit(const Change& change) {
  const auto before = HubName::ParsePinned(change.before);
  const auto after = HubName::ParsePinned(change.after);
  return before && after && before->commit != after->commit;
}

bool ChoosesOtherSamples(const Change& change, const DataSpec& data) {
  const auto is_part = [](const DataSource& source) { return source.split || source.max_samples; };
  if (change.key == "seed") return is_part(data.train) || (data.eval && is_part(*data.eval));
  if (change.key == "data.eval") return std::ranges::count(change.inner_keys, "split") > 0;
  return change.key == "data.eval.split" || change.key.ends_with(".max_samples") ||
         change.key.ends_with(".pack") || change.key.ends_with(".sequence_length");
}

}  // namespace

absl::StatusOr<YamlNode> ResolveEarlierJob(const Registry& registry, const std::string& text,
                                           const std::string& source) {
  LS_TRY_ASSIGN(YamlNode tree, ParseYaml(text, source));
  // The stored job may name a device that this machine lacks. It is then compared as it stands.
  absl::StatusOr<JobFile> file = ReadJobFile(registry, tree);
  return file.ok() ? std::move(file->resolved) : tree;
}

absl::StatusOr<Resumption> Resumption::Find(const Registry& registry, const RunFolder& folder,
                                            JobFile& file) {
  Resumption found;
  found.folder_ = folder.name();
  found.final_model_ = MapForReading(found.folder_ / run_file::kModel).value_or(nullptr);
  LS_TRY_ASSIGN(found.search_,
                CheckpointDirectory(found.folder_ / run_file::kCheckpoints).FindNewest());
  std::optional<Change> since_finishing;
  if (found.final_model_) {
    LS_TRY_ASSIGN(const std::string text, ReadFile(found.folder_ / run_file::kJob, kMaxYamlBytes));
    LS_TRY(found.CompareJobs(registry, text, file));
    const auto change = std::ranges::find_if(found.changes_, AffectsResult);
    if (change != found.changes_.end()) since_finishing = *change;
    found.has_its_length_ = std::ranges::none_of(found.changes_, AffectsLength);
  }
  if (found.checkpoint()) {
    LS_TRY(found.CompareJobs(registry, found.checkpoint()->provenance().job_text, file));
    for (const Change& change : found.changes_) {
      if ((change.IsUnder("model") && !change.IsOfFirstWeights() &&
           change.key != "model.overrides") ||
          MovesToOtherCommit(change) || change.IsUnder("data.normalize") || ResizesImages(change) ||
          change.IsUnder("data.normalize_targets")) {
        return found.Refuse(change);
      }
    }
    found.KeepRecord(file.job.data);
    file.job.start = found.checkpoint()->position();
    file.job.frozen_source = FindFrozenSource(*found.checkpoint());
    file.job.train.groups_follow_ranks = found.checkpoint()->progress().groups_follow_ranks;
    return found;
  }
  if (found.final_model_ && !since_finishing) {
    found.KeepRecord(file.job.data);
    return found;
  }
  if (since_finishing && found.damaged().empty()) {
    return At(
        since_finishing->origin,
        Invalid("this changes ", since_finishing->Describe(), ", but ", found.folder_.string(),
                " has finished and has no checkpoint to go on from; undo that, ", kStartAnew));
  }
  if (found.damaged().empty()) return found;
  const auto message = [](std::string* out, const auto& damage) { *out += damage.message; };
  return Invalid("no checkpoint is whole: ", absl::StrJoin(found.damaged(), "; ", message),
                 "; restore one, ", kStartAnew);
}

absl::Status Resumption::CompareJobs(const Registry& registry, const std::string& earlier_text,
                                     JobFile& file) {
  LS_TRY_ASSIGN(const YamlNode earlier,
                ResolveEarlierJob(registry, earlier_text, folder_ / run_file::kJob));
  // A run keeps its size of micro-batch, so that fewer ranks need no more memory.
  const YamlNode* train = earlier.Find("train");
  for (const char* key : {"micro_batch_size", "auto_micro_batch_size"}) {
    const YamlNode* size = train != nullptr ? train->Find(key) : nullptr;
    const YamlNode* given = file.resolved.Find("train")->Find(key);
    const bool is_given = given != nullptr && !given->is(YamlNode::Kind::kNull);
    if (size == nullptr || is_given ||
        (file.job.train.reproducible && !file.job.train.micro_batch_size))
      continue;
    YamlNode tree = file.resolved;
    tree.Find("train")->Put(*size);
    LS_TRY_ASSIGN(file, ReadJobFile(registry, std::move(tree)));
  }
  if (YamlNode tree = file.resolved; KeepVisionSettings(earlier, tree)) {
    LS_TRY_ASSIGN(file, ReadJobFile(registry, std::move(tree)));
  }
  changes_ = FindChanges(earlier, file.resolved);
  return absl::OkStatus();
}

// Checkpoints that were copied without their data.json are read as a new run's data would be.
void Resumption::KeepRecord(DataSpec& data) const {
  if (!Exists(folder_ / run_file::kData)) return;
  data.record = folder_ / run_file::kData;
  data.resumes = true;
}

absl::Status Resumption::Refuse(const Change& change) const {
  return At(change.origin, Invalid("cannot resume ", folder_.string(), ": the ",
                                   change.IsUnder("model") ? "model" : "data", " has changed (",
                                   change.Describe(), "); undo that, ", kStartAnew));
}

absl::Status Resumption::Check(const JobPlan& plan,
                               const std::map<std::string, std::string>& fingerprints) const {
  if (!checkpoint()) return absl::OkStatus();
  // An evaluation set may come or go.
  for (const auto& [key, hash] : checkpoint()->provenance().fingerprints) {
    if (!fingerprints.contains(key) || fingerprints.at(key) == hash) continue;
    for (const Change& change : changes_) {
      if (!ChoosesOtherSamples(change, plan.job().data)) continue;
      return At(change.origin,
                Invalid("cannot resume ", folder_.string(), ": changing ", change.Describe(),
                        " chooses other samples from the data; undo that, ", kStartAnew));
    }
    const auto [origin, file] = plan.job().data.FileOf(key);
    return At(
        origin,
        Invalid("cannot resume ", folder_.string(), ": the data has changed (", key, ", ", file,
                ", holds other values than the run was saved with); undo that, ", kStartAnew));
  }
  if (const absl::Status fits = plan.CheckEndsAfterStart(); !fits.ok()) {
    return At(plan.job().train.origin,
              Invalid("cannot resume ", folder_.string(), ": ", fits.message(), ", ", kStartAnew));
  }
  // A run that was only interrupted may always finish.
  const auto affects_rate = [](const Change& change) {
    return AffectsLength(change) || change.IsUnder("schedule");
  };
  if (std::ranges::any_of(changes_, affects_rate)) LS_TRY(CheckRateIsLeft(plan));
  if (std::ranges::count(changes_, "loss.type", &Change::key) > 0) LS_TRY(CheckModelCanLearn(plan));
  LS_TRY_ASSIGN(const ArenaReader read,
                checkpoint()->ReadArena(plan.model(), plan.layout(), plan.frozen(),
                                        plan.job().optimizer.origin));
  return read([](size_t, std::string_view) { return absl::OkStatus(); });
}

bool Resumption::IsFinished(const JobPlan& plan) const {
  if (!final_model_ || !checkpoint()) return final_model_ != nullptr;
  // The checkpoint is trusted over job.yaml, which the user may have edited.
  if (checkpoint()->IsPartOf(final_model_->bytes())) {
    return plan.EndsAt({.steps = checkpoint()->position().steps,
                        .plateau = ResumePlateau(plan.job(), checkpoint()->progress())});
  }
  // The last checkpoint may not have fitted on the disk.
  return has_its_length_ && damaged().empty();
}

Strings Resumption::Notes(const JobPlan& plan) const {
  Strings notes;
  bool reorders = false;
  for (const Change& change : changes_) {
    notes.push_back("changed since the run was saved: " + change.Describe());
    reorders |= change.key == "seed" || change.key == "data.shuffle";
  }
  if (!checkpoint()) return notes;
  if (auto note = DescribeLostFrozenFile(*checkpoint(), plan.job()))
    notes.push_back(*std::move(note));
  if (auto note = DescribeEarlierStop(plan.job(), checkpoint()->progress())) {
    notes.push_back(*std::move(note));
    return notes;
  }
  if (reorders)
    notes.emplace_back(
        "the order of the samples changes, so this epoch may repeat some and skip others");
  if (auto note = DescribeRateJump(plan, checkpoint()->progress().schedule_steps))
    notes.push_back(*std::move(note));
  return notes;
}

}  // namespace lockstep
