#include "core/base/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace lockstep {
namespace {

// Levenshtein distance, ignoring case.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    size_t diagonal = std::exchange(row[0], i);
    for (size_t j = 1; j <= b.size(); ++j) {
      const bool differ = absl::ascii_tolower(a[i - 1]) != absl::ascii_tolower(b[j - 1]);
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (differ ? 1 : 0)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

std::string Initials(std::string_view word) {
  std::string initials;
  for (size_t i = 0; i < word.size(); ++i) {
    if (i == 0 || word[i - 1] == '_') initials += word[i];
  }
  return initials;
}

// Catches `warmup` for `warmup_steps` and `learning_rate` for `lr`.
bool IsShortFor(std::string_view brief, std::string_view full) {
  return (brief.size() >= 3 && absl::StrContains(full, brief)) ||
         (brief.size() >= 2 && Initials(full) == brief);
}

}  // namespace

const std::string* FindCloseMatch(std::string_view word, std::span<const std::string> known) {
  const size_t limit = std::max<size_t>(word.size() > 3 ? 2 : 1, word.size() / 3);
  const std::string* best = nullptr;
  size_t best_distance = 0;
  for (const std::string& candidate : known) {
    const size_t distance = EditDistance(word, candidate);
    const bool close =
        distance <= limit || IsShortFor(word, candidate) || IsShortFor(candidate, word);
    if (close && (best == nullptr || distance < best_distance)) {
      best = &candidate;
      best_distance = distance;
    }
  }
  return best;
}

std::string Suggest(std::string_view word, std::span<const std::string> known) {
  if (const std::string* best = FindCloseMatch(word, known))
    return absl::StrCat("did you mean '", *best, "'?");
  constexpr size_t kMostListed = 24;
  return "expected one of: " + ListFirst(known, kMostListed);
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return Plural(static_cast<int64_t>(bytes), "byte");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const int power = (std::bit_width(bytes) - 1) / 10;
  return absl::StrFormat("%.1f %s", std::ldexp(bytes, -10 * power), kUnits.at(power - 1));
}

std::string FormatCount(int64_t count) {
  std::string text = absl::StrCat(count);
  const int first_digit = count < 0 ? 1 : 0;
  for (int at = static_cast<int>(text.size()) - 3; at > first_digit; at -= 3) text.insert(at, ",");
  return text;
}

std::string Plural(int64_t count, std::string_view noun) {
  return absl::StrCat(FormatCount(count), " ", noun, count == 1 ? "" : "s");
}

std::string AtStep(int64_t step) {
  return step == 0 ? "at start-up, " : absl::StrCat("at step ", step, ", ");
}

std::string NameRanks(std::span<const int> ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks, ", "));
}

std::string FormatNumber(double value) {
  if (value == std::trunc(value) && std::abs(value) < 1e15) return absl::StrFormat("%.0f", value);
  std::array<char, 32> text;
  const auto result = std::to_chars(text.begin(), text.end(), value, std::chars_format::general);
  return {text.begin(), result.ptr};
}

}  // namespace lockstep
