#ifndef LOCKSTEP_CORE_DATA_LEVEL_UPLOADER_H_
#define LOCKSTEP_CORE_DATA_LEVEL_UPLOADER_H_

#include <map>
#include <memory>

#include "core/data/batch_layout.h"
#include "core/graph/program.h"

namespace lockstep {

// The op that turns Levels into their values. ops/layout.cc describes it.
inline constexpr std::string_view kLookUpLevelsOp = "look_up_levels";

// Sends micro-batches to a device with one byte for each input, and has the device look up the
// values that the bytes stand for. One thread at a time may use it.
class LevelUploader {
 public:
  // Returns null if the data has no Levels for this layout, or the device lacks the kernel. The
  // uploader works on `stream`, which must outlive it.
  static absl::StatusOr<std::unique_ptr<LevelUploader>> Create(const Registry& registry,
                                                               Device& device, Stream& stream,
                                                               const Dataset& dataset,
                                                               const BatchLayout& layout,
                                                               int64_t max_count);
  ~LevelUploader();

  const Levels& levels() const { return levels_; }

  // `pinned` holds `count` samples in the layout's AsLevels. Queues the work that gives `target`
  // the same samples in the layout itself.
  absl::Status Upload(Region& target, Region& pinned, int64_t count);

 private:
  LevelUploader(const Registry& registry, Device& device, Stream& stream, Levels levels,
                const BatchLayout& layout);
  absl::StatusOr<Program> Compile(int64_t count) const;

  const Registry& registry_;
  Device& device_;
  Stream& stream_;
  const Levels levels_;
  const BatchLayout layout_;
  Region table_;
  Region staged_;
  Buffer workspace_;                     // For a plugin's kernel that needs scratch memory.
  std::map<int64_t, Program> programs_;  // By the number of samples.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_LEVEL_UPLOADER_H_
