#include "core/data/formats/csv/survey.h"

#include <algorithm>

#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/dialect.h"
#include "core/data/formats/csv/table.h"

namespace lockstep {
namespace {

constexpr size_t kMaxLabels = 100'000;
// A feature with more categories than this is taken for names or free text, unless the job lists it
// as categorical. So is one whose texts are mostly different, if there are enough rows to tell.
constexpr size_t kMaxUnlistedCategories = 1000;
constexpr int64_t kFewestRowsJudged = 20;

// Collects what one column holds: numbers, or the labels of classes or categories.
class ColumnSurvey {
 public:
  ColumnSurvey(const CsvTable& table, size_t column, bool is_target, bool is_listed)
      : table_(table), column_(column), is_target_(is_target), is_listed_(is_listed) {}

  const std::string& name() const { return table_.names()[column_]; }

  absl::Status Add(const CsvRow& row) {
    const std::string_view cell = row.cells[column_];
    ++rows_;
    if (!is_listed_ && IsNumber(cell)) {
      if (!number_) number_ = {row.line, QuoteCell(cell)};
    } else {
      LS_TRY(AddLabel(LabelOf(cell), row.line));
    }
    if (!number_ || !text_) return absl::OkStatus();
    return Invalid(table_.Locate(text_->line, column_), " holds ", text_->quoted, ", but line ",
                   number_->line, " has the number ", number_->quoted,
                   " there; write a plain number, or list the column under 'categorical'");
  }

  // Returns the sorted labels, or none for a column of numbers.
  absl::StatusOr<Strings> Finish(Strings& notes) const {
    LS_TRY(table_.CheckText(name(), table_.header_line(), column_));
    if (number_) return Strings();
    if (!text_) {
      return Invalid(table_.LocateHeader(column_), " has no values; ",
                     is_target_ ? "name another target" : kLeaveOut);
    }
    if (!is_listed_) LS_TRY(CheckIsClearlyText());
    if (is_target_ && labels_.size() < 2) {
      return Invalid(table_.LocateHeader(column_), " holds only ", text_->quoted,
                     "; a target needs two or more classes");
    }
    NoteSuspectLabels(notes);
    Strings labels;
    labels.reserve(labels_.size());
    for (const auto& [label, line] : labels_) labels.push_back(label);
    const auto value = [](const std::string& label) { return ParseNumber(label, '.'); };
    if (std::ranges::all_of(labels, [&](const auto& x) { return value(x).has_value(); })) {
      std::ranges::stable_sort(labels, {}, value);
    }
    return labels;
  }

 private:
  struct Example {
    int64_t line;
    std::string quoted;
  };

  static constexpr const char* kLeaveOut = "list the columns to use under 'features'";

  absl::Status AddLabel(std::string_view label, int64_t line) {
    if (labels_.contains(label) || (is_target_ && label.empty())) return absl::OkStatus();
    LS_TRY(table_.CheckText(label, line, column_));
    labels_.emplace(label, line);
    if (!IsMissing(label)) {
      if (!text_) text_ = {line, QuoteCell(label)};
      has_words_ |= !StartsLikeNumber(label);
    }
    if (!is_listed_ && !is_target_ && labels_.size() > kMaxUnlistedCategories) return TooVaried();
    if (labels_.size() <= kMaxLabels) return absl::OkStatus();
    return Invalid(table_.LocateHeader(column_), " has more than the limit of ",
                   Plural(kMaxLabels, "different value"), "; group them into fewer");
  }

  absl::Status TooVaried() const {
    return Invalid(table_.LocateHeader(column_), " has ", Plural(labels_.size(), "different text"),
                   " in ", Plural(rows_, "row"), ", such as ", text_->quoted,
                   "; name it as 'id', list it under 'categorical', or ", kLeaveOut);
  }

  absl::Status CheckIsClearlyText() const {
    if (!has_words_) {
      return Invalid(table_.Locate(text_->line, column_), " holds ", text_->quoted,
                     ", which is not a plain number; remove units and signs, list the column ",
                     "under 'categorical', or ", kLeaveOut);
    }
    const bool is_varied = rows_ >= kFewestRowsJudged && 2 * std::ssize(labels_) > rows_;
    return is_varied && !is_target_ ? TooVaried() : absl::OkStatus();
  }

  // Notes the first label that looks like a misspelling or a missing value. It is not refused,
  // because the user may mean it.
  void NoteSuspectLabels(Strings& notes) const {
    std::map<std::string, std::string_view> spellings;
    for (const auto& [label, line] : labels_) {
      const auto [other, is_new] =
          spellings.emplace(LooseName(label.substr(0, label.find_last_not_of('.') + 1)), label);
      const bool is_gap = is_target_ && IsMissing(label);
      if (is_new && !is_gap) continue;
      notes.push_back(absl::StrCat(
          table_.Locate(line, column_), " holds ", QuoteCell(label), ", which counts as ",
          is_gap ? "a class"
                 : absl::StrCat("different from ", QuoteCell(other->second), " on line ",
                                labels_.find(other->second)->second)));
      return;
    }
  }

