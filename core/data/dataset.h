#ifndef LOCKSTEP_CORE_DATA_DATASET_H_
#define LOCKSTEP_CORE_DATA_DATASET_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/attrs.h"
#include "core/data/data_spec.h"
#include "core/files/input_files.h"
#include "core/model/column.h"

namespace lockstep {

enum class Role { kInputs, kTargets };

// A part of an image.
struct Box {
  Range rows;
  Range columns;
};
using ChooseBox = absl::FunctionRef<Box(int64_t height, int64_t width)>;

// Scales the part that `choose` picks of a sample's whole image to the size of the data set's
// samples, and writes it as Column::Read would. For kU8 it writes the Levels.
using ReadCrop =
    std::function<absl::Status(int64_t sample, ChooseBox choose, DType dtype, void* out)>;

struct Dataset {
  std::shared_ptr<const Column> inputs;
  std::shared_ptr<const Column> targets;
  std::vector<Field> fields;
  std::string input_name;  // Empty unless the data names its inputs, as it does its fields.
  Strings class_names;  // By class number. Empty if the classes have none, or there are no classes.
  // Gives a sample's name in predictions. It is unset if samples go by number or have targets.
  std::function<std::string_view(int64_t sample)> ids;

  std::optional<Augmentation> augmentation;
  // What a crop is padded with: a stored 0 after normalization. One value, or one per channel.
  Floats padding_value;
  int64_t ignored_target = -100;  // What a class for each pixel is padded with.
  // These are set if the inputs, or the targets, show only the middle of larger images.
  ReadCrop read_input_crop;
  ReadCrop read_target_crop;
  // A difference of 1 between targets, in the user's units. One value, or one per column.
  Floats target_units = {1};

  std::shared_ptr<const InputHealth>
      health;  // Of the files that it is read from, if there are any.

  // Gives the error of any read, in this process, that has found a file of the job changed.
  absl::Status CheckUnchanged() const { return health ? health->status() : absl::OkStatus(); }
  // Reads all the fields, and refuses the first value that its field's type cannot hold.
  absl::Status CheckFields() const;
  int64_t size() const { return inputs->shape().front(); }
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_DATASET_H_
