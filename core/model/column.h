// One field of a data set as a model sees it: its values, and the rule that they must meet.

#ifndef LOCKSTEP_CORE_MODEL_COLUMN_H_
#define LOCKSTEP_CORE_MODEL_COLUMN_H_

#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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

// A column's images as one byte for each element, which is the form in which they go to a device.
// It is valid for as long as the column is.
struct Levels {
  static constexpr int64_t kCount = 256;

  template <typename ValueOf>
  static std::vector<double> Tabulate(const ValueOf& value_of) {
    std::vector<double> table(kCount);
    for (int64_t level = 0; level < kCount; ++level)
      table[level] = value_of(static_cast<uint8_t>(level));
    return table;
  }
  // A sample is this many equal runs of elements, each with its own values.
  int64_t groups() const { return std::ssize(values) / kCount; }

  // [groups, kCount]: what Column::Read gives for each level.
  std::vector<double> values;
  // Writes a whole sample. It fails for one that needs more bits, which Column::Read can still
  // give.
  std::function<absl::Status(int64_t sample, uint8_t* out)> read;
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

  // Is empty unless the samples are images that may have 8 bits a value.
  virtual std::optional<Levels> levels() const { return std::nullopt; }

  int64_t sample_elements() const;
  int64_t channels() const { return shape().size() > 1 ? shape()[1] : 1; }

 protected:
  // Returns the error for a value that breaks the rule.
  absl::Status Refuse(int64_t sample, int64_t element, double value, const ValueRule& rule) const;
};

// A further input that a data set offers its model, beside the inputs and the targets.
struct Field {
  std::string name;
  DType dtype;  // kF32 or kI32
  std::shared_ptr<const Column> column;
};

// Two int32 fields of [samples, L], for rows that hold several sequences. Attention stays within a
// run of equal segment ids. A token's position id, which is below L, is its place in its sequence.
inline constexpr std::string_view kSegmentIds = "segment_ids";
inline constexpr std::string_view kPositionIds = "position_ids";

// The fields that a column of texts has beside its ids.
inline constexpr std::string_view kAttentionMask = "attention_mask";
inline constexpr std::string_view kTokenTypeIds = "token_type_ids";

// Returns how many threads are worth using to read `column`.
int ThreadsFor(const Column& column);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_COLUMN_H_
