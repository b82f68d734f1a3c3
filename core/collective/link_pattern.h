// The test pattern that link checks send, and the description of what arrived.

#ifndef LOCKSTEP_CORE_COLLECTIVE_LINK_PATTERN_H_
#define LOCKSTEP_CORE_COLLECTIVE_LINK_PATTERN_H_

#include <algorithm>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "core/base/text.h"

namespace lockstep {

// A link check fills the target with this value before the transfer.
inline constexpr uint32_t kLinkSentinel = 0xdeadbeef;

// The pattern is never zero or the sentinel. It differs in every pass, so that stale data shows.
constexpr uint32_t LinkPattern(int pass, int from, int to, size_t index) {
  const auto key = static_cast<uint32_t>((pass * 1021 + from) * 1031 + to);
  return (key * 0x85ebca6bU + static_cast<uint32_t>(index) * 0x9e3779b1U) >> 1 | 1;
}

// Describes how `arrived` differs from expected(i). Returns an empty string if it does not.
template <typename Expected>
std::string DescribeArrival(std::span<const uint32_t> arrived, Expected expected) {
  int64_t wrong = 0;
  for (size_t i = 0; i < arrived.size(); ++i) wrong += arrived[i] == expected(i) ? 0 : 1;
  if (wrong == 0) return "";
  if (std::ranges::count(arrived, 0) == std::ssize(arrived)) return "arrived as zeros";
  if (std::ranges::count(arrived, kLinkSentinel) == std::ssize(arrived)) return "never arrived";
  return absl::StrCat("arrived with ", FormatCount(wrong), " of ",
                      Plural(std::ssize(arrived), "word"), " wrong");
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_LINK_PATTERN_H_
