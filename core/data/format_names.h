// The groups of formats whose files can stand in for each other.

#ifndef LOCKSTEP_CORE_DATA_FORMAT_NAMES_H_
#define LOCKSTEP_CORE_DATA_FORMAT_NAMES_H_

#include <string_view>

namespace lockstep {

inline bool IsArrayFormat(std::string_view format) { return format == "idx" || format == "npy"; }

inline bool IsTableFormat(std::string_view format) {
  return format == "csv" || format == "jsonl" || format == "parquet";
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMAT_NAMES_H_
