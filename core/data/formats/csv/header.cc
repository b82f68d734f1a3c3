#include "core/data/formats/csv/header.h"

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/columns.h"
#include "core/data/formats/csv/csv_table.h"
#include "core/data/formats/csv/reader.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {
namespace {

// A tie goes to the earlier separator. The tab comes first so that a file of one column, which has
// no separator, is not split at its decimal commas.
constexpr std::string_view kSeparators = "\t,;|";
// With no header to show the separator, commas come last, because they may be decimal marks.
constexpr std::string_view kSeparatorsOfRows = "\t;|,";
constexpr int64_t kMaxHeaderLine = 100;
constexpr int64_t kRowsSampled = 20;

using NameSet = std::unordered_set<std::string>;

NameSet LooseNames(const Strings& names) {
  NameSet loose;
  for (const std::string& name : names) loose.insert(LooseName(name));
  return loose;
}

// Returns how many of the `names` stand in the row.
size_t CountNames(const CsvRow& row, const NameSet& names) {
  NameSet found;
  for (const std::string_view cell : row.cells) {
    if (std::string name = LooseName(cell); names.contains(name)) found.insert(std::move(name));
  }
  return found.size();
}

// Whether the names that are numbers count up from 0, as pandas' default names do, or are years.
bool CountsUp(const Strings& names) {
  Floats numbers;
  for (const std::string& name : names) {
    if (const std::optional<double> number = ParseNumber(name, '.')) numbers.push_back(*number);
  }
  const auto is_gap = [](double a, double b) { return b != a + 1; };
  if (numbers.size() < 2 || std::ranges::adjacent_find(numbers, is_gap) != numbers.end())
    return false;
  if (numbers.front() == 0) return numbers.size() > 2 || names.size() == 2;
  return numbers.front() >= 1800 && numbers.back() <= 2200;
}

// Tells for each column whether its first rows hold numbers, and no text.
std::vector<bool> FindNumberColumns(const CsvTable& table) {
  std::vector<bool> has_number(table.names().size());
  std::vector<bool> has_text(table.names().size());
  int64_t rows = 0;
  const auto look = [&](const CsvRow& row) {
    for (size_t i = 0; i < has_number.size(); ++i) {
      if (IsNumber(row.cells[i])) {
        has_number[i] = true;
      } else if (!IsMissing(row.cells[i])) {
        has_text[i] = true;
      }
    }
    return ++rows < kRowsSampled ? absl::OkStatus() : absl::CancelledError();
  };
  table.ForEachRow(look).IgnoreError();  // The reader meets a faulty row again.
  for (size_t i = 0; i < has_number.size(); ++i) has_number[i] = has_number[i] && !has_text[i];
  return has_number;
}

// How the first rows split at one separator.
struct RowSplit {
  char separator = '\t';
  size_t usual_cells = 1;  // The most common number of cells.
  int64_t usual_rows = 0;  // How many rows have that many, if it is more than one.
  size_t width = 0;        // The most cells in such a row, not counting empty ones at its end.
};

RowSplit SplitFirstRows(CsvReader reader, char separator) {
  std::map<size_t, RowSplit> by_cells;
  CsvRow row;
  for (int64_t rows = 0; rows < kRowsSampled && !reader.done();) {
    if (!reader.Read(separator, row).ok()) break;
    if (row.width() == 0) continue;
    ++rows;
    RowSplit& split = by_cells[row.cells.size()];
    split = {separator, row.cells.size(), split.usual_rows + (row.cells.size() > 1 ? 1 : 0),
             std::max(split.width, row.width())};
  }
  RowSplit best = {.separator = separator, .width = 1};
  for (const auto& [cells, split] : by_cells) {
    if (split.usual_rows > best.usual_rows) best = split;
  }
  return best;
}

// Carries out InferCsvHeader.
class HeaderFinder {
 public:
  HeaderFinder(std::string_view text, const DataSource& source, const DataRecord* record)
      : text_(text),
        source_(source),
        options_(source.csv),
        record_(record),
        required_(RequiredColumns(source, record)),
        loose_required_(LooseNames(required_)),
        top_(absl::StripPrefix(text, kUtf8Mark), source) {}

