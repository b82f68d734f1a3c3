#include "core/data/open/saved_record.h"

#include <fcntl.h>

#include <algorithm>
#include <set>

#include "core/base/text.h"
#include "core/data/format_names.h"
#include "core/data/formats/csv/cells.h"

namespace lockstep {
namespace {

constexpr std::string_view kSavedRecordKey = "saved record";
constexpr std::string_view kRefitAdvice =
    "to use the weights for another task, set data.refit: true";

bool HasLearnedAnything(const DataRecord& record) {
  return !record.class_names.empty() || !record.features.empty() || record.normalization ||
         !record.text_columns.empty() || record.images.has_binary_masks ||
         record.target_normalization;
}

absl::StatusOr<DataRecord> ReadSavedRecord(const DataSpec& spec, bool trains,
                                           absl::FunctionRef<void(DataRecord&)> complete) {
  if (spec.record.empty()) return DataRecord();
  LS_TRY_ASSIGN(const auto file, MapForReading(spec.record));
  LS_TRY_ASSIGN(DataRecord saved, At(spec.record, ParseDataRecord(file->bytes())));
  // A run that is resumed is about to record the samples that it has had all along.
  if (spec.resumes && saved.history.runs.empty()) saved.history.is_complete = true;
  if (!saved.history.is_complete && saved.history.runs.empty()) complete(saved);
  if (trains && !spec.resumes) saved.images.ReadAllFiles();

  const std::string& format = spec.train.format;
  if (IsArrayFormat(saved.format) && IsArrayFormat(format)) saved.format = format;
  if (IsTableFormat(saved.format) && IsTableFormat(format)) saved.format = format;
  if (saved.format == format && (spec.resumes || !trains || !spec.refits)) return saved;
  // Chats are known by their messages and arrays by their ids, so neither recognizes the other.
  const bool was_chat = saved.format == "chat";
  const bool crosses =
      was_chat ? IsArrayFormat(format) : IsArrayFormat(saved.format) && format == "chat";
  if (crosses && spec.eval && spec.eval->split) {
    return At(spec.eval->origin,
              Invalid("this split may hold conversations that the weights were trained on as ",
                      was_chat ? "chat files (" : "arrays of ids (", spec.record,
                      "); give data.eval files of its own"));
  }
  if (HasLearnedAnything(saved) && !spec.refits && !spec.resumes) {
    return At(spec.train.origin,
              Invalid("the data is ", format,
                      ", but the classes and statistics of the weights are for ", saved.format,
                      " (", spec.record, "); give the data in that format or, ", kRefitAdvice));
  }
  DataRecord blank = {.held_out = saved.held_out, .history = std::move(saved.history)};
  blank.input_name = saved.input_name;  // The history knows samples by that input.
  return blank;
}

absl::Status CheckColumnsAreKnown(const DataSource& source, const DataRecord& saved,
                                  const DataRecord& alone) {
  std::set<std::string> known;
  for (const Feature& feature : saved.features) known.insert(LooseName(feature.name));
  for (const Feature& feature : alone.features) {
    if (known.contains(LooseName(feature.name))) continue;
    return Invalid(source.path, ": the weights were trained without the column ",
                   QuoteCell(feature.name), "; leave it out with data.train.exclude");
  }
  return absl::OkStatus();
}

// A category that the record lacks reads as all zeros.
absl::Status CheckCategoriesAreKnown(const DataRecord& saved, const Column& inputs) {
  Floats row(saved.CountFeatureElements());
  if (std::ssize(row) != inputs.sample_elements()) return absl::OkStatus();
  for (int64_t sample = 0; sample < inputs.shape().front(); ++sample) {
    LS_TRY(inputs.Read(sample, {0, std::ssize(row)}, DType::kF64, row.data()));
    int64_t first = 0;
    for (const Feature& feature : saved.features) {
      const auto cells = std::span(row).subspan(first, feature.categories.size());
      if (!cells.empty() && std::ranges::count(cells, 1.0) == 0) {
        return Invalid(inputs.Locate(sample, first),
                       " holds a category that the weights were not trained on; remove such rows");
      }
      first += feature.width();
    }
  }
  return absl::OkStatus();
}

absl::Status CheckScaleSuits(const std::optional<Normalization>& saved,
                             const std::optional<Normalization>& given, const Column& column) {
  if (!saved || (given && !given->is_auto())) return absl::OkStatus();
  const int64_t channels = std::max(std::ssize(saved->mean), std::ssize(saved->std));
  if (channels == 1 || channels == column.channels()) return absl::OkStatus();
  return Invalid(column.source(), " is ", FormatShape(column.shape()),
                 ", but the weights were trained with statistics for ", channels,
                 " channels or columns");
}

absl::Status CheckNothingIsLost(const DataSpec& spec, const DataRecord& saved, const Dataset& data,
                                const std::optional<DataRecord>& alone) {
  if (alone) LS_TRY(CheckColumnsAreKnown(spec.train, saved, *alone));
  LS_TRY(CheckCategoriesAreKnown(saved, *data.inputs));
  LS_TRY(CheckScaleSuits(saved.normalization, spec.normalize, *data.inputs));
  return CheckScaleSuits(saved.target_normalization, spec.normalize_targets, *data.targets);
}

}  // namespace

absl::StatusOr<DataRecord> OpenSavedRecord(const DataSpec& spec, bool trains, InputFiles& files,
                                           absl::FunctionRef<void(DataRecord&)> complete) {
  const auto write_record = [&](ByteSink write) -> absl::Status {
    LS_TRY_ASSIGN(const DataRecord record, ReadSavedRecord(spec, trains, complete));
    return write(FormatDataRecord(record));
  };
  LS_TRY_ASSIGN(const auto file, files.Derive(kSavedRecordKey, write_record));
  return ParseDataRecord(file->bytes());
}

std::string SummarizeRecord(DataRecord record) {
  record.history = {};
  record.tokenizer = {};
  return FormatDataRecord(record);
}

absl::Status ReplaceSavedRecord(std::string_view summary, const DataRecord& own,
                                InputFiles& files) {
  LS_TRY_ASSIGN(DataRecord record, ParseDataRecord(summary));
  record.history = own.history;
  record.tokenizer = own.tokenizer;
  InputFiles fresh;
  const auto write_record = [&](ByteSink write) { return write(FormatDataRecord(record)); };
  LS_TRY(fresh.Derive(kSavedRecordKey, write_record).status());
  const auto& [name, file] = *fresh.descriptors().begin();
  Fd copy(fcntl(file.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return SystemError("cannot keep the run's data record");
  files.Adopt(name, std::move(copy));
  return absl::OkStatus();
}

absl::Status CheckRecordSuits(const DataSpec& spec, const DataRecord& saved,
                              const absl::StatusOr<Dataset>& opened,
                              const std::optional<DataRecord>& alone) {
  if (!opened.ok() && !alone) return opened.status();
  absl::Status problem =
      opened.ok() ? CheckNothingIsLost(spec, saved, *opened, alone) : opened.status();
  if (problem.ok()) return problem;
  // A refit cannot give the first layer more or fewer inputs.
  const bool can_refit = !alone || alone->CountFeatureElements() == saved.CountFeatureElements();
  return Invalid(problem.message(), ". The weights keep what they were trained with (", spec.record,
                 "); to start without them, pass --set model.weights=null", can_refit ? "; " : "",
                 can_refit ? kRefitAdvice : "");
}

}  // namespace lockstep
