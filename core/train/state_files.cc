#include "core/train/state_files.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "absl/functional/overload.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "core/base/text.h"
#include "core/state/output_folder.h"
#include "core/state/seal.h"
#include "core/train/early_stopping.h"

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

// Attempts are numbered from a random start, as containers that share a folder may have equal pids.
StateFiles::StateFiles(const JobPlan& plan, fs::path folder, Provenance provenance, Owner& owner)
    : plan_(plan),
      folder_(std::move(folder)),
      directory_(folder_ / run_file::kCheckpoints),
      provenance_(std::move(provenance)),
      owner_(owner),
      attempts_(std::random_device()()) {
  plan.frozen().SetFolder(directory_.folder());
}

absl::StatusOr<std::optional<StoredState>> StateFiles::Load(Rendezvous& rendezvous) {
  absl::StatusOr<std::optional<StoredState>> state = LoadNewest(rendezvous);
  return state.ok() ? state : ShowFolder(state.status());
}

// Other machines see an error too, and a path under /proc would tell them nothing.
absl::Status StateFiles::ShowFolder(const absl::Status& status) const {
  std::error_code error;
  const fs::path name = fs::canonical(folder_, error);
  return error ? status : ReplacePath(status, folder_, name);
}

absl::StatusOr<std::optional<StoredState>> StateFiles::LoadNewest(Rendezvous& rendezvous) {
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

absl::StatusOr<StoredState> StateFiles::Read(const std::optional<Checkpoint>& checkpoint) const {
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
  LS_TRY_ASSIGN(StoredState state, checkpoint ? StateOf(*checkpoint) : plan_.InitialState());
  if (job.checkpoint.best) state.position.best = ReadBestValue();
  if (job.checkpoint.best && checkpoint && !state.position.best &&
      Exists(folder_ / run_file::kBest)) {
    LS_TRY(owner_.OnNote(absl::StrCat(
        run_file::kBest, " is damaged, or was chosen by another metric or loss, or on other data, ",
        "so the next evaluation's weights will replace it")));
  }
  state.read = [this, steps, read = std::move(state.read)](ArenaSink sink) {
    LS_TRY(ShowFolder(read(sink)));
    return owner_.OnLoad(steps);
  };
  return state;
}

absl::StatusOr<StoredState> StateFiles::StateOf(const Checkpoint& checkpoint) const {
  const SavedProgress& saved = checkpoint.progress();
  const int64_t steps = saved.position.steps;
  StoredState state = {{.steps = steps,
                        .skipped = saved.skipped_steps,
                        .plateau = ResumePlateau(plan_.job(), saved)}};
  // A run that has been cut down to this step has yet to make its final evaluation.
  state.position.settled = saved.evaluated && !plan_.EndsAt(state.position);
  LS_TRY_ASSIGN(state.read, checkpoint.ReadArena(plan_.model(), plan_.layout(), plan_.frozen(),
                                                 plan_.job().optimizer.origin));
  return state;
}

absl::Status StateFiles::Write(const Snapshot& snapshot) {
  using enum SaveRequest::Occasion;
  constexpr absl::Duration kPollPeriod = absl::Milliseconds(50);
  const std::lock_guard lock(held_best_mutex_);
  const SaveOrder& order = snapshot.order;
  if (!order.has_files()) return absl::OkStatus();
  SaveRequest request = {!order.is_last                 ? kPeriodic
                         : plan_.EndsAt(order.position) ? kFinish
                                                        : kStop};
  for (;; request.is_first = false) {
    LS_TRY_ASSIGN(const SaveStep step, owner_.PlanSave(request));
    EndAttempt();
    switch (step) {
      case SaveStep::kWrite:
        LS_TRY(WriteDrafts(snapshot));
        break;
      case SaveStep::kWait:
        if (snapshot.shards != nullptr) LS_TRY(snapshot.shards->Yield());
        absl::SleepFor(kPollPeriod);
        break;
      case SaveStep::kSaved:
        std::string().swap(held_best_);
        return absl::OkStatus();
      case SaveStep::kUnsaved:
        if (order.best) HoldBest(snapshot);
        return absl::OkStatus();
    }
  }
}

absl::StatusOr<WrittenFile> StateFiles::WriteShard(const std::string& draft, const ShardMap& map,
                                                   int shard, const ArenaSource& arena) {
  return WriteShardFile(directory_.folder() / fs::path(draft).filename(), plan_.model(), map, shard,
                        arena);
}

// The owner has dealt with the attempt's drafts, so a frozen one that is left is of no use.
void StateFiles::EndAttempt() {
  if (std::error_code ignored; !frozen_draft_.empty()) fs::remove(frozen_draft_, ignored);
  frozen_draft_.clear();
  ++attempts_;
}

absl::Status StateFiles::ProvideFrozenFile(const fs::path& draft) {
  std::error_code ignored;
  fs::create_directory(directory_.folder(), ignored);
  if (!frozen_draft_.empty()) return frozen_status_;
  if (plan_.frozen().empty() || plan_.frozen().IsInFolder()) return absl::OkStatus();
  frozen_draft_ = directory_.FrozenDraftFor(draft);
  frozen_status_ = WriteWeightsFile(frozen_draft_, plan_.frozen().File());
  // The trained weights must be saved even if the frozen ones can no longer be read. A resume then
  // takes those from the job's first weights.
  if (absl::IsDataLoss(frozen_status_))
    frozen_status_ = WriteFileDurably(frozen_draft_, std::string_view());
  if (!frozen_status_.ok()) fs::remove(frozen_draft_, ignored);
  return frozen_status_;
}

void StateFiles::HoldBest(const Snapshot& snapshot) {
  std::string().swap(held_best_);
  const auto file = Sealed(NameWeights(plan_.model(), plan_.layout(), snapshot.arena),
                           LabelOfBest(snapshot.order.position));
  try {
    if (file.ok()) held_best_ = JoinWeightsFile(*file).value_or("");
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): they count as unsaved.
  }
  if (!snapshot.check().ok()) std::string().swap(held_best_);
  best_is_unsaved_ = held_best_.empty();
}

