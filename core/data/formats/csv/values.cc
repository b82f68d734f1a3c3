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

struct Field {
  size_t column;
  bool is_target;
  const Strings& labels;  // Empty for numbers.
  std::unordered_map<std::string_view, int64_t> indices;
  int64_t unseen = 0;  // Cells with none of the labels.
  std::string first_unseen;
};

class ValueReader {
 public:
  ValueReader(const CsvTable& table, const DataSource& source, std::string trained_mark,
              Strings& notes)
      : table_(table),
        options_(source.csv),
        numbers_rows_(!source.has_targets),
        trained_mark_(std::move(trained_mark)),
        notes_(notes) {}

  std::string ShownMark() {
    ChooseDecimalMark();
    return reason_for_mark_.empty() ? "" : std::string(1, mark_);
  }

  void AddField(size_t column, bool is_target, const Strings& labels) {
    Field& field = fields_.emplace_back(column, is_target, labels);
    for (int64_t i = 0; i < std::ssize(labels); ++i) field.indices.emplace(labels[i], i);
  }

  absl::Status WriteRows(ByteSink write) {
    ChooseDecimalMark();
    std::vector<double> values;
    int64_t empty_row = 0;
    LS_TRY(table_.ForEachRow(
        [&](const CsvRow& row) {
          values = {static_cast<double>(row.line)};
          for (Field& field : fields_) {
            LS_TRY_ASSIGN(values.emplace_back(), Read(field, row.cells[field.column], row.line));
          }
          return write(BytesOf(std::span(values)));
        },
        &empty_row));
    if (empty_row > 0 && numbers_rows_) {
      notes_.push_back(absl::StrCat(
          table_.path(), ":", empty_row,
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
  // The first number that can be read in only one way decides for the whole file.
  void ChooseDecimalMark() {
    if (options_.decimal != CsvOptions::Decimal::kAuto) {
      mark_ = options_.decimal == CsvOptions::Decimal::kPoint ? '.' : ',';
      reason_for_mark_ = "the job";
      return;
    }
    mark_ = table_.separator() == ';' ? ',' : '.';
    const auto look = [&](const CsvRow& row) {
      for (const Field& field : fields_) {
        const std::string_view cell = row.cells[field.column];
        if (!field.labels.empty() || cell.find_first_of(".,") == std::string_view::npos) continue;
        const bool takes_point = ParseNumber(cell, '.').has_value();
        if (takes_point == ParseNumber(cell, ',').has_value()) continue;
        mark_ = takes_point ? '.' : ',';
        reason_for_mark_ = absl::StrCat(QuoteCell(cell), " on line ", row.line);
        return absl::CancelledError();
      }
      return absl::OkStatus();
    };
    table_.ForEachRow(look).IgnoreError();  // The next pass meets a real error again.
  }

  std::string Describe(const Field& field, std::string_view cell, int64_t line) const {
    return table_.Locate(line, field.column) +
           (cell.empty() ? " is empty" : " holds " + QuoteCell(cell));
  }

  absl::StatusOr<double> Read(Field& field, std::string_view cell, int64_t line) {
    if (!field.labels.empty()) return ReadLabel(field, cell, line);
    const std::optional<double> number = ParseNumber(cell, mark_);
    if (number && reason_for_mark_.empty()) LS_TRY(CheckIsUnambiguous(field, cell, line));
    if (number) return *number;
    if (IsMissing(cell)) {
      if (options_.fills_missing && !field.is_target) return NAN;
      return Invalid(Describe(field, cell, line), "; fill it in or remove the row",
                     field.is_target ? "" : ", or train with missing: mean");
    }
    if (ParseNumber(cell, OtherMark(mark_))) {
      return Invalid(Describe(field, cell, line), ", but ", reason_for_mark_, " has a decimal ",
                     NameOfMark(mark_), "; write all numbers one way");
    }
    return Invalid(Describe(field, cell, line), ", which is not a plain number; correct it");
  }

  // No number has shown the mark, so one such as 1,234 has only the separator to go by.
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
  const bool numbers_rows_;
  const std::string trained_mark_;
  Strings& notes_;
  std::vector<Field> fields_;
  char mark_ = '.';
  std::string reason_for_mark_;  // Empty if it is a guess.
  bool has_noted_comma_ = false;
};

Strings NeededColumns(const DataSource& source, const DataRecord& record) {
  Strings names = record.FeatureNames();
  if (source.has_targets) {
    names.insert(names.end(), record.target_columns.begin(), record.target_columns.end());
  }
  return names;
}

absl::Status WithReader(std::string_view text, const DataSource& source, const DataRecord& record,
                        Strings& notes, absl::FunctionRef<absl::Status(ValueReader&)> use) {
  const Strings names = NeededColumns(source, record);
  LS_TRY_ASSIGN(const CsvTable table, CsvTable::Open(text, source.path, names));
  LS_TRY_ASSIGN(const std::vector<size_t> columns, table.FindAll(names));
  ValueReader reader(table, source, record.decimal, notes);
  for (size_t i = 0; i < columns.size(); ++i) {
    const bool is_target = i >= record.features.size();
    reader.AddField(columns[i], is_target,
                    is_target ? record.class_names : record.features[i].categories);
  }
  return use(reader);
}

}  // namespace

absl::Status WriteCsvValues(std::string_view text, const DataSource& source,
                            const DataRecord& record, Strings& notes, ByteSink write) {
  return WithReader(text, source, record, notes,
                    [&](ValueReader& reader) { return reader.WriteRows(write); });
}

absl::StatusOr<std::string> FindDecimalMark(std::string_view text, const DataSource& source,
                                            const DataRecord& record) {
  Strings notes;
  std::string mark;
  LS_TRY(WithReader(text, source, record, notes, [&](ValueReader& reader) {
    mark = reader.ShownMark();
    return absl::OkStatus();
  }));
  return mark;
}

absl::Status WriteCsvIds(std::string_view text, const DataSource& source, const DataRecord& record,
                         ByteSink write) {
  LS_TRY_ASSIGN(const CsvTable table,
                CsvTable::Open(text, source.path, NeededColumns(source, record)));
  LS_TRY_ASSIGN(const size_t column, table.Find(source.csv.id));
  return table.ForEachRow([&](const CsvRow& row) { return write(row.cells[column]); });
}

}  // namespace lockstep