  absl::StatusOr<CsvDialect> Infer() && {
    while (top_.line() <= options_.skip_rows && !top_.done()) top_.SkipLine();
    if (options_.skip_rows > 0) {
      Note(1, "skip_rows leaves out ", Plural(options_.skip_rows, "line"), " from here on");
    }
    // Excel's "sep=;" is neither a title nor a sample.
    const std::string_view rest = text_.substr(text_.size() - top_.bytes_left());
    if (rest.starts_with("sep=") && rest.find_first_of("\r\n") == 5) top_.SkipLine();
    LS_TRY(options_.header == false ? NameColumns() : FindHeader());
    return std::move(dialect_);
  }

 private:
  template <typename... Parts>
  void Note(int64_t line, const Parts&... parts) {
    dialect_.notes.push_back(absl::StrCat(source_.path, ":", line, ": ", parts...));
  }

  template <typename... Parts>
  absl::Status Refuse(int64_t line, const Parts&... parts) const {
    return Invalid(source_.path, ":", line, ": ", parts...);
  }

  std::string Advise(std::string_view key, std::string_view value) const {
    return AdviseKey(source_, key, value);
  }

  std::string SeparatorsToTry(std::string_view usual) const {
    return options_.separator ? std::string(1, *options_.separator) : std::string(usual);
  }

  void StartBodyAt(const CsvReader& reader) {
    dialect_.body_offset = text_.size() - reader.bytes_left();
    dialect_.body_line = reader.line();
  }

  void TakeHeader(const CsvRow& row, const CsvReader& after) {
    dialect_.header_line = row.line;
    dialect_.column_names.assign(row.cells.begin(), row.cells.begin() + row.width());
    StartBodyAt(after);
    // A sample may well equal a header of numbers.
    dialect_.skips_repeated_header =
        !KeepsEveryRow() || !std::ranges::all_of(dialect_.column_names, IsNumber);
  }

  bool KeepsEveryRow() const { return record_ == nullptr || record_->keeps_every_row; }

  // For a table that lacks columns: finds out whether a separator that was not tried splits most of
  // the rows, while the chosen one does not.
  absl::Status CheckSeparator() const {
    const int64_t rows_split = SplitFirstRows(top_, dialect_.separator).usual_rows;
    for (const char separator : absl::StrCat(kSeparatorsOfRows, " ")) {
      const bool is_spaces = separator == CsvOptions::kSpaces;
      if (!options_.separator && !is_spaces) continue;
      if (SplitFirstRows(top_, separator).usual_rows <= std::max<int64_t>(1, 2 * rows_split))
        continue;
      CsvRow row;
      const bool starts_with_numbers =
          CsvReader(top_).Read(separator, row).ok() &&
          2 * std::ranges::count_if(row.cells, IsNumber) >= std::ssize(row.cells);
      return Refuse(top_.line(), "the cells seem to be set off by ",
                    is_spaces ? "spaces; " : "another separator; ",
                    Advise("separator", is_spaces ? "space" : "auto"),
                    starts_with_numbers && !options_.header
                        ? ". If no line names the columns, also " + AdviseNoHeader()
                        : "");
    }
    return absl::OkStatus();
  }

  // The following methods are for a file with a header.

  absl::Status FindHeader() {
    LS_TRY_ASSIGN(const bool has_all_names, SearchFirstLines());
    if (!has_all_names) {
      LS_TRY(CheckFirstRowReads());
      LS_TRY(CheckSeparator());
    }
    const CsvTable table(text_, source_, dialect_);
    const std::vector<bool> holds_numbers = FindNumberColumns(table);
    if (!options_.header && LooksLikeSample(table, holds_numbers, has_all_names)) {
      const bool is_usual = CountsUp(table.names()) && std::ranges::any_of(required_, IsNumber);
      // The names in a record come from a real header, so a row with all of them is one too.
      if (!has_all_names || (record_ == nullptr && !is_usual)) {
        return Refuse(dialect_.header_line,
                      "this line looks like a sample, and no other names the ", "columns; ",
                      AdviseNoHeader(), ". If it is the header, ", Advise("header", "true"));
      }
      Note(dialect_.header_line, "this line is taken for the header; if it is a sample, ",
           Advise("header", "false"));
    }
    LS_TRY(table.FindAll(required_).status());
    return SkipTitle(holds_numbers);
  }

