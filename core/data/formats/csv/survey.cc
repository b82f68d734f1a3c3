#include "core/data/formats/csv/survey.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/columns.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {
namespace {

constexpr size_t kMaxLabels = 100'000;
// A feature with more categories than this is taken for names or free text, unless the job lists it
// as categorical. So is one whose texts are mostly different, if there are enough rows to tell.
constexpr size_t kMaxUnlistedCategories = 1000;
constexpr int64_t kFewestRowsJudged = 20;

// These words for a missing number more often name a class, as "None" does beside "Mild" and
// "Severe", or "-" beside "+".
bool IsUsualClass(std::string_view label) {
  return label == "-" || absl::EqualsIgnoreCase(label, "none");
}

// Collects what one column holds: numbers, or the labels of classes or categories.
class ColumnSurvey {
 public:
  ColumnSurvey(const Table& table, const UsedColumn& column)
      : table_(table),
        column_(column.index),
        is_target_(column.is_target),
        is_listed_(column.is_categorical) {}

  const std::string& name() const { return table_.names()[column_]; }
  bool is_target() const { return is_target_; }

  // In a column that the job lists as categorical, words such as NA are labels.
  bool IsMissingIn(const CsvRow& row) const {
    return is_listed_ ? row.cells[column_].empty() : IsMissing(row.cells[column_]);
  }

  absl::Status Add(const CsvRow& row) {
    const std::string_view cell = row.cells[column_];
    ++rows_;
    // An address is text, unless other numbers in its column show that its points mark thousands.
    if (!is_listed_ && IsNumber(cell) && (number_ || !IsAddress(cell))) {
      if (!number_) number_ = {row.line, std::string(cell)};
    } else {
      LS_TRY(AddLabel(LabelOf(cell), row.line));
    }
    if (!number_ || !text_) return absl::OkStatus();
    return Invalid(table_.Locate(text_->line, column_), " holds ", QuoteCell(text_->cell), ", but ",
                   table_.places().Name(number_->line), " has the number ",
                   QuoteCell(number_->cell),
                   " there; write a plain number, list the column under 'categorical', or ",
                   AdviseLeavingOut(), table_.AdviseOnFirstRow(text_->line));
  }

  // Returns the labels, sorted unless the file declares their order, or none for a column of
  // numbers.
  absl::StatusOr<Strings> Finish(Strings& notes) const {
    LS_TRY(table_.CheckText(name(), table_.header_line(), column_));
    if (number_) return Strings();
    if (!first_label_) {
      return Invalid(table_.LocateHeader(column_), " has no values; ", AdviseLeavingOut());
    }
    if (!is_listed_) LS_TRY(CheckIsClearlyText());
    if (!is_listed_ && is_target_) LS_TRY(CheckNoClassIsMissing());
    if (is_target_ && labels_.size() < 2) {
      return Invalid(table_.LocateHeader(column_), " holds only ", QuoteCell(first_label_->cell),
                     "; a target needs two or more classes");
    }
    Strings labels = table_.DeclaredLabels(column_);
    for (std::string& label : labels) label = std::string(LabelOf(label));
    if (!labels.empty()) return labels;
    NoteSuspectLabels(notes);
    labels.reserve(labels_.size());
    for (const auto& [label, first] : labels_) labels.push_back(first.cell);
    std::ranges::sort(labels);
    const auto value = [](const std::string& label) { return ParseNumber(label, '.'); };
    if (std::ranges::all_of(labels, [&](const auto& x) { return value(x).has_value(); })) {
      std::ranges::stable_sort(labels, {}, value);
    }
    return labels;
  }

 private:
  struct Example {
    int64_t line;
    std::string cell;
  };

  std::string AdviseLeavingOut() const {
    if (is_target_) return "name another target";
    if (!table_.source().csv.features.empty()) return "remove it from 'features'";
    return absl::StrCat("leave it out with exclude: [", QuoteCell(name()), "]");
  }

