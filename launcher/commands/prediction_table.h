// Turns a model's outputs into the lines of `lockstep predict`.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_TABLE_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_TABLE_H_

#include <span>
#include <string>

#include "core/data/data_record.h"

namespace lockstep {

class PredictionTable {
 public:
  // `output` is the shape of the model's output for one sample. A loss that is not one of the
  // built-in classifiers' gives the outputs as numbers.
  PredictionTable(const std::string& loss, const Shape& output, DataRecord record);

  // These end with a line break.
  std::string Header() const;
  std::string Row(std::string_view id, std::span<const float> outputs) const;

 private:
  enum class Kind { kOneOfMany, kYesOrNo, kNumber };

  std::string FormatClass(int64_t number) const;
  std::string FormatOneOfMany(std::span<const float> logits) const;
  std::string FormatYesOrNo(float logit) const;
  std::string FormatNumberAt(int64_t index, float output) const;

  Kind kind_;
  int64_t outputs_each_;  // The number of outputs that go into one prediction.
  int64_t count_;         // The number of predictions for a sample.
  DataRecord record_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_PREDICTION_TABLE_H_