  // A stray quote hides a header from the search.
  absl::Status CheckFirstRowReads() const {
    CsvReader body = top_;
    body.SkipLine();
    CsvRow row;
    for (const char separator : SeparatorsToTry(kSeparators)) {
      const absl::Status read = CsvReader(top_).Read(separator, row);
      if (!read.ok() && SplitFirstRows(body, separator).usual_rows > 0)
        return Refuse(row.line, read.message());
    }
    return absl::OkStatus();
  }

  std::string AdviseNoHeader() const {
    return absl::StrCat(Advise("header", "false"),
                        std::ranges::all_of(required_, IsNumber)
                            ? ", which numbers the columns from 0"
                            : " and, to name them in order, " + Advise("columns", "[...]"));
  }

  // Tries each separator on each of the first lines. The header is the row with the most required
  // names, and among those the first of the widest. Returns whether it has them all.
  absl::StatusOr<bool> SearchFirstLines() {
    std::pair<size_t, size_t> best;  // The number of required names in a row, then its width.
    absl::Status first_error;
    absl::Status over_limit;
    CsvRow row;
    for (CsvReader start = top_; !start.done() && start.line() - top_.line() < kMaxHeaderLine;) {
      for (const char separator : SeparatorsToTry(kSeparators)) {
        CsvReader reader = start;
        if (const absl::Status read = reader.Read(separator, row); !read.ok()) {
          (absl::IsOutOfRange(read) ? over_limit : first_error)
              .Update(Refuse(row.line, read.message()));
          continue;
        }
        if (std::pair(loose_required_.size(), row.width()) <= best) continue;
        const std::pair score(CountNames(row, loose_required_), row.width());
        if (score <= best) continue;
        best = score;
        dialect_.separator = separator;
        TakeHeader(row, reader);
      }
      if (best.first == 0) LS_TRY(over_limit);
      // Once a name has shown the separator, the search moves by rows, so that it does not start
      // inside a cell of several lines.
      if (CsvReader next = start; best.first > 0 && next.Read(dialect_.separator, row).ok()) {
        start = next;
      } else {
        start.SkipLine();
      }
    }
    if (!dialect_.column_names.empty()) return best.first == loose_required_.size();
    LS_TRY(first_error);
    return Invalid(source_.path, ": the file is empty, or has no header in its first ",
                   Plural(kMaxHeaderLine, "line"));
  }

  // A cell of the header looks like a value if it is a number, or comes again in its column. The
  // header looks like a sample if at least half of its cells do, among them one by which it was
  // found, and if none is a word that stands above numbers.
  bool LooksLikeSample(const CsvTable& table, const std::vector<bool>& holds_numbers,
                       bool has_all_names) const {
    const Strings& names = table.names();
    std::vector<bool> is_value(names.size());
    std::vector<size_t> words;
    for (size_t i = 0; i < names.size(); ++i) {
      is_value[i] = IsNumber(names[i]) || IsMissing(names[i]);
      if (is_value[i]) continue;
      if (holds_numbers[i]) return false;
      words.push_back(i);
    }
    const auto find_again = [&](const CsvRow& row) {
      for (const size_t i : words) is_value[i] = is_value[i] || row.cells[i] == names[i];
      return absl::OkStatus();
    };
    if (!words.empty()) table.ForEachRow(find_again).IgnoreError();
    size_t values = 0;
    bool was_found_by_value = false;
    for (size_t i = 0; i < names.size(); ++i) {
      if (!is_value[i] || names[i].empty()) continue;
      ++values;
      was_found_by_value |= loose_required_.contains(LooseName(names[i]));
    }
    const size_t cells = names.size() - std::ranges::count(names, "");
    return 2 * values >= cells && (was_found_by_value || !has_all_names || required_.empty());
  }

