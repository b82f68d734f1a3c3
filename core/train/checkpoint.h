// One checkpoint: a folder of safetensors files with a manifest. docs/reliability.md describes the
// format. Every later release must read what this writes.

#ifndef LOCKSTEP_CORE_TRAIN_CHECKPOINT_H_
#define LOCKSTEP_CORE_TRAIN_CHECKPOINT_H_

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "core/base/file.h"
#include "core/train/replica.h"

namespace lockstep {

// What a run says of itself in each of its checkpoints.
struct Provenance {
  std::string run;  // Drawn when the run starts, and kept when it is resumed.
  std::string job_text;
  std::map<std::string, std::string> fingerprints;  // Of the data, by the job file's keys.
  std::string platform;                             // As DescribePlatform gives it.
};

// Makes `folder`, and waits until all of it is on disk.
absl::Status WriteCheckpoint(const std::filesystem::path& folder, const JobPlan& plan,
                             const Provenance& provenance, const RunPosition& position,
                             std::span<const char> arena);

class Checkpoint {
 public:
  static constexpr int kVersion = 1;

  // Whether Lockstep wrote it, as far as its manifest says.
  static bool IsOurs(const std::filesystem::path& folder);

  // Checks every byte. DATA_LOSS: it is damaged. UNIMPLEMENTED: its format is newer.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Provenance& provenance() const { return provenance_; }
  const DataPosition& position() const { return position_; }
  int64_t schedule_steps() const { return schedule_steps_; }
  // The same bytes as the final model of a run that ended at this step.
  std::string_view model_file() const { return model_->bytes(); }

  // Fails, naming the tensor, if it does not fit the plan's model and optimizer.
  absl::StatusOr<HostState> ReadState(const JobPlan& plan) const;

 private:
  absl::Status ReadFiles(std::string_view manifest_text);

  std::filesystem::path folder_;
  Provenance provenance_;
  DataPosition position_;
  int64_t skipped_ = 0;
  bool evaluated_ = true;
  int64_t schedule_steps_ = 0;
  std::shared_ptr<const Mapping> model_;
  std::shared_ptr<const Mapping> optimizer_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_CHECKPOINT_H_
