#include "core/data/formats/csv/cell_table.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/data/formats/csv/cells.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

absl::Status MalformedCells() {
  return absl::UnavailableError("the converted table is malformed; install Lockstep again");
}

struct CellColumn {
  bool is_index = false;
  Strings labels;
  std::string unreadable;
  int64_t unreadable_line = 0;
  bool is_text = false;
};

class CellTable : public Table {
 public:
  CellTable(std::string_view rows, const DataSource& source, RowPlaces places, Strings names,
            std::vector<CellColumn> columns)
      : Table(source, std::move(places), std::move(names), /*header_line=*/0),
        rows_(rows),
        columns_(std::move(columns)) {
    for (const std::string& name : source.csv.text) {
      if (const absl::StatusOr<size_t> column = Find(name); column.ok())
        columns_[*column].is_text = true;
    }
  }

  absl::Status ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use,
                          int64_t* /*empty_row_line*/) const override {
    CsvRow row;
    for (const std::string_view bytes : absl::StrSplit(rows_, kRowEnd, absl::SkipEmpty())) {
      row.cells.assign(columns_.size(), "");
      size_t part = 0;
      for (const std::string_view cell : absl::StrSplit(bytes, kCellStart)) {
        if (part == 0 ? !absl::SimpleAtoi(cell, &row.line) : part > columns_.size())
          return MalformedCells();
        if (part > 0) row.cells[part - 1] = columns_[part - 1].is_text ? cell : TrimCell(cell);
        ++part;
      }
      LS_TRY(use(row));
    }
    return absl::OkStatus();
  }

  bool IsIndex(size_t column) const override {
    return columns_[column].is_index || Table::IsIndex(column);
  }

  Strings DeclaredLabels(size_t column) const override { return columns_[column].labels; }

  absl::Status CheckIsReadable(size_t column) const override {
    const CellColumn& found = columns_[column];
    if (found.unreadable.empty()) return absl::OkStatus();
    return Invalid(Locate(found.unreadable_line, column), " holds ", found.unreadable,
                   ", and a cell must be one number or text; spread it over columns of its own",
                   source().csv.features.empty() && source().csv.text.empty()
                       ? ", or leave it out with exclude: [" + QuoteCell(names()[column]) + "]"
                       : ", or name another column");
  }

 private:
  std::string_view rows_;
  std::vector<CellColumn> columns_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Table>> OpenCellTable(std::string_view bytes,
                                                     const DataSource& source, RowPlaces places) {
  const size_t end = bytes.rfind(kRowEnd) + 1;
  Strings names;
  std::vector<CellColumn> columns;
  try {
    for (const nlohmann::json& column : nlohmann::json::parse(bytes.substr(end))) {
      names.emplace_back(TrimCell(column.at("name").get<std::string>()));
      columns.push_back({column.value("is_index", false), column.value("labels", Strings()),
                         column.value("unreadable", ""), column.value("line", int64_t{0})});
    }
  } catch (const nlohmann::json::exception&) {
    return MalformedCells();
  }
  if (end == 0 || names.empty())
    return Invalid(source.path, ": the table has no ", end == 0 ? "rows" : "columns");
  return std::make_unique<CellTable>(bytes.substr(0, end), source, std::move(places),
                                     std::move(names), std::move(columns));
}

}  // namespace lockstep
