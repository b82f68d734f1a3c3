#ifndef LOCKSTEP_CORE_DATA_OPEN_CHAT_ROWS_H_
#define LOCKSTEP_CORE_DATA_OPEN_CHAT_ROWS_H_

#include <span>
#include <string>

#include "core/data/dataset.h"

namespace lockstep {

// What is left of OpenChat's data set after a split and max_samples.
struct ChosenChats {
  std::string_view name;     // "data.train" or "data.eval"
  const DataSource& source;  // For a split, this is the training data's.
  std::string cache_key;     // Identifies the choice; see InputFiles::Derive.
  Dataset& dataset;
};

// Replaces the conversations of each data set by rows, and says how full those are. One model takes
// them all, so they get the same fields and the same length, which is returned. It is little more
// than the fullest row needs, or `at_least`.
absl::StatusOr<int64_t> PutChatsInRows(std::span<const ChosenChats> all, int64_t at_least,
                                       int64_t ignored_target, InputFiles& files, Strings& notes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_CHAT_ROWS_H_
