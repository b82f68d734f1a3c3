#include "core/data/formats/csv/values.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include "absl/strings/match.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/columns.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {
namespace {

char OtherMark(char mark) { return mark == '.' ? ',' : '.'; }
const char* NameOfMark(char mark) { return mark == '.' ? "point" : "comma"; }

// A column that is read, and what has been found in it.
struct Field {
  size_t column;
  bool is_target;
  const Strings& labels;                             // Empty for numbers.
  std::unordered_map<std::string, int64_t> indices;  // By the key that KeyOf gives.
  int64_t unseen = 0;  // The number of cells that hold none of the labels.
  std::string first_unseen;
};

class ValueReader {
 public:
  ValueReader(const Table& table, const DataRecord& record, bool has_means, Strings& notes)
      : table_(table),
        options_(table.source().csv),
        record_(record),
        is_for_prediction_(!table.source().has_targets),
        has_means_(has_means),
        decimal_(table.decimal_mark()),
        mark_(decimal_ ? decimal_->mark : '.'),
        notes_(notes) {}

  void AddField(const UsedColumn& column) {
    const Strings& labels =
        column.is_target ? record_.class_names : record_.features[fields_.size()].categories;
    Field& field = fields_.emplace_back(column.index, column.is_target, labels);
    for (int64_t i = 0; i < std::ssize(labels); ++i) field.indices.emplace(KeyOf(labels[i]), i);
  }

  absl::Status WriteRows(ByteSink write) {
    std::vector<double> values;
    int64_t empty_row_line = 0;
    LS_TRY(table_.ForEachRow(
        [&](const CsvRow& row) {
          if (options_.drops_missing_targets && DropIfTargetIsMissing(row)) return absl::OkStatus();
          values = {static_cast<double>(row.line)};
          for (Field& field : fields_) {
            LS_TRY_ASSIGN(values.emplace_back(), Read(field, row.cells[field.column], row.line));
          }
          return write(BytesOf(std::span(values)));
        },
        &empty_row_line));
    if (values.empty()) return Invalid(table_.path(), ": no row has a target; fill them in");
    if (dropped_ > 0) {
      notes_.push_back(absl::StrCat(table_.places().Locate(first_dropped_line_), ": ",
                                    Plural(dropped_, "row"), " with no target (",
                                    absl::StrJoin(dropped_targets_, ", "),
                                    ") left out, from this one on"));
    }
    if (empty_row_line > 0 && is_for_prediction_) {
      notes_.push_back(absl::StrCat(
          table_.places().Locate(empty_row_line),
          ": the row has no values, so it gets no prediction, and later rows move up"));
    }
    for (const Field& field : fields_) {
      if (field.unseen == 0) continue;
      notes_.push_back(absl::StrCat(field.first_unseen, ", unlike any row of the training data; ",
                                    Plural(field.unseen, "row"), " will have no category there"));
    }
    return absl::OkStatus();
  }

 private:
  static constexpr const char* kAdviseDropping =
      "; fill it in or, to leave such rows out, set missing_target: drop";

  std::string KeyOf(std::string_view label) const {
    return record_.unifies_accents ? ToNfc(label) : std::string(label);
  }

  bool DropIfTargetIsMissing(const CsvRow& row) {
    for (const Field& field : std::span(fields_).subspan(record_.features.size())) {
      const std::string_view cell = row.cells[field.column];
      if (!IsMissing(cell) || field.indices.contains(KeyOf(cell))) continue;
      if (dropped_++ == 0) first_dropped_line_ = row.line;
      dropped_targets_.insert(cell.empty() ? "empty" : QuoteCell(cell));
      return true;
    }
    return false;
  }

  std::string Describe(const Field& field, std::string_view cell, int64_t line) const {
    return table_.Locate(line, field.column) +
           (cell.empty() ? " is empty" : " holds " + QuoteCell(cell));
  }