// The checkpoint is written last, so that if it exists, the other files of its step do too.
absl::Status StateFiles::WriteDrafts(const Snapshot& snapshot) {
  using enum Draft::Kind;
  const SaveOrder& order = snapshot.order;
  if (order.best || !held_best_.empty())
    LS_TRY(WriteDraft(kBest, folder_ / run_file::kBest, snapshot));
  if (order.model) LS_TRY(WriteDraft(kModel, folder_ / run_file::kModel, snapshot));
  if (!order.checkpoint) return absl::OkStatus();
  return WriteDraft(kCheckpoint, directory_.PathOf(order.position.steps), snapshot);
}

absl::Status StateFiles::WriteDraft(Draft::Kind kind, const fs::path& place,
                                    const Snapshot& snapshot) {
  const absl::Time start = absl::Now();
  const fs::path path =
      absl::StrCat(place.string(), ".", attempts_, run_file::DraftSuffix(getpid()));
  const absl::Status written = WriteAt(path, kind, snapshot);
  const absl::Status intact = snapshot.check();
  if (std::error_code ignored; !written.ok() || !intact.ok()) fs::remove_all(path, ignored);
  LS_TRY(intact);
  return owner_.Publish({kind, snapshot.order.position.steps, place, path, written,
                         absl::Now() - start, snapshot.pause});
}

absl::Status StateFiles::WriteAt(const fs::path& path, Draft::Kind kind, const Snapshot& snapshot) {
  const RunPosition& position = snapshot.order.position;
  const bool is_whole = kind != Draft::Kind::kCheckpoint && !plan_.job().model.lora;
  if (!is_whole) LS_TRY(ProvideFrozenFile(path));
  if (kind == Draft::Kind::kCheckpoint) {
    const SavedProgress progress = {plan_.sampler(Mode::kTraining).PositionAfter(position.steps),
                                    position.skipped,
                                    position.settled || !plan_.EvaluatesAfter(position.steps),
                                    plan_.schedule_steps(),
                                    plan_.job().train.groups_follow_ranks,
                                    PlateauRuleOf(plan_.job()),
                                    position.plateau};
    return WriteCheckpoint(path, plan_.model(), plan_.layout(), plan_.LabelOfTrainedWeights(),
                           provenance_, progress, snapshot);
  }
  const bool is_best = kind == Draft::Kind::kBest;
  WeightsFile state;
  if (is_best && !snapshot.order.best) {
    LS_TRY_ASSIGN(state, WeightsFile::Parse(held_best_));
    LS_TRY(state.Verify());
  } else {
    state = {NameWeights(plan_.model(), plan_.layout(), snapshot.arena),
             is_best ? LabelOfBest(position) : Metadata()};
  }
  state.metadata.merge(plan_.LabelOfTrainedWeights());
  LS_TRY_ASSIGN(const WeightsFile file, is_whole ? plan_.WholeWeights(state.tensors, state.metadata)
                                                 : Sealed(state.tensors, state.metadata));
  return WriteWeightsFile(path, file);
}

