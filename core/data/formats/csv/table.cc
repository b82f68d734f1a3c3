#include "core/data/formats/csv/table.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {
namespace {

// Of equals the first wins. A file of one column has no separator, and may have decimal commas.
constexpr std::string_view kSeparators = "\t,;|";

absl::Status CheckIsText(std::string_view text) {
  if (text.starts_with("PK\x03\x04") || text.starts_with("\xD0\xCF\x11\xE0")) {
    return Invalid("this is a workbook or a zip archive; save the sheet as CSV UTF-8");
  }
  if (absl::StrContains(text.substr(0, 16), '\0')) {
    return Invalid("this is not a text file, or is UTF-16 with no mark; save it as CSV UTF-8");
  }
  return absl::OkStatus();
}

size_t CountWanted(const CsvRow& row, const std::set<std::string>& wanted) {
  std::set<std::string> found;
  for (const std::string_view cell : row.cells) {
    if (std::string name = LooseName(cell); wanted.contains(name)) found.insert(std::move(name));
  }
  return found.size();
}

bool HasOneOf(const CsvRow& row, std::initializer_list<std::string_view> words) {
  constexpr size_t kLongest = 12;
  return std::ranges::any_of(row.cells, [&](std::string_view cell) {
    return !cell.empty() && cell.size() <= kLongest &&
           std::ranges::any_of(words, [&](std::string_view word) {
             return word.front() == absl::ascii_tolower(cell.front()) &&
                    word == LooseName(absl::StripSuffix(cell, ":"));
           });
  });
}

// Finds a row of totals at the end of a table, perhaps with further summaries under it. Where other
// rows have such a word too, it is a category.
class Footer {
 public:
  void Add(const CsvRow& row) {
    const bool is_total = HasOneOf(row, {"total", "totals", "grandtotal", "sum"});
    if (line_ == 0 && is_total) line_ = row.line;
    if (line_ == 0) return;
    is_ruled_out_ |=
        ++rows_ > kMostRows ||
        !(is_total || HasOneOf(row, {"average", "mean", "median", "count", "min", "max"}));
  }
  int64_t line() const { return is_ruled_out_ ? 0 : line_; }  // 0 if there is none.

 private:
  static constexpr int64_t kMostRows = 6;
  int64_t line_ = 0;
  int64_t rows_ = 0;
  bool is_ruled_out_ = false;
};

}  // namespace

absl::StatusOr<CsvTable> CsvTable::Open(std::string_view text, std::string path,
                                        const Strings& wanted) {
  LS_TRY(At(path, CheckIsText(text)));
  absl::ConsumePrefix(&text, kUtf8Mark);
  CsvTable table(std::move(path), text);
  std::set<std::string> loose;
  for (const std::string& name : wanted) loose.insert(LooseName(name));

  std::pair<size_t, size_t> best;  // The wanted names in a row, then its width.
  absl::Status first_error;
  CsvRow row;
  for (CsvReader start(text); !start.done() && start.line() <= kMaxCsvHeaderLine;) {
    for (const char separator : kSeparators) {
      CsvReader reader = start;
      if (const absl::Status read = reader.Read(separator, row); !read.ok()) {
        first_error.Update(At(table.Locate(row.line), read));
        continue;
      }
      const std::pair score(CountWanted(row, loose), row.width());
      if (score <= best) continue;
      best = score;
      table.body_ = reader;
      table.separator_ = separator;
      table.header_line_ = row.line;
      table.names_.assign(row.cells.begin(), row.cells.begin() + row.width());
    }
    // Once the separator shows, go by rows, so as not to start inside a cell of several lines.
    if (CsvReader next = start; best.first > 0 && next.Read(table.separator_, row).ok()) {
      start = next;
    } else {
      start.SkipLine();
    }
  }
  if (table.names_.empty()) {
    LS_TRY(first_error);
    return Invalid(table.path_, ": the file is empty, or has no header in its first ",
                   Plural(kMaxCsvHeaderLine, "line"));
  }
  for (size_t i = 0; i < table.names_.size(); ++i) {
    table.by_loose_name_.emplace(LooseName(table.names_[i]), i);
  }
  return table;
}

