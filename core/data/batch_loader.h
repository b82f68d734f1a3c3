// Reads a rank's micro-batches and puts them on its device ahead of their use.

#ifndef LOCKSTEP_CORE_DATA_BATCH_LOADER_H_
#define LOCKSTEP_CORE_DATA_BATCH_LOADER_H_

#include <array>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "core/data/batch_layout.h"
#include "core/data/sampler.h"
#include "core/device/region.h"
#include "core/plugin/registry.h"

namespace lockstep {

class LevelUploader;

// Loads micro-batches ahead of their use, on a thread and a stream of its own. Images go to the
// device as Levels where they can, which changes no value.
class BatchLoader {
 public:
  static constexpr int kSlots = 3;  // One in use and two ahead.

  struct Source {
    const Dataset& dataset;  // Must outlive the loader.
    BatchLayout layout;
    Sampler sampler;
    Share share;
    Range steps;

    // Reads the samples at the offsets `micro_batch` of the batch of `step` into host memory.
    // Given the data's `levels`, it reads those, in the layout's AsLevels.
    absl::Status Read(int64_t step, const GlobalBatch& batch, Range micro_batch, char* block,
                      const Levels* levels = nullptr) const;
  };

  static absl::StatusOr<std::unique_ptr<BatchLoader>> Start(const Registry& registry,
                                                            Device& device, const Source& source);
  ~BatchLoader();

  // Returns the next micro-batch. Queue all work on it before asking for another, because its slot
  // is then reused.
  //
  // Once a file has changed, micro-batches hold zeros, so that the rank can keep step with its
  // group until all can stop. Call Dataset::CheckUnchanged before using what was computed.
  absl::StatusOr<Region*> Next();

 private:
  struct Slot {
    Region pinned;
    Region on_device;
  };

  explicit BatchLoader(const Source& source);
  absl::Status LoadAll();
  absl::Status Load(Slot& slot, int64_t step, const GlobalBatch& batch, Range micro_batch);

  const Source source_;
  std::array<Slot, kSlots> slots_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<LevelUploader> uploader_;
  bool sends_levels_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t loaded_ = 0;
  int64_t taken_ = 0;
  absl::Status end_;  // Why nothing more will be loaded.
  std::thread thread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_BATCH_LOADER_H_