Metadata StateFiles::LabelOfBest(const RunPosition& position) const {
  Metadata metadata = BestLabel();
  metadata["step"] = absl::StrCat(position.steps);
  metadata["value"] = FormatNumber(*position.best);
  return metadata;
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
  const std::lock_guard lock(held_best_mutex_);
  return ValueOfBest(OpenBest());
}

absl::StatusOr<WeightsFile> StateFiles::OpenBest() const {
  return held_best_.empty() ? WeightsFile::Map(folder_ / run_file::kBest)
                            : WeightsFile::Parse(held_best_);
}

std::optional<double> StateFiles::ValueOfBest(const absl::StatusOr<WeightsFile>& file) const {
  if (!file.ok() || !file->Verify().ok()) return std::nullopt;
  Metadata stored = file->metadata;
  double value = 0;
  const Metadata label = BestLabel();
  stored.try_emplace("loss", label.at("loss"));  // An older file does not name its loss.
  if (!std::ranges::includes(stored, label) || !absl::SimpleAtod(stored["value"], &value))
    return std::nullopt;
  return value;
}

absl::StatusOr<std::optional<double>> StateFiles::ShareBest(Rendezvous& rendezvous,
                                                            Connect connect) {
  const std::lock_guard lock(held_best_mutex_);
  absl::StatusOr<WeightsFile> own = absl::NotFoundError("this rank reads no folder");
  if (reads_ || !held_best_.empty()) own = OpenBest();

  struct Offer {
    double value = NAN;  // NaN if the rank has no best weights.
    uint64_t reads = 0;
  };
  const Offer offer = {ValueOfBest(own).value_or(NAN), reads_};
  LS_TRY_ASSIGN(const std::vector<Offer> offers, ExchangeValues(rendezvous, "best weights", offer));
  const double sign = plan_.job().checkpoint.best->maximize ? 1 : -1;
  const auto best = std::ranges::max_element(offers, {}, [&](const Offer& other) {
    return std::isnan(other.value) ? -HUGE_VAL : sign * other.value;
  });
  if (std::isnan(best->value)) return std::nullopt;

  const auto lacks = [&](const Offer& other) { return other.reads && other.value != best->value; };
  if (std::ranges::any_of(offers, lacks)) {
    const int root = static_cast<int>(best - offers.begin());
    LS_TRY_ASSIGN(const auto peers, connect());
    std::string sent;
    if (rendezvous.rank() == root) {
      for (const auto& [name, source] : plan_.frozen().File().tensors) own->tensors.erase(name);
      LS_TRY_ASSIGN(const WeightsFile trained, Sealed(own->tensors, own->metadata));
      LS_TRY_ASSIGN(sent, JoinWeightsFile(trained));
    }
    LS_TRY_ASSIGN(
        const Strings sizes,
        rendezvous.Exchange("size of the best weights", absl::StrCat(sent.size()), kSetupTimeout));
    const size_t bytes = std::stoull(sizes[root]);
    // The file goes in pieces, so that only the ranks that lack it need room for it.
    std::string piece(std::min<size_t>(bytes, 4 << 20), '\0');
    std::string received;
    if (lacks(offer)) received.reserve(bytes);
    for (size_t at = 0; at < bytes; at += piece.size()) {
      const size_t count = std::min(piece.size(), bytes - at);
      if (rendezvous.rank() == root) sent.copy(piece.data(), count, at);
      LS_TRY(peers->Broadcast(piece.data(), count, root));
      if (lacks(offer)) received.append(piece, 0, count);
    }
    if (lacks(offer)) held_best_ = std::move(received);
    LS_TRY(rendezvous.Exchange("best weights received", "", kSetupTimeout).status());
  }
  if (!reads_) std::string().swap(held_best_);
  return best->value;
}

}  // namespace lockstep
