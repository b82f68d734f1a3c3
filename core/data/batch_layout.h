#ifndef LOCKSTEP_CORE_DATA_BATCH_LAYOUT_H_
#define LOCKSTEP_CORE_DATA_BATCH_LAYOUT_H_

#include <optional>

#include "core/data/dataset.h"
#include "core/model/draw_position.h"

namespace lockstep {

// A micro-batch is one block of memory: its DrawPosition, then its inputs, then its targets.
class BatchLayout {
 public:
  // `input` and `target` describe one sample.
  BatchLayout(const TensorSpec& input, const TensorSpec& target)
      : input_dtype_(input.dtype),
        target_dtype_(target.dtype),
        input_elements_(input.elements()),
        target_elements_(target.elements()) {}

  static constexpr size_t kInputsOffset = AlignUp(sizeof(DrawPosition));
  size_t InputOffset(int64_t index) const {
    return kInputsOffset + index * input_elements_ * SizeOf(input_dtype_);
  }
  size_t TargetsOffset(int64_t count) const { return AlignUp(InputOffset(count)); }
  size_t Bytes(int64_t count) const { return TargetsOffset(count) + count * target_bytes(); }
  int64_t input_elements() const { return input_elements_; }

  // These read `sample` into place `index` of a block, which has `count` samples.
  absl::Status ReadInput(const Dataset& dataset, int64_t sample, char* block, int64_t index) const {
    return dataset.inputs->Read(sample, {0, input_elements_}, input_dtype_,
                                block + InputOffset(index));
  }
  absl::Status ReadTarget(const Dataset& dataset, int64_t sample, char* block, int64_t index,
                          int64_t count) const {
    return dataset.targets->Read(sample, {0, target_elements_}, target_dtype_,
                                 block + TargetsOffset(count) + index * target_bytes());
  }

  // Returns the Levels that can stand for the inputs, if there are any.
  std::optional<Levels> LevelsOf(const Dataset& dataset) const {
    return input_dtype_ == DType::kF32 ? dataset.inputs->levels() : std::nullopt;
  }
  // The layout of a block that holds those in place of the inputs.
  BatchLayout AsLevels() const {
    return {{DType::kU8, {input_elements_}}, {target_dtype_, {target_elements_}}};
  }

 private:
  size_t target_bytes() const { return target_elements_ * SizeOf(target_dtype_); }

  DType input_dtype_;
  DType target_dtype_;
  int64_t input_elements_;
  int64_t target_elements_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_BATCH_LAYOUT_H_
