#include "core/data/formats/csv/json_lines.h"

#include <unordered_map>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cell_table.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/text_encoding.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

// Python's json module writes NaN and Infinity, though JSON lacks them. The first becomes a missing
// value, and the second a string, which is refused as it would be in a CSV file.
std::string ReplaceFloatWords(std::string_view line) {
  std::string replaced;
  bool is_in_string = false;
  while (!line.empty()) {
    if (!is_in_string && absl::ConsumePrefix(&line, "NaN")) {
      replaced += "null";
    } else if (!is_in_string && absl::ConsumePrefix(&line, "Infinity")) {
      replaced += R"("Infinity")";
    } else if (!is_in_string && absl::ConsumePrefix(&line, "-Infinity")) {
      replaced += R"("-Infinity")";
    } else {
      const std::string_view next = line.substr(0, is_in_string && line.front() == '\\' ? 2 : 1);
      is_in_string ^= next == "\"";
      replaced += next;
      line.remove_prefix(next.size());
    }
  }
  return replaced;
}

// Takes the parser's events, one line at a time. It builds no tree, so a number keeps its spelling
// and deep nesting costs no stack.
class JsonRows : public nlohmann::json_sax<Json> {
 public:
  // Returns the line's row in the form of cell_table.h. It lasts until the next call.
  absl::StatusOr<std::string_view> Parse(std::string_view text, int64_t line) {
    line_ = line;
    const bool has_words = absl::StrContains(text, "NaN") || absl::StrContains(text, "Infinity");
    if (!(has_words ? Json::sax_parse(ReplaceFloatWords(text), this) : Json::sax_parse(text, this)))
      return problem_;
    row_ = absl::StrCat(line);
    for (Cell& cell : cells_) {
      row_ += kCellStart;
      if (cell.line == line) row_ += cell.text;
    }
    row_ += kRowEnd;
    return row_;
  }

  const Json& columns() const { return columns_; }

  bool null() override { return Take(""); }
  bool boolean(bool value) override { return Take(value ? "true" : "false"); }
  bool number_integer(number_integer_t value) override { return Take(absl::StrCat(value)); }
  bool number_unsigned(number_unsigned_t value) override { return Take(absl::StrCat(value)); }
  bool number_float(number_float_t /*value*/, const string_t& text) override { return Take(text); }
  bool string(string_t& text) override { return Take(text); }
  bool binary(binary_t& /*bytes*/) override { return false; }  // JSON text has none.

  bool start_object(size_t /*size*/) override { return Descend("an object"); }
  bool start_array(size_t /*size*/) override {
    if (depth_ > 0) return Descend("a list");
    return Stop("this is a JSON array, and each line must be one object; convert it, as with ",
                "pandas.read_json(OLD).to_json(NEW, orient='records', lines=True, ",
                "double_precision=15)");
  }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }

  bool key(string_t& name) override {
    if (depth_ > 1) return true;
    const auto [found, is_new] = indices_.try_emplace(name, cells_.size());
    if (is_new) {
      if (indices_.size() > kMaxCsvColumns)
        return Stop("the rows have more than the limit of ", Plural(kMaxCsvColumns, "key"));
      found->second = AddKey(name);
    }
    column_ = found->second;
    if (std::exchange(cells_[column_].line, line_) != line_) return true;
    return Stop("the key ", QuoteCell(name), " comes twice, perhaps spelt two ways; remove one");
  }

  bool parse_error(size_t /*position*/, const std::string& token,
                   const Json::exception& error) override {
    // The library's message starts with its own name and place, and may quote a long token.
    std::string_view cause = error.what();
    const size_t dash = cause.find(" - ");
    cause = dash == std::string_view::npos ? "a number is too large" : cause.substr(dash + 3);
    return Stop(
        "this line is not JSON (", cause.substr(0, cause.find("; last read")), ", near ",
        QuoteCell(std::string_view(token).substr(std::max<size_t>(token.size(), 40) - 40)), "); ",
        absl::StrContains(cause, "UTF-8")
            ? "save the file as UTF-8, or name its encoding, as in encoding: windows-1252"
        : absl::StrContains(cause, "surrogate") ? "remove that escape, which is half of a character"
                                                : "each line must be one whole object");
  }

 private:
  struct Cell {
    int64_t line = 0;  // The last line that had the key.
    std::string text;
  };

  template <typename... Parts>
  bool Stop(const Parts&... parts) {
    problem_ = Invalid(parts...);
    return false;
  }

  // Returns the column of a key that is new. Where earlier rows spelt it otherwise, as with "Town"
  // and "town", that is their column, or each would have missing values.
  size_t AddKey(const std::string& name) {
    const auto [other, is_first] = by_loose_name_.try_emplace(LooseName(name), cells_.size());
    if (!is_first && cells_[other->second].line != line_) return other->second;
    cells_.emplace_back();
    columns_.push_back({{"name", name}});
    return cells_.size() - 1;
  }

  bool Take(std::string_view text) {
    if (depth_ == 0) return Stop("this line is a lone value; each line must be one object");
    if (depth_ == 1) cells_[column_].text = text;
    return true;
  }

  bool Descend(const char* kind) {
    if (depth_++ != 1) return true;
    cells_[column_].text.clear();
    Json& column = columns_[column_];
    if (!column.contains("unreadable")) column.update({{"unreadable", kind}, {"line", line_}});
    return true;
  }

  Json columns_ = Json::array();
  std::unordered_map<std::string, size_t> indices_;  // The columns by their keys.
  std::unordered_map<std::string, size_t> by_loose_name_;
  std::vector<Cell> cells_;
  std::string row_;
  int64_t line_ = 0;
  int64_t depth_ = 0;
  size_t column_ = 0;  // That of the last key.
  absl::Status problem_;
};

}  // namespace

absl::Status ConvertJsonLines(const RowPlaces& places, ReadTableText read, ByteSink write) {
  // Every row gets a cell for every key, so rows whose keys all differ would take quadratic time.
  constexpr int64_t kMostCellsPerByte = 64;
  int64_t spare_cells = 1 << 24;
  int64_t rows_read = 0;
  JsonRows rows;
  for (size_t file = 0; file < places.paths.size(); ++file) {
    LS_TRY_ASSIGN(std::string_view rest, read(file));
    spare_cells += kMostCellsPerByte * std::ssize(rest);
    for (int64_t line = (static_cast<int64_t>(file) << RowPlaces::kFileShift) + 1; !rest.empty();
         ++line) {
      const auto ends_line = [](char c) { return c == '\n' || c == '\r'; };
      std::string_view text(rest.begin(), std::ranges::find_if(rest, ends_line));
      rest.remove_prefix(text.size());
      absl::ConsumePrefix(&rest, "\r");
      absl::ConsumePrefix(&rest, "\n");
      // Files that were joined end to end have byte-order marks inside.
      text = TrimCell(absl::StripPrefix(text, kUtf8Mark));
      if (text.empty()) continue;
      // The parser would take a NUL for the end of the line.
      absl::StatusOr<std::string_view> row =
          absl::StrContains(text, '\0') ? Invalid("this is not UTF-8 text; save it as JSON Lines")
                                        : rows.Parse(text, line);
      if (row.ok() && ++rows_read * std::ssize(rows.columns()) > spare_cells)
        row = Invalid("the rows so far share almost none of their keys; give all the same keys");
      if (!row.ok()) return At(places.Locate(line), row.status());
      LS_TRY(write(*row));
    }
  }
  return write(rows.columns().dump());
}

}  // namespace lockstep
