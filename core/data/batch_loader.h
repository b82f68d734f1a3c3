// Reads a rank's micro-batches and puts them on its device ahead of their use.

#ifndef LOCKSTEP_CORE_DATA_BATCH_LOADER_H_
#define LOCKSTEP_CORE_DATA_BATCH_LOADER_H_

#include <array>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "core/data/dataset.h"
#include "core/data/sampler.h"
#include "core/device/region.h"
#include "core/model/draw_position.h"

namespace lockstep {

// A micro-batch is one block of memory: its DrawPosition, then its inputs, then its targets.
class BatchLayout {
 public:
  // `input` and `target` describe one sample.
  BatchLayout(const TensorSpec& input, const TensorSpec& target)
      : input_dtype_(input.dtype),
        target_dtype_(target.dtype),
        input_bytes_(input.bytes()),
        target_bytes_(target.bytes()) {}

  static constexpr size_t kInputsOffset = AlignUp(sizeof(DrawPosition));
  size_t InputOffset(int64_t index) const { return kInputsOffset + index * input_bytes_; }
  size_t TargetsOffset(int64_t count) const {
    return kInputsOffset + AlignUp(count * input_bytes_);
  }
  size_t Bytes(int64_t count) const { return TargetsOffset(count) + count * target_bytes_; }

  // Reads `sample` into place `index` of a block of `count` samples.
  absl::Status ReadSample(const Dataset& dataset, int64_t sample, char* block, int64_t index,
                          int64_t count) const;

 private:
  DType input_dtype_;
  DType target_dtype_;
  size_t input_bytes_;
  size_t target_bytes_;
};

// Loads micro-batches ahead of their use, on a thread and a stream of its own.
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
    absl::Status Read(int64_t step, const GlobalBatch& batch, Range micro_batch, char* block) const;
  };

  static absl::StatusOr<std::unique_ptr<BatchLoader>> Start(Device& device, const Source& source);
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

  explicit BatchLoader(const Source& source) : source_(source) {}
  absl::Status LoadAll();
  absl::Status Load(Slot& slot, int64_t step, const GlobalBatch& batch, Range micro_batch);

  const Source source_;
  std::array<Slot, kSlots> slots_;
  std::unique_ptr<Stream> stream_;

  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t loaded_ = 0;
  int64_t taken_ = 0;
  absl::Status end_;  // Why nothing more will be loaded.
  std::thread thread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_BATCH_LOADER_H_
