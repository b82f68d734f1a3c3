#include "core/data/formats/csv/columns.h"

#include <algorithm>

namespace lockstep {
namespace {

// Returns the columns that have a name and are not `taken`.
absl::StatusOr<std::vector<size_t>> FindOtherColumns(const Table& table,
                                                     const std::vector<size_t>& taken) {
  std::vector<bool> is_left_out(table.names().size());
  for (const size_t column : taken) is_left_out[column] = true;
  std::vector<size_t> others;
  for (size_t column = 0; column < table.names().size(); ++column) {
    if (is_left_out[column] || table.IsIndex(column)) continue;
    LS_TRY(table.Find(table.names()[column]).status());
    others.push_back(column);
  }
  if (!others.empty()) return others;
  return Invalid(table.path(), ": no column is left to be a feature",
                 table.decimal_mark() ? "; if the cells are not set off by commas, semicolons, "
                                        "tabs or bars, set 'separator'"
                                      : "; add some");
}

absl::StatusOr<std::vector<UsedColumn>> FindColumnsOfJob(const Table& table) {
  const CsvOptions& options = table.source().csv;
  LS_TRY_ASSIGN(const auto named, table.FindAll(RequiredColumns(table.source(), nullptr)));
  LS_TRY_ASSIGN(std::vector<size_t> features, table.FindAll(options.features));
  if (features.empty() && options.text.empty()) {
    LS_TRY_ASSIGN(features, FindOtherColumns(table, named));
  }
  LS_TRY_ASSIGN(const std::vector<size_t> targets, table.FindAll(options.target));
  LS_TRY_ASSIGN(const std::vector<size_t> listed, table.FindAll(options.categorical));
  std::vector<bool> is_listed(table.names().size());
  std::vector<bool> is_used(table.names().size());
  for (const size_t column : listed) is_listed[column] = true;
  std::vector<UsedColumn> used;
  for (const bool is_target : {false, true}) {
    for (const size_t column : is_target ? targets : features) {
      LS_TRY(table.CheckIsReadable(column));
      used.push_back(
          {column, is_target, is_listed[column] || !table.DeclaredLabels(column).empty()});
      is_used[column] = true;
    }
  }
  for (const size_t column : listed) {
    if (is_used[column]) continue;
    return Invalid(
        table.LocateHeader(column),
        " is under 'categorical' but is not used; remove it there, or make it a feature");
  }
  return used;
}

}  // namespace

Strings RequiredColumns(const DataSource& source, const DataRecord* record) {
  Strings names;
  const auto add = [&](const Strings& more) {
    names.insert(names.end(), more.begin(), more.end());
  };
  if (record != nullptr) {
    add(record->FeatureNames());
    if (source.has_targets) add(record->target_columns);
    add(record->text_columns);
    return names;
  }
  add(source.csv.target);
  if (!source.csv.id.empty()) add({source.csv.id});
  add(source.csv.features);
  add(source.csv.exclude);
  add(source.csv.text);
  return names;
}

absl::StatusOr<std::vector<UsedColumn>> FindUsedColumns(const Table& table,
                                                        const DataRecord* record) {
  if (record == nullptr) return FindColumnsOfJob(table);
  LS_TRY_ASSIGN(const auto columns,
                table.FindAll(RequiredColumns(table.source(), record), /*are_read=*/true));
  std::vector<UsedColumn> used;
  used.reserve(columns.size());
  for (size_t i = 0; i < columns.size() - record->text_columns.size(); ++i) {
    const bool is_target = i >= record->features.size();
    const Strings& labels = is_target ? record->class_names : record->features[i].categories;
    used.push_back({columns[i], is_target, !labels.empty()});
  }
  return used;
}

}  // namespace lockstep