  // A label keeps the file's spelling. If the file has several Unicode forms of it, it gets NFC.
  absl::Status AddLabel(std::string_view label, int64_t line) {
    if (is_target_ && label.empty()) return absl::OkStatus();
    std::string composed = ToNfc(label);
    if (const auto known = labels_.find(composed); known != labels_.end()) {
      if (known->second.cell != label) known->second.cell = std::move(composed);
      return absl::OkStatus();
    }
    LS_TRY(table_.CheckText(label, line, column_));
    const Example example = {line, std::string(label)};
    labels_.emplace(std::move(composed), example);
    if (!IsMissing(label)) {
      if (!first_label_) first_label_ = example;
      if (!text_ && !IsNumber(label)) text_ = example;
      has_words_ |= !StartsLikeNumber(label) || IsAddress(label);
    }
    if (!is_listed_ && !is_target_ && labels_.size() > kMaxUnlistedCategories) {
      return has_words_ ? TooVaried() : NotPlainNumber();
    }
    if (labels_.size() <= kMaxLabels) return absl::OkStatus();
    return Invalid(table_.LocateHeader(column_), " has more than the limit of ",
                   Plural(kMaxLabels, "different value"), "; group them into fewer");
  }

  absl::Status TooVaried() const {
    return Invalid(table_.LocateHeader(column_), " has ", Plural(labels_.size(), "different text"),
                   " in ", Plural(rows_, "row"), ", such as ", QuoteCell(first_label_->cell),
                   "; name it as 'id', list it under 'categorical', or ", AdviseLeavingOut(),
                   ". To learn from its words, name it as 'text'");
  }

  // The error for a column whose cells all start as numbers do, and are none.
  absl::Status NotPlainNumber() const {
    const std::string& cell = first_label_->cell;
    const std::string found =
        absl::StrCat(table_.Locate(first_label_->line, column_), " holds ", QuoteCell(cell));
    if (IsDateOrTime(cell)) {
      return Invalid(found, ", which is a date or a time, and a model takes numbers; ",
                     AdviseLeavingOut(), ", or replace it with numbers such as the year and the ",
                     "month. If there are few, you can list the column under 'categorical'");
    }
    const std::vector<std::string_view> parts = absl::StrSplit(cell, ' ', absl::SkipEmpty());
    return Invalid(found, ", which is not a plain number; ",
                   table_.decimal_mark() && std::ranges::count_if(parts, IsNumber) > 1
                       ? "if spaces set off the cells, set separator: space. Otherwise "
                       : "remove units and signs, ",
                   "list the column under 'categorical', or ", AdviseLeavingOut());
  }

  absl::Status CheckIsClearlyText() const {
    if (!has_words_) return NotPlainNumber();
    const bool is_varied = rows_ >= kFewestRowsJudged && 2 * std::ssize(labels_) > rows_;
    return is_varied && !is_target_ ? TooVaried() : absl::OkStatus();
  }

  absl::Status CheckNoClassIsMissing() const {
    for (const auto& [label, first] : labels_) {
      if (!IsMissing(label) || IsUsualClass(label)) continue;
      return Invalid(table_.Locate(first.line, column_), " holds ", QuoteCell(label),
                     "; fill it in or, to leave such rows out, set missing_target: drop. If it is ",
                     "a class, set categorical: [", QuoteCell(name()), "]");
    }
    return absl::OkStatus();
  }

  // Notes the first label that looks like a misspelling or a missing value. It is not refused,
  // because the user may mean it.
  void NoteSuspectLabels(Strings& notes) const {
    std::map<std::string, std::string_view> spellings;
    for (const auto& [label, first] : labels_) {
      const auto [other, is_new] =
          spellings.emplace(LooseName(label.substr(0, label.find_last_not_of('.') + 1)), label);
      const bool is_gap = is_target_ && !is_listed_ && IsMissing(label);
      if (is_new && !is_gap) continue;
      notes.push_back(absl::StrCat(
          table_.Locate(first.line, column_), " holds ", QuoteCell(label), ", which counts as ",
          is_gap ? "a class; to leave such rows out, set missing_target: drop"
                 : absl::StrCat("different from ", QuoteCell(other->second), " on ",
                                table_.places().Name(labels_.find(other->second)->second.line))));
      return;
    }
  }