absl::StatusOr<size_t> CsvTable::Find(const std::string& name) const {
  std::vector<size_t> found;
  for (auto [at, end] = by_loose_name_.equal_range(LooseName(name)); at != end; ++at) {
    found.push_back(at->second);
  }
  const auto differs = [&](size_t column) { return names_[column] != name; };
  if (!std::ranges::all_of(found, differs)) std::erase_if(found, differs);
  if (found.size() == 1) return found.front();
  if (found.size() > 1) {
    return Invalid(Locate(header_line_), ": columns ", found[0] + 1, " and ", found[1] + 1,
                   " are both called ", QuoteCell(name), "; rename one");
  }
  Strings shown;
  for (size_t column = 0; column < names_.size(); ++column) {
    LS_TRY(CheckText(names_[column], header_line_, column));
    const std::string quoted = QuoteCell(names_[column]);
    shown.push_back(quoted.substr(1, quoted.size() - 2));
  }
  return absl::NotFoundError(
      absl::StrCat(Locate(header_line_), ": there is no column ", QuoteCell(name), "; ",
                   std::ranges::any_of(names_, IsNumber) ? "add a first line that names the columns"
                                                         : Suggest(name, shown)));
}

absl::StatusOr<std::vector<size_t>> CsvTable::FindAll(const Strings& names) const {
  std::vector<size_t> columns;
  std::set<size_t> taken;
  for (const std::string& name : names) {
    LS_TRY_ASSIGN(const size_t column, Find(name));
    if (!taken.insert(column).second) {
      return Invalid(LocateHeader(column), " is asked for twice; it can be only one of target, id ",
                     "and features, and once");
    }
    columns.push_back(column);
  }
  return columns;
}

absl::Status CsvTable::CheckWidth(const CsvRow& row) const {
  const bool is_short = row.cells.size() < names_.size();
  if (!is_short && row.width() <= names_.size()) return absl::OkStatus();
  return Invalid(
      Locate(row.line), ": the row has ", Plural(is_short ? row.cells.size() : row.width(), "cell"),
      ", but the header on line ", header_line_, " has ", names_.size(), "; ",
      is_short ? "complete the row, or remove it"
               : "name every column, and put quotes around a cell that holds the separator");
}

absl::Status CsvTable::ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use,
                                  int64_t* empty_row) const {
  int64_t last_line = 0;
  int64_t hollow = 0;
  Footer footer;
  CsvRow row;
  for (CsvReader reader = body_; !reader.done();) {
    if (const absl::Status read = reader.Read(separator_, row); !read.ok()) {
      return At(Locate(row.line), read);
    }
    if (row.width() == 0 && row.cells.size() > 1 && hollow == 0) hollow = row.line;
    if (row.width() == 0) continue;
    if (empty_row != nullptr) *empty_row = hollow;
    LS_TRY(CheckWidth(row));
    // Files that were joined end to end.
    absl::ConsumePrefix(&row.cells.front(), kUtf8Mark);
    if (std::equal(names_.begin(), names_.end(), row.cells.begin())) continue;
    footer.Add(row);
    last_line = row.line;
    LS_TRY(use(row));
  }
  if (last_line == 0) return Invalid(Locate(header_line_), ": no rows follow the header");
  if (footer.line() > 0) {
    return Invalid(Locate(footer.line()),
                   ": the row looks like a total, not a sample; remove it and any below it");
  }
  return absl::OkStatus();
}

std::string CsvTable::Locate(int64_t line) const { return absl::StrCat(path_, ":", line); }

std::string CsvTable::Locate(int64_t line, size_t column) const {
  return absl::StrCat(Locate(line), ": column ", QuoteCell(names_[column]));
}

absl::Status CsvTable::CheckText(std::string_view text, int64_t line, size_t column) const {
  if (IsUtf8(text) && !absl::StrContains(text, '\0')) return absl::OkStatus();
  return Invalid(Locate(line, column), " holds ", QuoteCell(text),
                 ", which is not UTF-8 text; save ",
                 "the file as CSV UTF-8, or name its encoding, as in encoding: windows-1252");
}

}  // namespace lockstep
