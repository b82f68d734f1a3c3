#include "core/data/formats/csv/values.h"

#include <cmath>
#include <unordered_map>

#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/table.h"

namespace lockstep {
namespace {

char OtherMark(char mark) { return mark == '.' ? ',' : '.'; }
const char* NameOfMark(char mark) { return mark == '.' ? "point" : "comma"; }

// A column that is read, and what has been found in it.
struct Field {
  size_t column;
  bool is_target;
  const Strings& labels;  // Empty for numbers.
  std::unordered_map<std::string_view, int64_t> indices;
  int64_t unseen = 0;  // The number of cells that hold none of the labels.
  std::string first_unseen;
};

class ValueReader {
 public:
  ValueReader(const CsvTable& table, const DataSource& source, std::string trained_mark,
              Strings& notes)
      : table_(table),
        options_(source.csv),
        is_for_prediction_(!source.has_targets),
        mark_(table.dialect().decimal_mark),
        trained_mark_(std::move(trained_mark)),
        notes_(notes) {}

  void AddField(size_t column, bool is_target, const Strings& labels) {
    Field& field = fields_.emplace_back(column, is_target, labels);
    for (int64_t i = 0; i < std::ssize(labels); ++i) field.indices.emplace(labels[i], i);
  }

  absl::Status WriteRows(ByteSink write) {
    std::vector<double> values;
    int64_t empty_row_line = 0;
    LS_TRY(table_.ForEachRow(
        [&](const CsvRow& row) {
          values = {static_cast<double>(row.line)};
          for (Field& field : fields_) {
            LS_TRY_ASSIGN(values.emplace_back(), Read(field, row.cells[field.column], row.line));
          }
          return write(BytesOf(std::span(values)));
        },
        &empty_row_line));
    if (empty_row_line > 0 && is_for_prediction_) {
      notes_.push_back(absl::StrCat(
          table_.path(), ":", empty_row_line,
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
  std::string Describe(const Field& field, std::string_view cell, int64_t line) const {
    return table_.Locate(line, field.column) +
           (cell.empty() ? " is empty" : " holds " + QuoteCell(cell));
  }

  absl::StatusOr<double> Read(Field& field, std::string_view cell, int64_t line) {
    if (!field.labels.empty()) return ReadLabel(field, cell, line);
    const std::string& evidence = table_.dialect().decimal_evidence;
    const std::optional<double> number = ParseNumber(cell, mark_);
    if (number && evidence.empty()) LS_TRY(CheckIsUnambiguous(field, cell, line));
    if (number) return *number;
    if (IsMissing(cell)) {
      if (options_.fills_missing && !field.is_target) return NAN;
      return Invalid(Describe(field, cell, line), "; fill it in or remove the row",
                     field.is_target ? "" : ", or train with missing: mean");
    }
    if (ParseNumber(cell, OtherMark(mark_))) {
      return Invalid(Describe(field, cell, line), ", but ", evidence, " has a decimal ",
                     NameOfMark(mark_), "; write all numbers one way");
    }
    return Invalid(Describe(field, cell, line), ", which is not a plain number; correct it");
  }

  // For a file in which no number shows the decimal mark, so that 1,234 could be read either way.
  absl::Status CheckIsUnambiguous(const Field& field, std::string_view cell, int64_t line) {
    const bool is_in_doubt = !trained_mark_.empty() && trained_mark_.front() != mark_;
    if (cell.find(OtherMark(mark_)) != std::string_view::npos ||
        (is_in_doubt && cell.find(mark_) != std::string_view::npos)) {
      return Invalid(Describe(field, cell, line), ", which may have decimals or thousands; set ",
                     "decimal: point or decimal: comma");
    }
    if (mark_ == ',' && cell.find(',') != std::string_view::npos &&
        !std::exchange(has_noted_comma_, true)) {
      notes_.push_back(Describe(field, cell, line) +
                       ", which is read with a decimal comma; for thousands set decimal: point");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<double> ReadLabel(Field& field, std::string_view cell, int64_t line) {
    const auto found = field.indices.find(LabelOf(cell));
    if (found != field.indices.end()) return found->second;
    LS_TRY(table_.CheckText(cell, line, field.column));
    if (field.is_target && cell.empty()) {
      return Invalid(Describe(field, cell, line), "; fill it in or remove the row");
    }
    if (field.is_target) {
      return Invalid(Describe(field, cell, line), ", which is not a class of the training data; ",
                     Suggest(cell.substr(0, 200), field.labels));
    }
    if (field.unseen++ == 0) field.first_unseen = Describe(field, cell, line);
    return -1;
  }

  const CsvTable& table_;
  const CsvOptions& options_;
  const bool is_for_prediction_;
  const char mark_;
  const std::string trained_mark_;  // Empty if no number of the training file showed it.
  Strings& notes_;
  std::vector<Field> fields_;
  bool has_noted_comma_ = false;
};

}  // namespace

WantedColumns ColumnsToRead(const DataSource& source, const DataRecord& record) {
  WantedColumns wanted;
  const auto add = [&](const std::string& name, const Strings& labels) {
    wanted.names.push_back(name);
    if (labels.empty()) wanted.numeric.push_back(name);
  };
  for (const Feature& feature : record.features) add(feature.name, feature.categories);
  if (source.has_targets) {
    for (const std::string& name : record.target_columns) add(name, record.class_names);
  }
  return wanted;
}

absl::Status WriteCsvValues(std::string_view text, const DataSource& source,
                            const DataRecord& record, Strings& notes, ByteSink write) {
  const WantedColumns wanted = ColumnsToRead(source, record);
  LS_TRY_ASSIGN(CsvDialect dialect, InferCsvDialect(text, source, wanted));
  const CsvTable table(text, source.path, std::move(dialect));
  LS_TRY_ASSIGN(const std::vector<size_t> columns, table.FindAll(wanted.names));
  ValueReader reader(table, source, record.decimal, notes);
  for (size_t i = 0; i < columns.size(); ++i) {
    const bool is_target = i >= record.features.size();
    reader.AddField(columns[i], is_target,
                    is_target ? record.class_names : record.features[i].categories);
  }
  return reader.WriteRows(write);
}

absl::Status WriteCsvIds(std::string_view text, const DataSource& source, const DataRecord& record,
                         ByteSink write) {
  // No numbers are read here, so the decimal mark need not be searched for.
  const WantedColumns wanted = {.names = ColumnsToRead(source, record).names};
  LS_TRY_ASSIGN(CsvDialect dialect, InferCsvDialect(text, source, wanted));
  const CsvTable table(text, source.path, std::move(dialect));
  LS_TRY_ASSIGN(const size_t column, table.Find(source.csv.id));
  return table.ForEachRow([&](const CsvRow& row) { return write(row.cells[column]); });
}

}  // namespace lockstep