  const Table& table_;
  size_t column_;
  bool is_target_;
  bool is_listed_;
  int64_t rows_ = 0;
  std::optional<Example> number_;
  std::optional<Example> text_;         // The first label that is no number.
  std::optional<Example> first_label_;  // Neither this nor `text_` is a word for a missing value.
  bool has_words_ = false;
  std::map<std::string, Example, std::less<>> labels_;  // By NFC, each with its first line.
};

// Notes what a job that lists no features may not expect of "all other columns".
void NoteOtherColumns(const Table& table, const std::vector<UsedColumn>& used, Strings& notes) {
  std::vector<size_t> unnamed;
  const Strings& targets = table.source().csv.target;
  for (size_t column = 0; column < table.names().size(); ++column) {
    const std::string& name = table.names()[column];
    const bool is_asked_for =
        !name.empty() && (name == table.source().csv.id || std::ranges::count(targets, name) > 0);
    if (table.IsIndex(column) && !is_asked_for) unnamed.push_back(column);
  }
  if (!unnamed.empty()) {
    const std::string& name = table.names()[unnamed.front()];
    notes.push_back(absl::StrCat(
        table.path(), ": column ", unnamed.front() + 1,
        IsIndexName(name) ? " has no name" : ", " + QuoteCell(name) + ", is pandas' index",
        ", and is left out",
        unnamed.size() > 1 ? absl::StrCat(", like ", unnamed.size() - 1, " more") : ""));
  }
  for (const UsedColumn& column : used) {
    const std::string& name = table.names()[column.index];
    if (column.is_target || LooseName(name) != "id") continue;
    notes.push_back(table.LocateHeader(column.index) +
                    " is used as a feature; if it only names the rows, set id: " + name);
  }
}

}  // namespace

absl::StatusOr<DataRecord> SurveyTable(const Table& table, Strings& notes) {
  const CsvOptions& options = table.source().csv;
  LS_TRY_ASSIGN(const std::vector<UsedColumn> used, FindUsedColumns(table, /*record=*/nullptr));
  if (options.features.empty() && options.text.empty()) NoteOtherColumns(table, used, notes);
  std::vector<ColumnSurvey> surveys;
  surveys.reserve(used.size());
  for (const UsedColumn& column : used) surveys.emplace_back(table, column);
  const std::span targets = std::span(surveys).last(options.target.size());
  bool has_samples = false;
  LS_TRY(table.ForEachRow([&](const CsvRow& row) {
    const auto is_missing = [&](const ColumnSurvey& target) { return target.IsMissingIn(row); };
    if (options.drops_missing_targets && std::ranges::any_of(targets, is_missing)) {
      return absl::OkStatus();
    }
    has_samples = true;
    for (ColumnSurvey& survey : surveys) LS_TRY(survey.Add(row));
    return absl::OkStatus();
  }));
  if (!has_samples) return Invalid(table.path(), ": no row has a target; name another target");

  DataRecord record = {.format = table.source().format};
  if (!table.has_header()) record.headerless_columns = table.names();
  if (const auto decimal = table.decimal_mark(); decimal && !decimal->evidence.empty())
    record.decimal = std::string(1, decimal->mark);
  LS_TRY_ASSIGN(const std::vector<size_t> texts, table.FindAll(options.text));
  for (const size_t column : texts) record.text_columns.push_back(table.names()[column]);
  for (const ColumnSurvey& survey : surveys) {
    LS_TRY_ASSIGN(Strings labels, survey.Finish(notes));
    if (!survey.is_target()) {
      record.features.push_back({survey.name(), std::move(labels)});
      continue;
    }
    if (!labels.empty() && options.target.size() > 1) {
      return Invalid(table.path(), ": the target ", QuoteCell(survey.name()),
                     " holds classes, so it must ",
                     "be the only one; several targets must all be numbers");
    }
    record.target_columns.push_back(survey.name());
    record.class_names = std::move(labels);
  }
  return record;
}

}  // namespace lockstep
