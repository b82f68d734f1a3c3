// Wording for messages.

#ifndef LOCKSTEP_CORE_BASE_TEXT_H_
#define LOCKSTEP_CORE_BASE_TEXT_H_

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <span>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep {

// Returns the one of `known` that `word` is most likely a slip for, or null if none is close.
const std::string* FindCloseMatch(std::string_view word, std::span<const std::string> known);

// The end of a message about an unknown word: "did you mean 'x'?" if one of `known` is close,
// otherwise "expected one of: a, b".
std::string Suggest(std::string_view word, std::span<const std::string> known);

// How a shortened list ends: "a, b, ..." or "a, b and 3 more".
enum class ListEnd { kEllipsis, kCount };

// Joins at most the first `most` items.
template <typename List>
std::string ListFirst(const List& items, size_t most, ListEnd end = ListEnd::kEllipsis,
                      std::string_view separator = ", ") {
  const size_t shown = std::min<size_t>(items.size(), most);
  std::string text = absl::StrJoin(items.begin(), std::next(items.begin(), shown), separator);
  if (shown == items.size()) return text;
  return end == ListEnd::kCount ? absl::StrCat(text, " and ", items.size() - shown, " more")
                                : absl::StrCat(text, separator, "...");
}

std::string FormatBytes(uint64_t bytes);                   // "1.5 MiB"
std::string FormatCount(int64_t count);                    // "60,000"
std::string Plural(int64_t count, std::string_view noun);  // "1 rank", "2 ranks"
std::string NameRanks(std::span<const int> ranks);         // "rank 1", "ranks 0, 2"
std::string AtStep(int64_t step);  // "at step 5, ", or for step 0 "at start-up, "

// Returns a short text that reads back as the same number.
std::string FormatNumber(double value);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_TEXT_H_
