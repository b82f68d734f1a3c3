// The formats csv, jsonl and parquet. A file is parsed once per machine, into a derived table of
// float64.

#include "core/data/formats/csv/csv.h"

#include <algorithm>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/lazy_table.h"
#include "core/data/formats/csv/survey.h"
#include "core/data/formats/csv/texts.h"
#include "core/data/formats/csv/values.h"
#include "core/data/formats/string_list.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

// Neighbouring cells of the table's rows, with each category spread out into zeros and a one.
class TableColumn : public StoredColumn {
 public:
  TableColumn(const std::string& path, RowPlaces places, Shape shape, ValueRows table,
              int64_t first_cell, std::vector<Feature> features)
      : StoredColumn(path, std::move(shape)),
        places_(std::move(places)),
        table_(std::move(table)),
        first_cell_(first_cell),
        features_(std::move(features)) {
    for (const Feature& feature : features_) starts_.push_back(starts_.back() + feature.width());
  }

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    const double* cells = table_.Row(sample) + first_cell_;
    WithType(dtype, out, [&]<typename T>(T* values) {
      std::fill_n(values, elements.size(), 0);
      for (size_t i = FeatureAt(elements.begin); starts_[i] < elements.end; ++i) {
        if (features_[i].categories.empty()) {
          values[starts_[i] - elements.begin] = static_cast<T>(cells[i]);
        } else if (const int64_t hot = starts_[i] + static_cast<int64_t>(cells[i]);
                   cells[i] >= 0 && hot >= elements.begin && hot < elements.end) {
          values[hot - elements.begin] = 1;
        }
      }
    });
    return absl::OkStatus();
  }

  std::string Locate(int64_t sample, int64_t element) const override {
    return absl::StrCat(places_.Locate(table_.LineOf(sample)), ": column ",
                        QuoteCell(features_[FeatureAt(element)].name));
  }

 private:
  size_t FeatureAt(int64_t element) const {
    return std::ranges::upper_bound(starts_, element) - starts_.begin() - 1;
  }

  RowPlaces places_;
  ValueRows table_;
  int64_t first_cell_;
  std::vector<Feature> features_;
  Ints starts_ = {0};  // Each feature's first element, then the end.
};

// A target column of numbers, which a classifier takes for class numbers.
class NumberTargets : public TableColumn {
 public:
  NumberTargets(const std::string& path, RowPlaces places, const ValueRows& table, int64_t cell,
                const std::string& name)
      : TableColumn(path, std::move(places), {table.rows()}, table, cell, {{name}}), name_(name) {}

  absl::Status CheckSample(int64_t sample, const ValueRule& rule) const override {
    absl::Status checked = TableColumn::CheckSample(sample, rule);
    if (checked.ok() || rule.has_no_upper_limit()) return checked;
    return Invalid(checked.message(), ". If the numbers are names of classes, such as 1 and 2, ",
                   "set categorical: [", QuoteCell(name_), "]");
  }

 private:
  std::string name_;
};

// Numbers the classes as the published model's head does, if it has just these.
void FollowPublishedLabels(const Strings& published, Strings& classes) {
  std::unordered_map<std::string, std::string> by_loose_name;
  for (const std::string& name : classes) by_loose_name.emplace(LooseName(name), name);
  Strings ordered;
  for (const std::string& label : published) {
    const auto found = by_loose_name.extract(LooseName(label));
    if (!found) return;
    ordered.push_back(found.mapped());
  }
  if (ordered.size() == classes.size()) classes = std::move(ordered);
}

absl::Status LearnColumns(const FormatContext& context, LazyTable& lazy) {
  const auto write_record = [&](ByteSink write) {
    LS_TRY_ASSIGN(const Table* table, lazy.Get());
    LS_TRY_ASSIGN(DataRecord found, SurveyTable(*table, context.notes));
    FollowPublishedLabels(context.spec.label_names, found.class_names);
    return write(FormatDataRecord(found));
  };
  LS_TRY_ASSIGN(const auto file,
                context.files.Derive("columns " + context.cache_key, write_record));
  LS_TRY_ASSIGN(DataRecord learned, ParseDataRecord(file->bytes()));
  learned.tokenizer = std::move(context.record.tokenizer);
  context.record = std::move(learned);
  return absl::OkStatus();
}

