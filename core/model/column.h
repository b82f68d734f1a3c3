// One field of a data set as a model sees it: its values, and the rule that they must meet.

#ifndef LOCKSTEP_CORE_MODEL_COLUMN_H_
#define LOCKSTEP_CORE_MODEL_COLUMN_H_

#include <limits>
#include <optional>
#include <string>

#include "core/base/arithmetic.h"
#include "core/base/status.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

// What a model needs its inputs, or its targets, to be.
struct ValueRule {
  DType dtype = DType::kF32;  // kF32, or kI32 for whole numbers.
  double min = std::numeric_limits<float>::lowest();
  double max = std::numeric_limits<float>::max();
  std::optional<double> exception;  // A value that is allowed although it is out of range.
  std::string explanation = "values must be finite in float32; replace or remove it";

  bool Allows(double value) const;
  // If this is true of a rule for targets, the task is a regression.
  bool has_no_upper_limit() const { return max == std::numeric_limits<float>::max(); }
};

// The inputs or the targets of a data set. A column is thread-safe.
class Column {
 public:
  virtual ~Column() = default;

  virtual const std::string& source() const = 0;  // Names the column in messages.
  virtual const Shape& shape() const = 0;         // [samples, ...]

  // Writes some of a sample's elements, in row-major order, as kF32, kF64 or kI32. Allocates
  // nothing, unless the column decodes.
  virtual absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const = 0;

  // Whether every Read decodes a whole sample, which is slow enough to spread over threads.
  virtual bool decodes() const { return false; }

  // The remaining methods have default implementations that use Read.

  // Looks at every value, and names the first sample that breaks the rule.
  virtual absl::Status Check(const ValueRule& rule) const;
  virtual absl::Status CheckSample(int64_t sample, const ValueRule& rule) const;
  // Describes where the user can find a value, for messages.
  virtual std::string Locate(int64_t sample, int64_t element) const;

  // Hashes all the values as they are stored. The file's name has no effect. Checkpoints record
  // this hash, so it must never change.
  virtual uint64_t Fingerprint() const;
  virtual uint64_t HashSample(int64_t sample) const;

  int64_t sample_elements() const;
  int64_t channels() const { return shape().size() > 1 ? shape()[1] : 1; }

 protected:
  // Returns the error for a value that breaks the rule.
  absl::Status Refuse(int64_t sample, int64_t element, double value, const ValueRule& rule) const;
};

// Returns how many threads are worth using to read `column`.
int ThreadsFor(const Column& column);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_COLUMN_H_