  // Notes the lines above the header, and refuses one that could be a row of the table.
  absl::Status SkipTitle(const std::vector<bool>& holds_numbers) {
    const auto fits_table = [&](const CsvRow& row) {
      if (row.width() != holds_numbers.size()) return false;
      bool has_number = false;
      for (size_t i = 0; i < holds_numbers.size(); ++i) {
        if (!holds_numbers[i] || IsMissing(row.cells[i])) continue;
        if (!IsNumber(row.cells[i])) return false;
        has_number = true;
      }
      return has_number;
    };
    int64_t lines = 0;
    int64_t first_line = 0;
    CsvRow row;
    for (CsvReader start = top_; start.line() < dialect_.header_line; start.SkipLine()) {
      const bool is_row = CsvReader(start).Read(dialect_.separator, row).ok();
      if (is_row && row.width() == 0) continue;
      if (is_row && KeepsEveryRow() && fits_table(row)) {
        return Refuse(
            row.line, "this line looks like a sample, but stands above the header on line ",
            dialect_.header_line, "; if no line names the columns, ", Advise("header", "false"),
            ". If it is a title, ", Advise("skip_rows", absl::StrCat(dialect_.header_line - 1)));
      }
      if (lines++ == 0) first_line = row.line;
    }
    if (lines > 0) {
      Note(first_line, Plural(lines, "line"), " above the header on line ", dialect_.header_line,
           lines == 1 ? " is" : " are", " skipped as a title");
    }
    return absl::OkStatus();
  }

  // The following methods are for a file that the job says has no header.

  absl::Status NameColumns() {
    LS_TRY_ASSIGN(const RowSplit split, SplitEvenly());
    dialect_.separator = split.separator;
    CsvRow row;
    CsvReader after = top_;
    while (row.width() == 0) {
      if (after.done()) return Invalid(source_.path, ": the file has no rows");
      StartBodyAt(after);
      const absl::Status read = after.Read(split.separator, row);
      if (!read.ok()) return Refuse(row.line, read.message());
    }
    dialect_.header_line = row.line;
    if (RepeatsColumns(row)) {
      TakeHeader(row, after);
      Note(row.line, "this line holds the names under 'columns', so it is read as a header");
      return absl::OkStatus();
    }
    if (row.cells.size() < split.width) {
      return Refuse(row.line, "the row has ", Plural(row.cells.size(), "cell"),
                    ", but others have ", split.width, "; complete it or, if it is a title, ",
                    Advise("skip_rows", absl::StrCat(LastShortLine(split))));
    }
    dialect_.has_header = false;
    if (split.usual_cells == 1 && (record_ == nullptr || required_.size() > 1)) {
      LS_TRY(CheckSeparator());
    }
    LS_TRY_ASSIGN(dialect_.column_names, ChooseNames(split));
    return NoteNames(row);
  }

  // Returns the line above the first row that has all the cells.
  int64_t LastShortLine(const RowSplit& split) const {
    CsvRow row;
    for (CsvReader reader = top_; !reader.done() && reader.Read(split.separator, row).ok();) {
      if (row.width() > 0 && row.cells.size() >= split.width) break;
    }
    return row.line - 1;
  }

  // Chooses the separator that gives the most rows the same number of cells.
  absl::StatusOr<RowSplit> SplitEvenly() const {
    // A file of one column must not be split at its decimal commas.
    const bool keeps_commas = !options_.separator && record_ != nullptr && required_.size() == 1 &&
                              record_->decimal == ",";
    std::optional<RowSplit> best;
    absl::Status over_limit;
    CsvRow row;
    for (const char separator : SeparatorsToTry(kSeparatorsOfRows)) {
      if (separator == ',' && keeps_commas) continue;
      if (const absl::Status read = CsvReader(top_).Read(separator, row);
          absl::IsOutOfRange(read)) {
        over_limit = Refuse(row.line, read.message());
      }
      const RowSplit split = SplitFirstRows(top_, separator);
      if (!best || split.usual_rows > best->usual_rows) best = split;
    }
    if (best->usual_rows == 0) LS_TRY(over_limit);
    return *best;
  }

