#ifndef LOCKSTEP_CORE_DATA_DATASET_H_
#define LOCKSTEP_CORE_DATA_DATASET_H_

#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "core/base/arithmetic.h"
#include "core/base/attrs.h"
#include "core/data/input_files.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

// What a model needs its inputs, or its targets, to be.
struct ValueRule {
  DType dtype = DType::kF32;  // Or kI32, for whole numbers.
  double min = std::numeric_limits<float>::lowest();
  double max = std::numeric_limits<float>::max();
  std::optional<double> exception;  // Allowed although it is out of range.
  std::string explanation = "values must be finite in float32; replace or remove it";
};

// The inputs or the targets of a data set. Thread-safe.
class Column {
 public:
  virtual ~Column() = default;

  virtual const std::string& source() const = 0;  // For messages.
  virtual const Shape& shape() const = 0;         // [samples, ...]

  // Looks at every value, and names the first sample that breaks the rule.
  virtual absl::Status Check(const ValueRule& rule) const = 0;

  // A hash of all the values as they are stored, whatever the file is called. Checkpoints hold it,
  // so it must never change.
  virtual uint64_t Fingerprint() const = 0;

  // Writes some of a sample's elements, in row-major order, as kF32, kF64 or kI32. Allocates
  // nothing.
  virtual absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const = 0;
};

// Inputs become (x - mean) / std. Each list has one value, or one per channel or column.
struct Normalization {
  Floats mean;
  Floats std;
  std::string origin;  // Where the user wrote it.
};

struct DataSource {
  std::string format;  // idx or npy
  std::string inputs;
  std::string targets;
  std::string origin;
};

struct Dataset {
  std::unique_ptr<Column> inputs;
  std::unique_ptr<Column> targets;

  int64_t size() const { return inputs->shape().front(); }
};

// Reads only the headers.
absl::StatusOr<Dataset> OpenDataset(const DataSource& source,
                                    const std::optional<Normalization>& normalization,
                                    InputFiles& files);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_DATASET_H_
