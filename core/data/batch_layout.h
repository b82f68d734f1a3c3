#ifndef LOCKSTEP_CORE_DATA_BATCH_LAYOUT_H_
#define LOCKSTEP_CORE_DATA_BATCH_LAYOUT_H_

#include <optional>
#include <vector>

#include "core/data/dataset.h"
#include "core/model/draw_position.h"

namespace lockstep {

// A micro-batch is one block of memory: its DrawPosition, then its inputs, its targets and each of
// its fields.
class BatchLayout {
 public:
  // The specs describe one sample.
  BatchLayout(const TensorSpec& input, const TensorSpec& target,
              const std::vector<TensorSpec>& fields = {})
      : input_dtype_(input.dtype), input_elements_(input.elements()), others_{target} {
    others_.insert(others_.end(), fields.begin(), fields.end());
  }

  static constexpr size_t kInputsOffset = AlignUp(sizeof(DrawPosition));
  size_t InputOffset(int64_t index) const {
    return kInputsOffset + index * input_elements_ * SizeOf(input_dtype_);
  }
  size_t TargetsOffset(int64_t count) const { return OtherOffset(0, count); }
  size_t FieldOffset(size_t field, int64_t count) const { return OtherOffset(field + 1, count); }
  size_t Bytes(int64_t count) const {
    return OtherOffset(others_.size() - 1, count) + count * others_.back().bytes();
  }
  int64_t input_elements() const { return input_elements_; }
  const TensorSpec& target() const { return others_.front(); }

  // These read `sample` into place `index` of a block, which has `count` samples.
  absl::Status ReadInput(const Dataset& dataset, int64_t sample, char* block, int64_t index) const {
    return dataset.inputs->Read(sample, {0, input_elements_}, input_dtype_,
                                block + InputOffset(index));
  }
  absl::Status ReadFields(const Dataset& dataset, int64_t sample, char* block, int64_t index,
                          int64_t count) const {
    for (size_t i = 1; i < others_.size(); ++i) {
      const Column& column = *dataset.fields.at(i - 1).column;
      LS_TRY(column.Read(sample, {0, others_[i].elements()}, others_[i].dtype,
                         block + OtherOffset(i, count) + index * others_[i].bytes()));
    }
    return absl::OkStatus();
  }

  // Returns the Levels that can stand for the inputs, if there are any.
  std::optional<Levels> LevelsOf(const Dataset& dataset) const {
    return input_dtype_ == DType::kF32 ? dataset.inputs->levels() : std::nullopt;
  }
  // The layout of a block that holds those in place of the inputs.
  BatchLayout AsLevels() const {
    return {{DType::kU8, {input_elements_}}, others_.front(), {others_.begin() + 1, others_.end()}};
  }

 private:
  size_t OtherOffset(size_t other, int64_t count) const {
    size_t offset = AlignUp(InputOffset(count));
    for (size_t i = 0; i < other; ++i) offset += AlignUp(count * others_[i].bytes());
    return offset;
  }

  DType input_dtype_;
  int64_t input_elements_;
  std::vector<TensorSpec> others_;  // The target, and then the fields.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_BATCH_LAYOUT_H_