// A file is read by the record's columns unless the record is learned from it. A job that names
// other columns is refused, because they would be ignored.
absl::Status CheckColumnsMatchRecord(const DataSource& source, const DataRecord& record) {
  const auto check = [&](const char* key, const Strings& asked, const Strings& known) {
    if (asked.empty() || std::ranges::equal(asked, known, {}, LooseName, LooseName))
      return absl::OkStatus();
    return At(source.origin,
              Invalid(key, " is ", absl::StrJoin(asked, ", "), ", but the model is trained with ",
                      absl::StrJoin(known, ", "), "; name those, or rename the file's columns"));
  };
  LS_TRY(check("target", source.csv.target, record.target_columns));
  if (source.csv.text.empty() != record.text_columns.empty()) {
    return At(source.origin, Invalid("the model is trained on ",
                                     record.text_columns.empty()
                                         ? "features; remove 'text'"
                                         : "text; set text: " + record.text_columns.front()));
  }
  LS_TRY(check("text", source.csv.text, record.text_columns));
  LS_TRY(check("features", source.csv.features, record.FeatureNames()));

  std::unordered_map<std::string, bool> holds_labels;
  for (const Feature& feature : record.features) {
    holds_labels[LooseName(feature.name)] |= !feature.categories.empty();
  }
  for (const std::string& name : record.target_columns) {
    holds_labels[LooseName(name)] |= !record.class_names.empty();
  }
  const auto refuse = [&](const std::string& name, const char* key, const char* use) {
    return At(source.origin,
              Invalid(QuoteCell(name), " is under '", key, "', but the model is trained ", use,
                      "; remove it there, or train a new model"));
  };
  for (const std::string& name : source.csv.categorical) {
    const auto found = holds_labels.find(LooseName(name));
    if (found != holds_labels.end() && !found->second) {
      return refuse(name, "categorical", "on its numbers");
    }
  }
  for (const std::string& name : source.csv.exclude) {
    if (holds_labels.contains(LooseName(name))) return refuse(name, "exclude", "with it");
  }
  return absl::OkStatus();
}

absl::Status AttachIds(const FormatContext& context, LazyTable& lazy, Dataset& dataset) {
  const DataSource& source = context.source;
  auto ids = StringList::Derive(context.cache_key, context.files, [&](ByteSink write) {
    LS_TRY_ASSIGN(const Table* table, lazy.Get());
    return WriteTableIds(*table, write);
  });
  if (absl::IsNotFound(ids.status())) {
    context.notes.push_back(absl::StrCat(source.path, " has no column ", QuoteCell(source.csv.id),
                                         ", so its rows are numbered from 0"));
    return absl::OkStatus();
  }
  LS_TRY(ids.status());
  dataset.ids = [list = *std::move(ids)](int64_t sample) { return list[sample]; };
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Dataset> OpenTable(const FormatContext& context) {
  const DataSource& source = context.source;
  const DataRecord& record = context.record;
  if (context.fits_schema && context.spec.needs_targets && source.csv.target.empty())
    return At(source.origin, Invalid("no column is the target; set 'target'"));
  LS_TRY_ASSIGN(LazyTable lazy, LazyTable::Open(context));
  LS_TRY(context.fits_schema ? LearnColumns(context, lazy)
                             : CheckColumnsMatchRecord(source, record));

  const int64_t first_target = 1 + std::ssize(record.features);
  const int64_t target_count = source.has_targets ? std::ssize(record.target_columns) : 0;
  ValueRows table = {.width = first_target + target_count};
  const auto write_values = [&](ByteSink write) {
    LS_TRY_ASSIGN(const Table* text, lazy.Get());
    // The means are measured once the file that the record is learned from has been read.
    const bool has_means = context.fits_schema || !record.fill.empty();
    return WriteTableValues(*text, record, has_means, context.notes, write);
  };
  LS_TRY_ASSIGN(table.file, context.files.Derive("values " + context.cache_key, write_values));
  Dataset dataset;
  if (record.text_columns.empty()) {
    dataset.inputs = std::make_shared<TableColumn>(
        source.path, lazy.places(), Shape{table.rows(), record.CountFeatureElements()}, table, 1,
        record.features);
  } else {
    LS_TRY_ASSIGN(dataset, OpenTexts(context, lazy, table));
  }
  if (!source.has_targets && !source.csv.id.empty()) LS_TRY(AttachIds(context, lazy, dataset));
  if (target_count == 0) return dataset;
  if (target_count == 1 && record.class_names.empty()) {
    dataset.targets = std::make_shared<NumberTargets>(source.path, lazy.places(), table,
                                                      first_target, record.target_columns[0]);
    return dataset;
  }
  std::vector<Feature> targets(target_count);
  for (int64_t i = 0; i < target_count; ++i) targets[i].name = record.target_columns[i];
  dataset.targets = std::make_shared<TableColumn>(
      source.path, lazy.places(),
      target_count == 1 ? Shape{table.rows()} : Shape{table.rows(), target_count}, table,
      first_target, std::move(targets));
  return dataset;
}

}  // namespace lockstep