  // A file for evaluation or prediction often has a header although the training file had none.
  bool RepeatsColumns(const CsvRow& row) const {
    return row.width() > 0 && std::ranges::none_of(row.cells, IsNumber) &&
           CountNames(row, LooseNames(options_.columns)) == row.width() &&
           CountNames(row, loose_required_) == loose_required_.size();
  }

  // The names are the job's, or else the training file's, or else numbers from 0 as in pandas.
  absl::StatusOr<Strings> ChooseNames(const RowSplit& split) const {
    Strings names = options_.columns;
    if (names.empty() && record_ != nullptr) {
      names = record_->headerless_columns;
      if (names.empty()) {
        return Refuse(dialect_.header_line, "the model reads its columns by name; to name them in ",
                      "order, ", Advise("columns", "[...]"));
      }
    }
    if (names.empty()) {
      for (size_t i = 0; i < split.width; ++i) names.push_back(absl::StrCat(i));
    }
    // Empty cells at the end of every row may be columns, or the work of a trailing separator.
    const auto fits = [&] {
      return names.size() >= split.width && names.size() <= split.usual_cells;
    };
    if (fits()) return names;
    const size_t expected = names.size();
    if (!source_.has_targets && record_ != nullptr) {
      const NameSet targets = LooseNames(record_->target_columns);
      std::erase_if(names, [&](const auto& name) { return targets.contains(LooseName(name)); });
      if (fits()) return names;
    }
    return Refuse(dialect_.header_line, "the rows have ", Plural(split.width, "cell"), ", but ",
                  options_.columns.empty() ? "the training file has " : "'columns' names ",
                  expected, "; to name this file's columns in order, ", Advise("columns", "[...]"));
  }

  // Shows the user what the job's numbers stand for, or how the inputs' columns were taken.
  absl::Status NoteNames(const CsvRow& first) {
    const Strings& names = dialect_.column_names;
    constexpr size_t kMostListed = 8;
    if (!source_.has_targets) {
      Note(first.line, "with no header, the columns are taken to be ",
           ListFirst(names, kMostListed));
    }
    if (record_ != nullptr || !options_.columns.empty()) return absl::OkStatus();
    for (const std::string& name : required_) {
      // The match must be exact, because the loose name of -1 is 1.
      const std::optional<double> number = ParseNumber(name, '.');
      if (number && *number >= 0 && *number < std::ssize(names) &&
          names[static_cast<size_t>(*number)] == name) {
        continue;
      }
      return Refuse(first.line, "there is no column ", QuoteCell(name), "; with no header, the ",
                    "columns are numbered from 0 to ", names.size() - 1,
                    ". Use those numbers or, to name them in order, ", Advise("columns", "[...]"));
    }
    if (options_.target.empty()) return absl::OkStatus();
    const size_t target = std::stoul(options_.target.front());
    Note(first.line, "columns are numbered from 0, so the target ", target, " is cell ", target + 1,
         " of ", names.size(), ", which holds ", QuoteCell(first.cells[target]), " on this line");
    return absl::OkStatus();
  }

  const std::string_view text_;
  const DataSource& source_;
  const CsvOptions& options_;
  const DataRecord* const record_;
  const Strings required_;
  const NameSet loose_required_;
  CsvReader top_;  // The first line that the job does not skip.
  CsvDialect dialect_;
};

}  // namespace

absl::StatusOr<CsvDialect> InferCsvHeader(std::string_view text, const DataSource& source,
                                          const DataRecord* record) {
  return HeaderFinder(text, source, record).Infer();
}

}  // namespace lockstep
