// Declares the settings that something accepts. The job file's parser, its messages, the resolved
// job.yaml and the C++ interface all work from the same declarations.

#ifndef LOCKSTEP_CORE_BASE_PARAMS_H_
#define LOCKSTEP_CORE_BASE_PARAMS_H_

#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/base/attrs.h"
#include "core/base/status.h"

namespace lockstep {

// Wherever a list is expected, one value stands for a list of one.
enum class ParamType {
  kBool,
  kInt,
  kFloat,
  kString,
  kInts,
  kFloats,
  kStrings,
  kIntPair,  // Ints of size 2: [height, width], or one number for both.
  kPath,     // A string that the job file's reader expands and makes absolute.
  kSeconds,  // A number that the job file writes with a unit, as in 500ms.
};

// The numbers that a setting may hold.
struct Bounds {
  double min = -std::numeric_limits<double>::infinity();
  double max = std::numeric_limits<double>::infinity();
  bool excludes_min = false;
  bool excludes_max = false;
};
inline constexpr Bounds kNonNegative = {.min = 0};
inline constexpr Bounds kPositive = {.min = 0, .excludes_min = true};
inline constexpr Bounds kZeroToOne = {.min = 0, .max = 1};
// Sizes fit in 32 bits, so that sums and products of two cannot overflow.
inline constexpr Bounds kSize = {.min = 1, .max = std::numeric_limits<int32_t>::max()};
inline constexpr Bounds kSizeOrZero = {.min = 0, .max = kSize.max};

struct Param {
  std::string name;
  ParamType type;
  // The value of an absent setting. With no default, an absent setting is an error if it is
  // `required`, and otherwise stays absent.
  std::optional<Attr> default_value;
  Bounds bounds;
  // For a string, these are the allowed values. For other types, they are words that are accepted
  // in place of a value.
  Strings words;
  bool required = false;
};
using Params = std::vector<Param>;

Param Required(std::string name, ParamType type, Bounds bounds = {});
Param Optional(std::string name, ParamType type, Bounds bounds = {});
Param Flag(std::string name, bool default_value);
// The first word is the default.
Param Choice(std::string name, Strings words);

// Describes what `param` accepts, in words that can follow "must be", such as "a whole number (at
// least 1 and at most 8)".
std::string DescribeParam(const Param& param);

// Checks one value and returns it in its type's full form. For example, one number becomes a pair.
absl::StatusOr<Attr> CheckParam(const Param& param, Attr value);

// Checks all of `given` and fills in the defaults.
absl::StatusOr<Attrs> CompleteAttrs(std::span<const Param> params, const Attrs& given);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_PARAMS_H_
