#include "launcher/worker/state_files.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "core/base/text.h"
#include "launcher/run/names.h"
#include "launcher/system/log.h"

namespace lockstep {

namespace fs = std::filesystem;
using WrittenFile = notice::Written::File;

StateFiles::StateFiles(const JobPlan& plan, fs::path folder, Provenance provenance,
                       LauncherChannel& launcher)
    : plan_(plan),
      folder_(std::move(folder)),
      directory_(folder_ / run_file::kCheckpoints),
      provenance_(std::move(provenance)),
      launcher_(launcher) {}

absl::StatusOr<std::optional<HostState>> StateFiles::Load(Rendezvous& rendezvous, Range writers,
                                                          bool came_late) const {
  CheckpointDirectory::Search search;
  int64_t steps = -1;
  if (writers.size() > 0 && writers.begin == rendezvous.rank()) {
    LS_TRY_ASSIGN(search, directory_.FindNewest(provenance_.run));
    for (const auto& [step, message] : search.damaged)
      LS_TRY(launcher_.Notify(notice::Damaged{step, message}));
    steps = search.newest ? search.newest->position().steps : 0;
  }
  LS_TRY_ASSIGN(const Strings held,
                rendezvous.Exchange("checkpoints", absl::StrCat(steps), kSetupTimeout));
  const auto newest =
      std::ranges::max_element(held, {}, [](const std::string& text) { return std::stoll(text); });
  LS_TRY_ASSIGN(const Strings late,
                rendezvous.Exchange("latecomers", came_late ? "late" : "", kSetupTimeout));
  if (*newest == "0" && std::ranges::count(late, "") == 0) {
    return absl::DataLossError(
        "every machine that held the job's state has gone, and the rest have no checkpoint; start "
        "it again with --resume and one of those machines");
  }
  if (newest - held.begin() != rendezvous.rank()) return std::nullopt;
  return Read(search.newest);
}

absl::StatusOr<HostState> StateFiles::Read(const std::optional<Checkpoint>& checkpoint) const {
  const int64_t steps = checkpoint ? checkpoint->position().steps : 0;
  if (steps < plan_.job().start.steps) {
    return absl::DataLossError(
        absl::StrCat("the checkpoint of step ", plan_.job().start.steps,
                     " has gone since the run was resumed; resume it again"));
  }
  if (checkpoint && plan_.job().train.reproducible &&
      checkpoint->provenance().platform != provenance_.platform) {
    LS_TRY(launcher_.Notify(notice::Note{absl::StrCat(
        "the checkpoint comes from ", checkpoint->provenance().platform, ", and this is ",
        provenance_.platform, ", so the last bits may differ from an unbroken run's")}));
  }
  LS_TRY_ASSIGN(HostState state, checkpoint ? checkpoint->ReadState(plan_) : InitialState(plan_));
  if (plan_.job().checkpoint.best) state.position.best = ReadBestValue();
  if (plan_.job().checkpoint.best && checkpoint && !state.position.best &&
      Exists(folder_ / run_file::kBest)) {
    LS_TRY(launcher_.Notify(notice::Note{
        absl::StrCat(run_file::kBest, " was chosen by another metric or on other data, ",
                     "so the next evaluation's weights will replace it")}));
  }
  LS_TRY(launcher_.Notify(notice::Loaded{steps}));
  return state;
}

// The checkpoint comes last: one that exists vouches for the files of its step.
absl::Status StateFiles::Write(const Snapshot& snapshot) {
  const SaveOrder& order = snapshot.order;
  if (order.best) LS_TRY(WriteAndNotify(WrittenFile::kBest, folder_ / run_file::kBest, snapshot));
  if (order.model)
    LS_TRY(WriteAndNotify(WrittenFile::kModel, folder_ / run_file::kModel, snapshot));
  if (!order.checkpoint) return absl::OkStatus();
  return WriteAndNotify(WrittenFile::kCheckpoint, directory_.PathOf(order.position.steps),
                        snapshot);
}

absl::Status StateFiles::WriteAndNotify(WrittenFile kind, const fs::path& place,
                                        const Snapshot& snapshot) {
  const absl::Time start = absl::Now();
  const RunPosition& position = snapshot.order.position;
  const fs::path path =
      absl::StrCat(place.string(), ".", ++writes_, run_file::DraftSuffix(getpid()));
  Metadata metadata;
  if (kind == WrittenFile::kBest) {
    metadata = BestLabel();
    metadata["step"] = absl::StrCat(position.steps);
    metadata["value"] = FormatNumber(*position.best);
  }
  std::error_code ignored;
  if (kind == WrittenFile::kCheckpoint) fs::create_directory(directory_.folder(), ignored);
  const absl::Status written =
      kind == WrittenFile::kCheckpoint
          ? WriteCheckpoint(path, plan_, provenance_, position, snapshot.arena)
          : WriteWeights(path, snapshot.arena, metadata);
  if (kind == WrittenFile::kBest) best_is_unsaved_ = !written.ok();
  if (written.ok()) {
    Log("wrote ", place.filename().string(), " in ",
        absl::ToDoubleMilliseconds(absl::Now() - start), " ms; training paused for ",
        absl::ToDoubleMilliseconds(snapshot.pause), " ms");
  } else {
    fs::remove_all(path, ignored);
  }
  return launcher_.Notify(notice::Written{kind, position.steps, path.filename(), written});
}

absl::Status StateFiles::WriteWeights(const std::string& path, std::span<const char> arena,
                                      Metadata metadata) const {
  LS_TRY_ASSIGN(const NamedTensors tensors, NameWeights(plan_.model(), plan_.layout(), arena));
  return WriteFileDurably(path, SafetensorsFile(tensors, std::move(metadata)).pieces());
}

// What must be the same for an earlier value to be worth comparing with.
Metadata StateFiles::BestLabel() const {
  const BestRule& rule = *plan_.job().checkpoint.best;
  return {{"run", provenance_.run},
          {"metric", rule.metric},
          {"mode", rule.maximize ? "max" : "min"},
          {"data", provenance_.fingerprints.at("data.eval.inputs") +
                       provenance_.fingerprints.at("data.eval.targets")}};
}

// The file itself is the record, as it may be newer than any checkpoint.
std::optional<double> StateFiles::ReadBestValue() const {
  const auto file = MapForReading(folder_ / run_file::kBest);
  Metadata stored;
  double value = 0;
  if (!file.ok() || !ParseSafetensors((*file)->bytes(), &stored).ok() ||
      !std::ranges::includes(stored, BestLabel()) || !absl::SimpleAtod(stored["value"], &value)) {
    return std::nullopt;
  }
  return value;
}

}  // namespace lockstep
