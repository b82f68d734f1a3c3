// All that a run learns from its training data, which it saves as data.json. With it, other files
// can be read in the same way when the training data is gone.

#ifndef LOCKSTEP_CORE_DATA_DATA_RECORD_H_
#define LOCKSTEP_CORE_DATA_DATA_RECORD_H_

#include <optional>
#include <string>
#include <vector>

#include "core/data/data_spec.h"
#include "core/data/image_settings.h"
#include "core/data/sample_set.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

// A column of a table. It gives the model one number, or a 0 or 1 for each category.
struct Feature {
  std::string name;
  Strings categories;  // Empty for numbers.

  int64_t width() const { return categories.empty() ? 1 : std::ssize(categories); }
  bool operator==(const Feature&) const = default;
};

// One sample of a Field.
struct FieldRecord {
  std::string name;
  TensorSpec spec;
};

// The samples that weights have met, in the run that made them and in the runs before it.
struct SampleHistory {
  struct Run {
    SampleSet trained;  // It leaves out what an earlier run was trained on.
    SampleSet held_out;
    int64_t window = 0;  // If the samples were windows on a stream of tokens, their length.
  };

  std::vector<Run> runs;  // The oldest comes first.
  // False if one of the runs did not record its samples, as in version 1 of the file.
  bool is_complete = true;
  int64_t runs_before_split = 0;  // How many of `runs` the held-out samples were chosen by.
};

struct DataRecord {
  std::string format;
  Shape input_shape;  // Both shapes are those of one sample.
  Shape target_shape;
  Strings class_names;

  std::vector<Feature> features;
  Strings target_columns;
  Strings headerless_columns;   // All the columns of a training file that has no header, in order.
  bool unifies_accents = true;  // Whether all Unicode forms of a label are the same label.
  // If false, rows above a CSV file's header, and any that equal it, are skipped.
  bool keeps_every_row = true;
  Floats fill;  // For each input, what stands in for a missing value. Empty if nothing does.

  std::optional<Normalization> normalization;
  std::optional<Normalization> target_normalization;

  std::string held_out;  // A fingerprint of the inputs that a split kept from training, if any did.
  std::string decimal;   // "." or ",", if the job or a number in the training file settled it.

  SampleHistory history;

  // What turns text into the model's ids. Without one, as in version 1, text is read as bytes.
  Tokenizer tokenizer;

  ImageRecord images;
  int64_t num_classes = 0;  // The size of a pretrained model's head, if the classes have no names.

  std::string input_name;           // As in Dataset.
  std::vector<FieldRecord> fields;  // Empty unless the inputs have a name.
  Strings text_columns;             // The columns of a table that are tokenized.

  // These two tell how the record came about, and are not saved.
  bool is_adopted = false;          // From the run that trained the weights.
  bool has_sorted_classes = false;  // Nothing but the folders' sorted order numbered the classes.

  Strings FeatureNames() const;
  int64_t CountFeatureElements() const;  // The sum of the features' widths.
};

// Convert a record to and from JSON. Its numbers read back exactly.
std::string FormatDataRecord(const DataRecord& record);
absl::StatusOr<DataRecord> ParseDataRecord(std::string_view text);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_DATA_RECORD_H_
