#include "core/train/state_files.h"

#include <unistd.h>

#include <algorithm>

#include "absl/functional/overload.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"

namespace lockstep {

namespace fs = std::filesystem;

std::string SpellAttrs(const Attrs& attrs) {
  const auto number = [](std::string* out, auto value) {
    *out += FormatNumber(static_cast<double>(value));
  };
  const auto spell = absl::Overload{
      [](bool value) -> std::string { return value ? "true" : "false"; },
      [](int64_t value) { return absl::StrCat(value); },
      [](double value) { return FormatNumber(value); },
      [](const std::string& value) { return value; },
      [](const Strings& values) { return absl::StrJoin(values, ","); },
      [&]<typename T>(const std::vector<T>& values) { return absl::StrJoin(values, ",", number); }};
  std::string text;
  for (const auto& [name, value] : attrs.entries())
    absl::StrAppend(&text, name, "=", std::visit(spell, value), ";");
  return text;
}

StateFiles::StateFiles(const JobPlan& plan, fs::path folder, Provenance provenance, Owner& owner)
    : plan_(plan),
      folder_(std::move(folder)),
      directory_(folder_ / run_file::kCheckpoints),
      provenance_(std::move(provenance)),
      owner_(owner) {}

absl::StatusOr<std::optional<HostState>> StateFiles::Load(Rendezvous& rendezvous) {
  CheckpointDirectory::Search search;
  int64_t steps = -1;
  if (reads_) {
    LS_TRY_ASSIGN(search, directory_.FindNewest(provenance_.run));
    for (const CheckpointDirectory::Damage& damage : search.damaged)
      LS_TRY(owner_.OnDamage(damage));
    steps = search.newest ? search.newest->position().steps : 0;
  }
  LS_TRY_ASSIGN(const Strings held,
                rendezvous.Exchange("checkpoints", absl::StrCat(steps), kSetupTimeout));
  const auto newest =
      std::ranges::max_element(held, {}, [](const std::string& text) { return std::stoll(text); });
  LS_TRY_ASSIGN(const Strings late,
                rendezvous.Exchange("latecomers", came_late_ ? "late" : "", kSetupTimeout));
  if (*newest == "0" && std::ranges::count(late, "") == 0) {
    return absl::DataLossError(
        "every machine that held the job's state has gone, and the rest have no checkpoint; start "
        "it again with --resume and one of those machines");
  }
  if (newest - held.begin() != rendezvous.rank()) return std::nullopt;
  return Read(search.newest);
}

absl::StatusOr<HostState> StateFiles::Read(const std::optional<Checkpoint>& checkpoint) const {
  const Job& job = plan_.job();
  const int64_t steps = checkpoint ? checkpoint->position().steps : 0;
  if (steps < job.start.steps) {
    return absl::DataLossError(
        absl::StrCat("the checkpoint of step ", job.start.steps,
                     " has gone since the run was resumed; resume it again"));
  }
  if (checkpoint && job.train.reproducible &&
      checkpoint->provenance().platform != provenance_.platform) {
    LS_TRY(owner_.OnNote(absl::StrCat(
        "the checkpoint comes from ", checkpoint->provenance().platform, ", and this is ",
        provenance_.platform, ", so the last bits may differ from an unbroken run's")));
  }
  LS_TRY_ASSIGN(HostState state, checkpoint ? StateOf(*checkpoint) : plan_.InitialState());
  if (job.checkpoint.best) state.position.best = ReadBestValue();
  if (job.checkpoint.best && checkpoint && !state.position.best &&
      Exists(folder_ / run_file::kBest)) {
    LS_TRY(owner_.OnNote(absl::StrCat(run_file::kBest,
                                      " was chosen by another metric or loss, or on other data, ",
                                      "so the next evaluation's weights will replace it")));
  }
  LS_TRY(owner_.OnLoad(steps));
  return state;
}

absl::StatusOr<HostState> StateFiles::StateOf(const Checkpoint& checkpoint) const {
  const SavedProgress& saved = checkpoint.progress();
  const int64_t steps = saved.position.steps;
  // A run that has been cut down to this step has yet to make its final evaluation.
  HostState state = {{.steps = steps,
                      .settled = saved.evaluated && steps < plan_.total_steps(),
                      .skipped = saved.skipped_steps}};
  LS_TRY_ASSIGN(state.arena,
                checkpoint.ReadArena(plan_.model(), plan_.layout(), plan_.job().optimizer.origin));
  return state;
}

// The checkpoint is written last, so that if it exists, the other files of its step do too.
absl::Status StateFiles::Write(const Snapshot& snapshot) {
  using enum Draft::Kind;
  const SaveOrder& order = snapshot.order;
  if (order.best) LS_TRY(WriteDraft(kBest, folder_ / run_file::kBest, snapshot));
  if (order.model) LS_TRY(WriteDraft(kModel, folder_ / run_file::kModel, snapshot));
  if (!order.checkpoint) return absl::OkStatus();
  return WriteDraft(kCheckpoint, directory_.PathOf(order.position.steps), snapshot);
}

absl::Status StateFiles::WriteDraft(Draft::Kind kind, const fs::path& place,
                                    const Snapshot& snapshot) {
  const absl::Time start = absl::Now();
  const fs::path path =
      absl::StrCat(place.string(), ".", ++drafts_, run_file::DraftSuffix(getpid()));
  const absl::Status written = WriteAt(path, kind, snapshot);
  if (kind == Draft::Kind::kBest) best_is_unsaved_ = !written.ok();
  if (std::error_code ignored; !written.ok()) fs::remove_all(path, ignored);
  return owner_.Publish({kind, snapshot.order.position.steps, place, path, written,
                         absl::Now() - start, snapshot.pause});
}

absl::Status StateFiles::WriteAt(const fs::path& path, Draft::Kind kind,
                                 const Snapshot& snapshot) const {
  const RunPosition& position = snapshot.order.position;
  if (kind == Draft::Kind::kCheckpoint) {
    std::error_code ignored;
    fs::create_directory(directory_.folder(), ignored);
    const SavedProgress progress = {plan_.sampler(Mode::kTraining).PositionAfter(position.steps),
                                    position.skipped,
                                    position.settled || !plan_.EvaluatesAfter(position.steps),
                                    plan_.schedule_steps(), plan_.job().train.groups_follow_ranks};
    return WriteCheckpoint(path, plan_.model(), plan_.layout(), provenance_, progress,
                           snapshot.arena);
  }
  Metadata metadata;
  if (kind == Draft::Kind::kBest) {
    metadata = BestLabel();
    metadata["step"] = absl::StrCat(position.steps);
    metadata["value"] = FormatNumber(*position.best);
  }
  LS_TRY_ASSIGN(const NamedTensors tensors,
                NameWeights(plan_.model(), plan_.layout(), snapshot.arena));
  return WriteFileDurably(path, SafetensorsFile(tensors, std::move(metadata)).pieces());
}

// Gives what must be the same for an earlier best value to be comparable with this run's.
Metadata StateFiles::BestLabel() const {
  const BestRule& rule = *plan_.job().checkpoint.best;
  const Component& loss = plan_.job().loss;
  return {{"run", provenance_.run},
          {"loss", rule.metric == "loss" ? loss.type + ":" + SpellAttrs(loss.attrs) : ""},
          {"metric", rule.metric},
          {"mode", rule.maximize ? "max" : "min"},
          {"data", provenance_.fingerprints.at("data.eval.inputs") +
                       provenance_.fingerprints.at("data.eval.targets")}};
}

// The value comes from the weights' own file, which may be newer than any checkpoint.
std::optional<double> StateFiles::ReadBestValue() const {
  const auto file = MapForReading(folder_ / run_file::kBest);
  Metadata stored;
  double value = 0;
  if (!file.ok() || !ParseSafetensors((*file)->bytes(), &stored).ok()) return std::nullopt;
  const Metadata label = BestLabel();
  stored.try_emplace("loss", label.at("loss"));  // An older file does not name its loss.
  if (!std::ranges::includes(stored, label) || !absl::SimpleAtod(stored["value"], &value))
    return std::nullopt;
  return value;
}

}  // namespace lockstep
