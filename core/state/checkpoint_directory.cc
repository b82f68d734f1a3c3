#include "core/state/checkpoint_directory.h"

#include <algorithm>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/passing_error.h"
#include "core/state/frozen_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

fs::path Suffixed(const fs::path& path, std::string_view suffix) {
  return absl::StrCat(path.string(), suffix);
}

// Renames the folder first, so that a half-removed one is never taken for a checkpoint.
absl::Status Remove(const fs::path& path) {
  const fs::path doomed = Suffixed(path, kUnfinished);
  std::error_code error;
  fs::remove_all(doomed, error);
  fs::rename(path, doomed, error);
  if (!error) fs::remove_all(doomed, error);
  if (!error || error == std::errc::no_such_file_or_directory) return absl::OkStatus();
  return absl::ErrnoToStatus(error.value(), "cannot remove " + path.string());
}

// A folder that cannot be read must not pass for an empty one. The run would start over, or keep
// the checkpoints of the run that it replaces.
absl::StatusOr<std::vector<int64_t>> ListSteps(const CheckpointDirectory& directory,
                                               std::string_view suffix) {
  std::error_code error;
  std::vector<int64_t> steps;
  for (const fs::path& path : fs::directory_iterator(directory.folder(), error)) {
    const std::string name = path.filename();
    int64_t step = 0;
    if (absl::SimpleAtoi(
            absl::StripSuffix(absl::StripPrefix(name, CheckpointDirectory::kPrefix), suffix),
            &step) &&
        path == Suffixed(directory.PathOf(step), suffix)) {
      steps.push_back(step);
    }
  }
  if (error && error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory)
    return absl::ErrnoToStatus(error.value(), "cannot list " + directory.folder().string());
  std::ranges::sort(steps, std::greater<>());
  return steps;
}

}  // namespace

fs::path CheckpointDirectory::PathOf(int64_t step) const {
  return folder_ / absl::StrCat(kPrefix, absl::Dec(step, absl::kZeroPad8));
}

std::vector<int64_t> CheckpointDirectory::Steps() const { return StepsWithSuffix(""); }

std::vector<int64_t> CheckpointDirectory::StepsWithSuffix(std::string_view suffix) const {
  return ListSteps(*this, suffix).value_or(std::vector<int64_t>());
}

absl::StatusOr<CheckpointDirectory::Search> CheckpointDirectory::FindNewest(
    const std::optional<std::string>& run) const {
  Search search;
  LS_TRY_ASSIGN(const std::vector<int64_t> steps, ListSteps(*this, ""));
  for (const int64_t step : steps) {
    absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(PathOf(step));
    if (absl::IsDataLoss(checkpoint.status())) {
      if (Steps() != steps) return FindNewest(run);  // It was pruned while it was read.
      search.damaged.push_back({step, absl::StrCat(PathOf(step).string(), " is damaged: ",
                                                   checkpoint.status().message())});
      continue;
    }
    if (run && absl::IsUnimplemented(checkpoint.status())) continue;
    LS_TRY(checkpoint.status());
    if (run && checkpoint->provenance().run != *run) continue;
    search.newest = *std::move(checkpoint);
    break;
  }
  return search;
}

fs::path CheckpointDirectory::FrozenDraftFor(const fs::path& draft) const {
  return folder_ / absl::StrCat(kFrozenDraft, draft.stem().extension().string(), kUnfinished);
}

absl::Status CheckpointDirectory::PublishFrozenFile(const fs::path& draft,
                                                    std::string_view seal) const {
  if (seal.empty()) return absl::OkStatus();
  const fs::path written = FrozenDraftFor(draft);
  const fs::path place = folder_ / FrozenFileName(seal);
  if (std::error_code error; fs::file_size(written, error) == 0) return absl::OkStatus();
  if (Exists(written)) return PublishFile(written, place);
  if (Exists(place)) return absl::OkStatus();
  return absl::UnavailableError(place.string() + " was removed during the save");
}

absl::Status CheckpointDirectory::PublishWeights(const fs::path& finished,
                                                 const fs::path& place) const {
  LS_TRY_ASSIGN(const std::string seal, FrozenSealNamedBy(finished));
  LS_TRY(PublishFrozenFile(finished, seal));
  return PublishFile(finished, place);
}

absl::Status CheckpointDirectory::RemoveUnusedFrozenFiles() const {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::path& path : fs::directory_iterator(folder_, error)) {
    if (SealInFrozenName(path.filename().string())) files.push_back(path);
  }
  if (files.empty()) return absl::OkStatus();
  std::set<std::string> used;
  for (const std::string_view suffix : {std::string_view(), kSetAside}) {
    LS_TRY_ASSIGN(const std::vector<int64_t> steps, ListSteps(*this, suffix));
    for (const int64_t step : steps) {
      const auto seal = Checkpoint::FrozenSealIn(Suffixed(PathOf(step), suffix));
      if (!seal) return absl::OkStatus();  // It may need any of them.
      used.insert(FrozenFileName(*seal));
    }
  }
  for (const fs::path& path : fs::directory_iterator(folder_.parent_path(), error)) {
    if (path.extension() != ".safetensors") continue;
    const absl::StatusOr<std::string> seal = FrozenSealNamedBy(path);
    if (MayPass(seal.status())) return absl::OkStatus();
    used.insert(FrozenFileName(seal.value_or("")));
  }
  if (error) return absl::OkStatus();
  for (const fs::path& file : files) {
    if (used.contains(file.filename())) continue;
    fs::remove(file, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot remove " + file.string());
  }
  return absl::OkStatus();
}

absl::Status CheckpointDirectory::Publish(const fs::path& finished, int64_t step) const {
  LS_TRY(PublishFrozenFile(finished, Checkpoint::FrozenSealIn(finished).value_or("")));
  const fs::path path = PathOf(step);
  if (Checkpoint::Open(path).ok()) {
    Remove(finished).IgnoreError();
    return absl::OkStatus();
  }
  LS_TRY(Remove(path));
  return PublishFile(finished, path);
}

absl::Status CheckpointDirectory::Prune(int64_t keep) const {
  LS_TRY_ASSIGN(const std::vector<int64_t> steps, ListSteps(*this, ""));
  for (int64_t i = std::ssize(steps) - 1; i >= keep; --i) LS_TRY(Remove(PathOf(steps[i])));
  return RemoveUnusedFrozenFiles();
}

absl::Status CheckpointDirectory::SetAside(int64_t step) const {
  const fs::path aside = Suffixed(PathOf(step), kSetAside);
  LS_TRY(Remove(aside));
  return PublishFile(PathOf(step), aside);
}

absl::Status CheckpointDirectory::Clear() const {
  for (const int64_t step : StepsWithSuffix(kSetAside)) {
    LS_TRY(Remove(Suffixed(PathOf(step), kSetAside)));
  }
  return Prune(0);
}

}  // namespace lockstep
