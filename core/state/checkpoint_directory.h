#ifndef LOCKSTEP_CORE_STATE_CHECKPOINT_DIRECTORY_H_
#define LOCKSTEP_CORE_STATE_CHECKPOINT_DIRECTORY_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/state/checkpoint.h"

namespace lockstep {

// The folder that holds a run's checkpoints, and the frozen file that they name. Files with other
// names are left alone. At any moment, each checkpoint that has its final name is whole.
class CheckpointDirectory {
 public:
  static constexpr std::string_view kPrefix = "step-";
  static constexpr std::string_view kFrozenDraft = "frozen";
  static constexpr std::string_view kSetAside = ".damaged";

  struct Damage {
    int64_t step;
    std::string message;
  };
  struct Search {
    std::optional<Checkpoint> newest;  // The newest whole checkpoint.
    std::vector<Damage> damaged;       // The damaged ones that are newer than it.
  };

  explicit CheckpointDirectory(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path PathOf(int64_t step) const;
  // Newest first.
  std::vector<int64_t> Steps() const;

  // With a `run`, it passes over the checkpoints of other runs.
  absl::StatusOr<Search> FindNewest(const std::optional<std::string>& run = std::nullopt) const;

  // The drafts of one attempt to save end alike, in ".NUMBERS.partial". If they name a frozen file
  // that this folder lacks, their writer first puts it at this path. An empty file there means that
  // the frozen weights can no longer be read, and that the trained ones are saved without them.
  std::filesystem::path FrozenDraftFor(const std::filesystem::path& draft) const;
  // Makes sure of the frozen file that `draft` names by `seal`, if it names one.
  absl::Status PublishFrozenFile(const std::filesystem::path& draft, std::string_view seal) const;

  // These two give a draft its final name, after its frozen file has had its own. A folder that is
  // a second copy of its step is dropped.
  absl::Status Publish(const std::filesystem::path& finished, int64_t step) const;
  absl::Status PublishWeights(const std::filesystem::path& finished,
                              const std::filesystem::path& place) const;
  // Ends with RemoveUnusedFrozenFiles.
  absl::Status Prune(int64_t keep) const;
  // Keeps those that a checkpoint names, or a file of weights in the folder above.
  absl::Status RemoveUnusedFrozenFiles() const;
  // Keeps a damaged checkpoint for inspection, under a name that no longer counts.
  absl::Status SetAside(int64_t step) const;
  // Removes every checkpoint, with those that were set aside.
  absl::Status Clear() const;

 private:
  std::vector<int64_t> StepsWithSuffix(std::string_view suffix) const;

  std::filesystem::path folder_;
};

// The suffix of a file or folder that is being written or removed. It is always safe to delete.
inline constexpr std::string_view kUnfinished = ".partial";

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_CHECKPOINT_DIRECTORY_H_
