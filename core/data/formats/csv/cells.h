// What the text of one cell means.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_CELLS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_CELLS_H_

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// Takes off the spaces around a cell, also those that do not break.
std::string_view TrimCell(std::string_view cell);

// Parses a finite number whose decimal mark is `mark`: '.' or ','. The other of the two, a space or
// an apostrophe may set off thousands.
std::optional<double> ParseNumber(std::string_view cell, char mark);
inline bool IsNumber(std::string_view cell) {
  return ParseNumber(cell, '.').has_value() || ParseNumber(cell, ',').has_value();
}

// Whether the cell is empty, or holds one of the usual words for a missing value, such as NA.
bool IsMissing(std::string_view cell);

// Whether text starts as an amount or a date does: "12 kg", "$5", "(3)", "2024-01-31".
bool StartsLikeNumber(std::string_view cell);

// Whether the cell is an IPv4 address. Some, such as 192.168.100.200, can also be read as a number.
bool IsAddress(std::string_view cell);

// Whether the cell starts with a date or a time in digits: "2024-01-31", "1/31/24", "09:30".
bool IsDateOrTime(std::string_view cell);

// The category or class that a cell names. Programs that save a file again turn 1 into 1.0 and true
// into TRUE, so each such pair gives the same label.
std::string_view LabelOf(std::string_view cell);

// The name in NFC and lower case, and without spaces, hyphens and underscores.
std::string LooseName(std::string_view name);

// The cell as a message shows it: in quotes, shortened, and on one line.
std::string QuoteCell(std::string_view cell);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_CELLS_H_