  absl::StatusOr<double> Read(Field& field, std::string_view cell, int64_t line) {
    if (!field.labels.empty()) return ReadLabel(field, cell, line);
    if (!decimal_ && absl::StrContains(cell, ',')) {
      return Invalid(
          Describe(field, cell, line),
          ", which is text; save it as a number, or list the column under 'categorical'");
    }
    const std::optional<double> number = ParseNumber(cell, mark_);
    if (number && decimal_ && decimal_->evidence.empty())
      LS_TRY(CheckIsUnambiguous(field, cell, line));
    if (number) return *number;
    if (IsMissing(cell)) {
      if (field.is_target) return Invalid(Describe(field, cell, line), kAdviseDropping);
      if (options_.fills_missing && has_means_) return NAN;
      return Invalid(Describe(field, cell, line),
                     options_.fills_missing ? ", and the run saved no mean to put there" : "",
                     "; fill it in, remove the row, or train ",
                     options_.fills_missing || is_for_prediction_ ? "a new run " : "",
                     "with missing: mean");
    }
    if (decimal_ && ParseNumber(cell, OtherMark(mark_))) {
      return Invalid(Describe(field, cell, line), ", but ", decimal_->evidence, " has a decimal ",
                     NameOfMark(mark_), "; write all numbers one way");
    }
    return Invalid(Describe(field, cell, line), ", which is not a plain number; correct it",
                   table_.AdviseOnFirstRow(line));
  }

  // For a file in which no number shows the decimal mark, so that 1,234 could be read either way.
  absl::Status CheckIsUnambiguous(const Field& field, std::string_view cell, int64_t line) {
    const bool is_in_doubt = !record_.decimal.empty() && record_.decimal.front() != mark_;
    if (cell.find(OtherMark(mark_)) != std::string_view::npos ||
        (is_in_doubt && cell.find(mark_) != std::string_view::npos)) {
      return Invalid(Describe(field, cell, line), ", which may have decimals or thousands; ",
                     AdviseKey(table_.source(), "decimal", "point"),
                     ", or comma in place of point");
    }
    if (mark_ == ',' && cell.find(',') != std::string_view::npos &&
        !std::exchange(has_noted_comma_, true)) {
      notes_.push_back(Describe(field, cell, line) +
                       ", which is read with a decimal comma; for thousands " +
                       AdviseKey(table_.source(), "decimal", "point"));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<double> ReadLabel(Field& field, std::string_view cell, int64_t line) {
    const auto found = field.indices.find(KeyOf(LabelOf(cell)));
    if (found != field.indices.end()) return found->second;
    LS_TRY(table_.CheckText(cell, line, field.column));
    if (field.is_target && IsMissing(cell)) {
      return Invalid(Describe(field, cell, line), kAdviseDropping);
    }
    if (field.is_target) {
      return Invalid(Describe(field, cell, line), ", which is not a class of the training data; ",
                     Suggest(cell.substr(0, 200), field.labels), table_.AdviseOnFirstRow(line));
    }
    if (field.unseen++ == 0) field.first_unseen = Describe(field, cell, line);
    return -1;
  }

  const Table& table_;
  const CsvOptions& options_;
  const DataRecord& record_;
  const bool is_for_prediction_;
  const bool has_means_;
  const std::optional<Table::DecimalMark> decimal_;
  const char mark_;
  Strings& notes_;
  std::vector<Field> fields_;
  bool has_noted_comma_ = false;
  int64_t dropped_ = 0;  // The number of rows that were left out for lack of a target.
  int64_t first_dropped_line_ = 0;
  std::set<std::string> dropped_targets_;  // What stood in their targets' place.
};

}  // namespace

absl::Status WriteTableValues(const Table& table, const DataRecord& record, bool has_means,
                              Strings& notes, ByteSink write) {
  LS_TRY_ASSIGN(const std::vector<UsedColumn> columns, FindUsedColumns(table, &record));
  ValueReader reader(table, record, has_means, notes);
  for (const UsedColumn& column : columns) reader.AddField(column);
  return reader.WriteRows(write);
}

absl::Status WriteTableIds(const Table& table, ByteSink write) {
  LS_TRY_ASSIGN(const size_t column, table.Find(table.source().csv.id, /*is_read=*/true));
  return table.ForEachRow([&](const CsvRow& row) { return write(row.cells[column]); });
}

}  // namespace lockstep
