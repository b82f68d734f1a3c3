#include "core/state/checkpoint_directory.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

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

absl::Status CheckpointDirectory::Publish(const fs::path& finished, int64_t step) const {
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
  return absl::OkStatus();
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
