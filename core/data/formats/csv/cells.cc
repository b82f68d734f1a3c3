#include "core/data/formats/csv/cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {
namespace {

using Words = std::initializer_list<std::string_view>;

constexpr std::string_view kMinusSign = "\u2212";

bool ConsumeAny(std::string_view& text, Words prefixes) {
  return std::ranges::any_of(prefixes, [&](auto one) { return absl::ConsumePrefix(&text, one); });
}

size_t CountDigits(std::string_view text) {
  return std::ranges::find_if_not(text, absl::ascii_isdigit) - text.begin();
}

std::optional<double> ParsePlain(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !std::isfinite(value)) return std::nullopt;
  return value;
}

// Rewrites the sign, the thousands and the decimal mark in the form that ParsePlain takes.
std::optional<double> ParseFormatted(std::string_view cell, char mark) {
  std::array<char, 128> plain;
  if (cell.size() > plain.size()) return std::nullopt;
  char* end = plain.data();
  const auto move = [&](size_t count) {
    end = std::copy_n(cell.begin(), count, end);
    cell.remove_prefix(count);
  };
  if (ConsumeAny(cell, {"-", kMinusSign})) {
    *end++ = '-';
  } else {
    ConsumeAny(cell, {"+"});
  }
  const size_t leading = CountDigits(cell);
  if (leading == 0 && !cell.starts_with(mark)) return std::nullopt;
  const bool may_be_grouped = leading >= 1 && leading <= 3 && !cell.starts_with('0');
  move(leading);
  while (may_be_grouped &&
         ConsumeAny(cell, {mark == '.' ? "," : ".", " ", "\u00a0", "\u202f", "'", "\u2019"})) {
    if (CountDigits(cell) != 3) return std::nullopt;
    move(3);
  }
  if (absl::ConsumePrefix(&cell, {&mark, 1})) *end++ = '.';
  if (absl::StrContains(cell, '.')) return std::nullopt;
  move(cell.size());
  return ParsePlain({plain.data(), end});
}

}  // namespace

std::string_view TrimCell(std::string_view cell) {
  constexpr std::string_view kNoBreakSpace = "\u00a0";
  do {
    cell = absl::StripAsciiWhitespace(cell);
  } while (absl::ConsumePrefix(&cell, kNoBreakSpace) || absl::ConsumeSuffix(&cell, kNoBreakSpace));
  return cell;
}

std::optional<double> ParseNumber(std::string_view cell, char mark) {
  const std::optional<double> plain = mark == '.' ? ParsePlain(cell) : std::nullopt;
  return plain ? plain : ParseFormatted(cell, mark);
}

bool IsMissing(std::string_view cell) {
  return std::ranges::any_of(
      Words{"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"},
      [&](auto word) { return absl::EqualsIgnoreCase(cell, word); });
}

bool StartsLikeNumber(std::string_view cell) {
  while (ConsumeAny(cell, {"-", kMinusSign, "+", "(", "<", ">", "~", "'", ".", " ", "\u00a0", "$",
                           "\u20ac", "\u00a3", "\u00a5", "\u20b9"})) {
  }
  return CountDigits(cell) > 0;
}

bool IsAddress(std::string_view cell) {
  if (std::ranges::count(cell, '.') != 3) return false;
  const std::array<std::string_view, 4> parts = absl::StrSplit(cell, '.');
  return std::ranges::all_of(parts, [](std::string_view part) {
    return !part.empty() && CountDigits(part) == part.size() &&
           (part.size() < 3 || (part.size() == 3 && part <= "255"));
  });
}

bool IsDateOrTime(std::string_view cell) {
  const size_t first = CountDigits(cell);
  if (first == 0 || first > 4 || first == cell.size()) return false;
  const char mark = cell[first];
  cell.remove_prefix(first + 1);
  const size_t second = CountDigits(cell);
  if (mark == ':') return second == 2;
  if (!absl::StrContains("-/.", mark)) return false;
  // A month may be a word, as in 31-Jan-24, and may be the last part, as in 2024-01.
  const size_t month = second > 0 ? second : 3;
  if (month > 3 || month > cell.size()) return false;
  return month == cell.size() ? first == 4 && month == 2 : cell[month] == mark;
}

std::string_view LabelOf(std::string_view cell) {
  for (const std::string_view word : {"true", "false"}) {
    if (absl::EqualsIgnoreCase(cell, word)) return word;
  }
  const size_t sign = cell.starts_with('-') ? 1 : 0;
  const size_t whole = sign + CountDigits(cell.substr(sign));
  const std::string_view rest = cell.substr(whole);
  return whole > sign && (rest == ".0" || rest == ",0") ? cell.substr(0, whole) : cell;
}

std::string LooseName(std::string_view name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(ToNfc(name)),
                             {{" ", ""}, {"\u00a0", ""}, {"\n", ""}, {"_", ""}, {"-", ""}});
}

std::string QuoteCell(std::string_view cell) {
  constexpr size_t kLongest = 60;
  size_t shown = std::min(cell.size(), kLongest);
  while (shown > 0 && shown < cell.size() && (cell[shown] & 0xC0) == 0x80) --shown;
  const std::string_view start = cell.substr(0, shown);
  const bool is_plain = IsUtf8(start) && std::ranges::none_of(start, absl::ascii_iscntrl);
  return absl::StrCat("'", is_plain ? std::string(start) : absl::CHexEscape(start),
                      shown < cell.size() ? "...'" : "'");
}

}  // namespace lockstep
