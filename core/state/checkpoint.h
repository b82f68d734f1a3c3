// One checkpoint: a folder of safetensors files with a manifest. docs/reliability.md describes the
// format. Every later release must read what this writes.

#ifndef LOCKSTEP_CORE_STATE_CHECKPOINT_H_
#define LOCKSTEP_CORE_STATE_CHECKPOINT_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/data/sampler.h"
#include "core/state/frozen_weights.h"
#include "core/state/shard_service.h"
#include "core/state/snapshot.h"

namespace lockstep {

// What a run says of itself in each of its checkpoints.
struct Provenance {
  std::string run;  // Drawn when the run starts, and kept when it is resumed.
  std::string job_text;
  std::map<std::string, std::string> fingerprints;  // Of the data, by the job file's keys.
  std::string platform;                             // As DescribePlatform gives it.
};

// How far a run had come when it was saved.
struct SavedProgress {
  DataPosition position;
  int64_t skipped_steps = 0;
  bool evaluated = true;  // The evaluation that follows the last step is done, or none is due.
  int64_t schedule_steps = 0;
  // True in a run that began in format version 1, where the ranks divide a batch evenly and batch
  // norm takes each micro-batch alone. Such a run goes on in that way.
  bool groups_follow_ranks = false;
  std::string plateau_rule;  // What early stopping has compared. It is empty if the job has none.
  Plateau plateau;
};

// Makes `folder`, and waits until all of it is on disk. `metadata` is that of the weights, and
// names any frozen file.
absl::Status WriteCheckpoint(const std::filesystem::path& folder, const Model& model,
                             const StateLayout& layout, const Metadata& metadata,
                             const Provenance& provenance, const SavedProgress& progress,
                             const Snapshot& snapshot);
// Adds one shard's file to a folder that WriteCheckpoint is making, perhaps on another rank.
absl::StatusOr<WrittenFile> WriteShardFile(const std::filesystem::path& folder, const Model& model,
                                           const ShardMap& map, int shard,
                                           const ArenaSource& arena);

class Checkpoint {
 public:
  static constexpr int kVersion = 2;

  // Whether Lockstep wrote it, as far as its manifest says.
  static bool IsOurs(const std::filesystem::path& folder);

  // The seal of the frozen file that the manifest names. It is empty if there is none, and absent
  // if the manifest is not whole.
  static std::optional<std::string> FrozenSealIn(const std::filesystem::path& folder);

  // Checks every byte, but not the frozen file. DATA_LOSS: it is damaged. UNIMPLEMENTED: its format
  // is newer.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Provenance& provenance() const { return provenance_; }
  const SavedProgress& progress() const { return progress_; }
  const DataPosition& position() const { return progress_.position; }
  std::filesystem::path model_path() const;
  // Empty if model.safetensors holds all the weights, as it always does in version 1.
  const std::string& frozen_seal() const { return frozen_seal_; }
  // Whether a run that ended at this step has this file as its final model.
  bool IsPartOf(std::string_view final_model) const;

  // Gives a reader of the state's arena, or names the tensor that does not fit the model or the
  // optimizer. `optimizer_origin` is where the user chose the optimizer. Refuses `frozen` unless
  // the checkpoint was trained with those.
  absl::StatusOr<ArenaReader> ReadArena(const Model& model, const StateLayout& layout,
                                        FrozenWeights& frozen,
                                        const std::string& optimizer_origin) const;

 private:
  absl::Status ReadFiles(std::string_view manifest_text);
  absl::Status CheckFrozen(const Model& model, const StateLayout& layout, FrozenWeights& frozen,
                           const TensorSources& stored) const;

  std::filesystem::path folder_;
  Provenance provenance_;
  SavedProgress progress_;
  std::string frozen_seal_;
  std::shared_ptr<const Mapping> model_;
  std::map<std::string, std::shared_ptr<const Mapping>> optimizer_;  // By the files' names.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_CHECKPOINT_H_
