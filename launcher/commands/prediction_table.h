// Turns a model's outputs into the lines of `lockstep predict`.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_TABLE_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_TABLE_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/data/data_record.h"

namespace lockstep {

class PredictionTable {
 public:
  enum class Format { kCsv, kJsonLines, kNpy };  // kNpy is only for maps.

  // `output` is the shape of the model's output for one sample. A loss that is not one of the
  // built-in classifiers' gives the outputs as numbers. If `classes_first`, the output's first axis
  // counts the classes, and otherwise its last.
  PredictionTable(Format format, const std::string& loss, Shape output, bool classes_first,
                  DataRecord record);

  // Whether a prediction is a map: one array, with the number of a class for each pixel.
  bool has_maps() const { return !map_shape_.empty(); }

  // These give whole lines. JSON Lines have no header. A sample with no `id` goes by its `number`.
  std::string Header(int64_t samples) const;
  absl::StatusOr<std::string> Row(int64_t number, std::optional<std::string_view> id,
                                  std::span<const float> outputs);

  // Tells the user how many ids and classes the rows so far do not hold exactly.
  Strings Notes() const;

 private:
  enum class Kind { kOneOfMany, kYesOrNo, kNumber };

  struct Cell {
    std::string value;
    bool is_text = false;  // Otherwise it is a number.
  };

  Cell ClassCell(int64_t number) const;
  void AddClass(std::span<const float> logits, std::vector<Cell>& cells) const;
  void AddLabel(float logit, std::vector<Cell>& cells) const;
  void AddNumber(int64_t index, float output, std::vector<Cell>& cells) const;
  std::vector<int32_t> ChooseMap(std::span<const float> logits) const;
  std::string FormatCsv(const std::vector<Cell>& cells);
  absl::StatusOr<std::string> FormatJson(const std::vector<Cell>& cells) const;

  Format format_;
  Kind kind_;
  DataRecord record_;
  bool classes_first_;
  Shape map_shape_;
  int64_t outputs_each_ = 1;  // The number of outputs that go into one prediction.
  int64_t count_ = 1;         // The number of predictions for a sample.
  int64_t classes_ = 0;  // The number that one prediction chooses from. 0 for numbers and labels.
  bool lists_classes_ = false;  // Whether each class has a column for its probability.
  Strings columns_;
  int64_t changed_ids_ = 0;
  int64_t changed_classes_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_TABLE_H_