  const CsvTable& table_;
  size_t column_;
  bool is_target_;
  bool is_listed_;
  int64_t rows_ = 0;
  std::optional<Example> number_;
  std::optional<Example> text_;
  bool has_words_ = false;
  std::map<std::string, int64_t, std::less<>> labels_;  // Each with its first line.
};

// The targets, the id and the features that the job names, in that order.
Strings NamedColumns(const CsvOptions& options) {
  Strings names = options.target;
  if (!options.id.empty()) names.push_back(options.id);
  names.insert(names.end(), options.features.begin(), options.features.end());
  return names;
}

absl::StatusOr<std::vector<size_t>> FindOtherColumns(const CsvTable& table,
                                                     const std::vector<size_t>& taken,
                                                     Strings& notes) {
  std::vector<size_t> others;
  for (size_t column = 0; column < table.names().size(); ++column) {
    if (std::ranges::count(taken, column) > 0) continue;
    const std::string& name = table.names()[column];
    if (std::ranges::binary_search(table.dialect().unnamed_columns, column)) {
      notes.push_back(
          absl::StrCat(table.path(), ": column ", column + 1, " has no name, and is left out"));
      continue;
    }
    if (LooseName(name) == "id") {
      notes.push_back(table.LocateHeader(column) +
                      " is used as a feature; if it only names the rows, set id: " + name);
    }
    LS_TRY(table.Find(name).status());
    others.push_back(column);
  }
  if (!others.empty()) return others;
  return Invalid(table.path(), ": no column is left to be a feature; cells must be separated by ",
                 "commas, semicolons, tabs or bars");
}

// Starts a survey for each column that the job uses, with the targets first.
absl::StatusOr<std::vector<ColumnSurvey>> ChooseColumns(const CsvTable& table,
                                                        const CsvOptions& options, Strings& notes) {
  LS_TRY_ASSIGN(std::vector<size_t> columns, table.FindAll(NamedColumns(options)));
  if (options.features.empty()) {
    LS_TRY_ASSIGN(const auto others, FindOtherColumns(table, columns, notes));
    columns.insert(columns.end(), others.begin(), others.end());
  }
  if (!options.id.empty()) columns.erase(columns.begin() + options.target.size());
  LS_TRY_ASSIGN(const std::vector<size_t> listed, table.FindAll(options.categorical));
  for (const size_t column : listed) {
    if (std::ranges::count(columns, column) > 0) continue;
    return Invalid(table.LocateHeader(column),
                   " is under 'categorical' but is not used; add it to 'features'");
  }
  std::vector<ColumnSurvey> surveys;
  surveys.reserve(columns.size());
  for (const size_t column : columns) {
    surveys.emplace_back(table, column, surveys.size() < options.target.size(),
                         std::ranges::count(listed, column) > 0);
  }
  return surveys;
}

}  // namespace

absl::StatusOr<DataRecord> SurveyCsv(std::string_view text, const DataSource& source,
                                     Strings& notes) {
  const std::string& path = source.path;
  const CsvOptions& options = source.csv;
  if (options.target.empty()) return Invalid(path, ": no column is the target; set 'target'");
  LS_TRY_ASSIGN(CsvDialect dialect,
                InferCsvDialect(text, source, {.names = NamedColumns(options)}));
  const CsvTable table(text, path, std::move(dialect));
  LS_TRY_ASSIGN(std::vector<ColumnSurvey> surveys, ChooseColumns(table, options, notes));
  LS_TRY(table.ForEachRow([&](const CsvRow& row) {
    for (ColumnSurvey& survey : surveys) LS_TRY(survey.Add(row));
    return absl::OkStatus();
  }));
  DataRecord record = {.format = "csv"};
  for (const ColumnSurvey& survey : surveys) {
    LS_TRY_ASSIGN(Strings labels, survey.Finish(notes));
    if (record.target_columns.size() == options.target.size()) {
      record.features.push_back({survey.name(), std::move(labels)});
      continue;
    }
    if (!labels.empty() && options.target.size() > 1) {
      return Invalid(path, ": the target ", QuoteCell(survey.name()), " holds classes, so it must ",
                     "be the only one; several targets must all be numbers");
    }
    record.target_columns.push_back(survey.name());
    record.class_names = std::move(labels);
  }
  return record;
}

}  // namespace lockstep
