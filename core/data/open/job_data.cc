#include "core/data/open/job_data.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "core/data/format_names.h"
#include "core/data/formats/chat.h"
#include "core/data/formats/csv/csv.h"
#include "core/data/formats/format.h"
#include "core/data/formats/image/image_folder.h"
#include "core/data/formats/tokenizer_choice.h"
#include "core/data/open/augmentation.h"
#include "core/data/open/chat_rows.h"
#include "core/data/open/normalization.h"
#include "core/data/open/saved_record.h"
#include "core/data/open/splitter.h"
#include "core/data/open/statistics.h"
#include "core/data/open/subsets.h"
#include "core/data/sampler.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

struct Format {
  absl::StatusOr<Dataset> (*open)(const FormatContext&);
  // Whether the training data names classes or columns, by which other files must then be read.
  bool has_schema = false;
  SampleKind kind = SampleKind::kValues;

  bool has_chats() const { return kind == SampleKind::kConversation; }
};

absl::StatusOr<Format> FindFormat(const DataSource& source) {
  if (IsTableFormat(source.format))
    return Format{OpenTable, true,
                  source.csv.text.empty() ? SampleKind::kValues : SampleKind::kText};
  const std::map<std::string, Format> formats = {
      {"idx", {OpenArrays}},
      {"npy", {OpenArrays}},
      {"image_folder", {OpenImageFolder, true}},
      {"text", {OpenTokens, false, SampleKind::kWindow}},
      {"tokens", {OpenTokens, false, SampleKind::kWindow}},
      {"chat", {OpenChat, false, SampleKind::kConversation}}};
  if (formats.contains(source.format)) return formats.at(source.format);
  return At(source.origin, Invalid("unknown format '", source.format, "'"));
}

// Lists all that decides a source's stored values. The key stays on one machine, so it may hold
// paths.
std::string CacheKeyOf(const DataSource& source) {
  const CsvOptions& csv = source.csv;
  const auto list = [](const auto& items) { return absl::StrJoin(items, "\t"); };
  return absl::StrJoin(
      std::tuple(source.format, list(source.Paths()), source.sequence_length, list(csv.text),
                 list(csv.target), list(csv.features), list(csv.categorical), csv.id,
                 csv.fills_missing, static_cast<int>(csv.decimal), csv.encoding, list(csv.exclude),
                 csv.drops_missing_targets, static_cast<int>(csv.totals),
                 csv.header ? int{*csv.header} : -1, list(csv.columns),
                 int{csv.separator.value_or(0)}, csv.skip_rows, csv.has_quotes,
                 list(source.image.size), source.image.channels, source.has_targets),
      "\n");
}

// The targets of a source that has none.
class Zeros : public StoredColumn {
 public:
  using StoredColumn::StoredColumn;

  absl::Status Read(int64_t /*sample*/, Range elements, DType dtype, void* out) const override {
    std::memset(out, 0, elements.size() * SizeOf(dtype));
    return absl::OkStatus();
  }
};

absl::Status CheckSameSamples(const Column& train, const Column& eval, const std::string& origin) {
  const auto squeezed = [](const Column& column) {
    const Shape sample = SampleOf(column.shape());
    return sample == Shape{1} ? Shape{} : sample;
  };
  if (squeezed(train) == squeezed(eval)) return absl::OkStatus();
  return At(origin, Invalid(eval.source(), " is ", FormatShape(eval.shape()), " but ",
                            train.source(), " is ", FormatShape(train.shape()),
                            "; they may differ only in the number of samples"));
}

absl::Status CheckScalesApply(const DataSpec& spec) {
  if (spec.normalize && spec.train.named_inputs.size() > 1) {
    return At(spec.normalize->origin, Invalid("'normalize' cannot tell which of several inputs to ",
                                              "scale; remove it, and save the arrays normalized"));
  }
  if (spec.normalize && !spec.train.csv.text.empty())
    return At(spec.normalize->origin, Invalid("text cannot be normalized; remove 'normalize'"));
  if (spec.normalize_targets && !spec.train.masks.empty()) {
    return At(
        spec.normalize_targets->origin,
        Invalid("masks hold classes, which cannot be normalized; remove 'normalize_targets'"));
  }
  return absl::OkStatus();
}

void RecordNames(const Dataset& dataset, DataRecord& record) {
  record.input_name = dataset.input_name;
  record.fields.clear();
  if (dataset.input_name.empty()) return;
  for (const Field& field : dataset.fields)
    record.fields.push_back({field.name, {field.dtype, SampleOf(field.column->shape())}});
}

// A constant column gets a deviation of 1, so that it is only shifted.
double UsableDeviation(double deviation) { return deviation > 1e-30 ? deviation : 1; }

// Carries out JobData::Open.
class Opener {
 public:
  Opener(const DataSpec& spec, uint64_t seed, bool trains, InputFiles& files)
      : spec_(spec), seed_(seed), trains_(trains), files_(files) {}

  absl::StatusOr<JobData> Open() && {
    if (!trains_ && !spec_.eval) {
      return At(spec_.train.origin, Invalid("there is nothing to evaluate on; add data.eval"));
    }
    LS_TRY_ASSIGN(format_, FindFormat(spec_.train));
    LS_TRY(CheckFormatsAgree(format_));
    LS_TRY(CheckScalesApply(spec_));
    LS_TRY(AdoptSavedRecord());
    record().is_adopted = has_saved_schema_;
    SettleImageSettings(spec_, record());
    const bool must_learn = !has_saved_schema_ && (format_.has_schema || IsAuto(spec_.normalize) ||
                                                   IsAuto(spec_.normalize_targets));
    if (!trains_ && must_learn && !spec_.eval->has_targets) {
      return Invalid("the run's data.json is missing, so its classes, columns and statistics are ",
                     "unknown; name the run's folder, or restore that file");
    }
    if (trains_ || must_learn || spec_.eval->split) LS_TRY(OpenTraining());
    if (spec_.eval) LS_TRY(OpenEvaluation());
    if (trains_) LS_TRY(splitter_->AddRun(*data_.train->inputs, train_cache_key_));
    if (!trains_) data_.train.reset();
    std::move(*splitter_).MoveInto(record());
    if (format_.has_chats()) LS_TRY(LayOutChats());
    ChooseNormalization();
    if (data_.train) LS_TRY(FillAndNormalize(*data_.train));
    if (data_.eval) LS_TRY(FillAndNormalize(*data_.eval));
    if (data_.train && spec_.augment)
      LS_TRY(At(spec_.augment->origin, AddAugmentation(spec_, *data_.train)));
    return std::move(data_);
  }

 private:
  static bool IsAuto(const std::optional<Normalization>& scale) {
    return scale && scale->is_auto();
  }

  DataRecord& record() { return data_.record; }

  absl::Status CheckFormatsAgree(const Format& train) const {
    if (!spec_.eval || spec_.eval->split || spec_.eval->format == spec_.train.format) {
      return absl::OkStatus();
    }
    LS_TRY_ASSIGN(const Format eval, FindFormat(*spec_.eval));
    const auto mixes = [](const Format& one) { return !one.has_schema && !one.has_chats(); };
    if (mixes(train) && mixes(eval)) return absl::OkStatus();
    if (IsTableFormat(spec_.train.format) && IsTableFormat(spec_.eval->format))
      return absl::OkStatus();
    return At(spec_.eval->origin,
              Invalid("data.eval is ", spec_.eval->format, " but data.train is ",
                      spec_.train.format, "; give both in one format"));
  }

  absl::Status AdoptSavedRecord() {
    LS_TRY_ASSIGN(record(), OpenSavedRecord(spec_, trains_, files_));
    has_saved_schema_ = !record().format.empty();
    record().format = spec_.train.format;
    LS_TRY_ASSIGN(record().tokenizer, ChooseTokenizer(spec_, trains_, files_));
    splitter_.emplace(spec_, seed_, format_.kind, record(), files_);
    return absl::OkStatus();
  }

  // Returns the classes and columns that the training data has by itself, if it has any.
  std::optional<DataRecord> LearnSchemaAlone() const {
    DataRecord alone = {.format = spec_.train.format,
                        .tokenizer = data_.record.tokenizer,
                        .images = data_.record.images};
    InputFiles files;
    Strings notes;
    const bool is_learned =
        format_.has_schema &&
        format_.open({spec_, spec_.train, "", /*fits_schema=*/true, alone, files, notes}).ok();
    return is_learned ? std::optional(std::move(alone)) : std::nullopt;
  }

  // The data of a resumed run is checked by its fingerprints instead.
  absl::Status CheckSavedSchemaSuits(const absl::StatusOr<Dataset>& opened) {
    const auto check = [&](ByteSink write) -> absl::Status {
      if (spec_.resumes) return write("resumed");
      // Text has no other columns to lose, so it is not tokenized again to look for them.
      if (!opened.ok() || format_.kind != SampleKind::kText)
        LS_TRY(CheckRecordSuits(spec_, record(), opened, LearnSchemaAlone()));
      if (format_.has_schema || IsAuto(spec_.normalize) || IsAuto(spec_.normalize_targets) ||
          record().normalization || record().target_normalization) {
        data_.notes.push_back("the weights keep their classes, columns and statistics (" +
                              spec_.record + "); data.refit: true learns them anew");
      }
      return write("checked");
    };
    return files_.Derive("the saved record suits", check).status();
  }

  absl::StatusOr<Dataset> OpenSource(const DataSource& source, bool fits_schema) {
    LS_TRY_ASSIGN(const Format format, FindFormat(source));
    const std::string cache_key =
        absl::StrCat(CacheKeyOf(source), "\n", fits_schema ? "" : SchemaCacheKey());
    LS_TRY_ASSIGN(Dataset dataset, format.open({spec_, source, cache_key, fits_schema, record(),
                                                files_, data_.notes}));
    dataset.class_names = record().class_names;
    dataset.health = files_.health();
    if (dataset.targets) return dataset;
    if (source.has_targets && spec_.needs_targets)
      return At(source.origin, Invalid("the data has no targets, which the loss needs; name them"));
    if (source.has_targets && spec_.normalize_targets) {
      return At(spec_.normalize_targets->origin,
                Invalid("the data has no targets; remove 'normalize_targets'"));
    }
    const Shape sample = source.has_targets ? Shape() : record().target_shape;
    dataset.targets =
        std::make_shared<Zeros>(dataset.inputs->source(), Batched(dataset.size(), sample));
    return dataset;
  }

  // Identifies where the classes and columns come from, for a source that is read by them.
  std::string SchemaCacheKey() const {
    return has_saved_schema_ ? "the saved record" : CacheKeyOf(spec_.train);
  }

  // Applies max_samples to `dataset`, and extends `cache_key` to describe what is left.
  absl::Status LimitSamples(const DataSource& source, Dataset& dataset, std::string& cache_key) {
    if (source.max_samples.value_or(dataset.size()) >= dataset.size()) return absl::OkStatus();
    const uint64_t key = KeyFor(seed_, DataDraw::kMaxSamples);
    LS_TRY_ASSIGN(dataset,
                  TakePart(dataset, Part::kChosen, *source.max_samples, key, cache_key, files_));
    absl::StrAppend(&cache_key, "\nat most ", *source.max_samples, " by ", key);
    return absl::OkStatus();
  }

  absl::Status HoldOut() {
    LS_TRY_ASSIGN(
        Splitter::Split split,
        At(spec_.eval->origin, splitter_->HoldOut(*data_.train, train_cache_key_, data_.notes)));
    data_.eval = std::move(split.held_out);
    data_.train = std::move(split.rest);
    eval_cache_key_ = split.cache_key + "\nheld out";
    train_cache_key_ = split.cache_key + "\nthe rest";
    return absl::OkStatus();
  }

  absl::Status OpenTraining() {
    const absl::StatusOr<Dataset> opened =
        OpenSource(spec_.train, /*fits_schema=*/!has_saved_schema_);
    if (trains_ && has_saved_schema_) LS_TRY(CheckSavedSchemaSuits(opened));
    LS_TRY_ASSIGN(data_.train, opened);
    train_cache_key_ =
        absl::StrCat(CacheKeyOf(spec_.train), FormatShape(data_.train->inputs->shape()));
    if (spec_.eval && spec_.eval->split) LS_TRY(HoldOut());
    if (has_saved_schema_ && !trains_) return absl::OkStatus();
    LS_TRY(LimitSamples(spec_.train, *data_.train, train_cache_key_));
    record().input_shape = SampleOf(data_.train->inputs->shape());
    record().target_shape = SampleOf(data_.train->targets->shape());
    RecordNames(*data_.train, record());
    LS_TRY(MeasureInputs());
    return MeasureTargets();
  }

  absl::Status OpenEvaluation() {
    const DataSource& source = *spec_.eval;
    if (!source.split) {
      LS_TRY_ASSIGN(data_.eval, OpenSource(source, /*fits_schema=*/false));
      eval_cache_key_ = CacheKeyOf(source);
    }
    if (data_.train && !format_.has_chats()) {
      LS_TRY(CheckSameSamples(*data_.train->inputs, *data_.eval->inputs, source.origin));
      LS_TRY(CheckSameSamples(*data_.train->targets, *data_.eval->targets, source.origin));
    }
    return LimitSamples(source, *data_.eval, eval_cache_key_);
  }

  // A run is evaluated in rows as long as those that it was trained on, as a model's shapes may
  // follow from theirs.
  absl::Status LayOutChats() {
    std::vector<ChosenChats> all;
    if (data_.train) all.push_back({"data.train", spec_.train, train_cache_key_, *data_.train});
    if (data_.eval) {
      all.push_back({"data.eval", spec_.eval->split ? spec_.train : *spec_.eval, eval_cache_key_,
                     *data_.eval});
    }
    const int64_t trained = has_saved_schema_ && !trains_ ? NumElements(record().input_shape) : 0;
    LS_TRY_ASSIGN(const int64_t length,
                  PutChatsInRows(all, trained, spec_.ignored_target, files_, data_.notes));
    record().input_shape = record().target_shape = {length};
    return absl::OkStatus();
  }

  absl::Status MeasureInputs() {
    const bool fills = spec_.train.csv.fills_missing && record().fill.empty();
    const bool scales = IsAuto(spec_.normalize) && !has_saved_schema_;
    if (!fills && !scales) return absl::OkStatus();
    LS_TRY_ASSIGN(Normalization measured,
                  Measure(*data_.train->inputs, "inputs " + train_cache_key_, files_));
    if (fills) record().fill = measured.mean;
    if (!scales) return absl::OkStatus();
    for (double& deviation : measured.std) deviation = UsableDeviation(deviation);
    int64_t first = 0;
    // Categories stay 0 or 1, because scaling would make a rare one huge.
    for (const Feature& feature : record().features) {
      std::fill_n(measured.mean.begin() + first, feature.categories.size(), 0);
      std::fill_n(measured.std.begin() + first, feature.categories.size(), 1);
      first += feature.width();
    }
    record().normalization = std::move(measured);
    return absl::OkStatus();
  }

  // Each column has its own scale, or a large one would drown the others in the loss. For targets
  // such as images, each channel has.
  absl::Status MeasureTargets() {
    if (!IsAuto(spec_.normalize_targets) || has_saved_schema_) return absl::OkStatus();
    LS_TRY_ASSIGN(Normalization measured,
                  Measure(*data_.train->targets, "targets " + train_cache_key_, files_));
    for (double& deviation : measured.std) deviation = UsableDeviation(deviation);
    record().target_normalization = std::move(measured);
    return absl::OkStatus();
  }

  // Statistics that the job gives take precedence over those that were measured or saved.
  void ChooseNormalization() {
    const auto choose = [&](const auto& given, std::optional<Normalization>& chosen) {
      if (given && !given->is_auto()) {
        if (has_saved_schema_ &&
            (!chosen || chosen->mean != given->mean || chosen->std != given->std)) {
          data_.notes.push_back(absl::StrCat(given->origin,
                                             ": the weights were trained with other statistics (",
                                             spec_.record, "); remove these to keep those"));
        }
        chosen = given;
      }
      if (given && chosen) chosen->origin = given->origin;
    };
    choose(spec_.normalize, record().normalization);
    choose(spec_.normalize_targets, record().target_normalization);
  }

  absl::Status FillAndNormalize(Dataset& dataset) {
    if (!record().fill.empty()) dataset.inputs = FillMissing(dataset.inputs, record().fill);
    dataset.padding_value = {0};
    if (const std::optional<Normalization>& scale = record().normalization) {
      LS_TRY(Normalize(*scale, Role::kInputs, dataset));
      dataset.padding_value.resize(std::max(scale->mean.size(), scale->std.size()));
      for (size_t i = 0; i < dataset.padding_value.size(); ++i) {
        // This rounds as Normalize does, so that padding with level 0 gives the same bits.
        dataset.padding_value[i] =
            (0 - scale->mean[i % scale->mean.size()]) * (1 / scale->std[i % scale->std.size()]);
      }
    }
    if (const std::optional<Normalization>& scale = record().target_normalization) {
      LS_TRY(Normalize(*scale, Role::kTargets, dataset));
      dataset.target_units = scale->std;
    }
    return absl::OkStatus();
  }

  const DataSpec& spec_;
  const uint64_t seed_;
  const bool trains_;
  InputFiles& files_;
  Format format_;
  JobData data_;
  // It holds the record's history meanwhile, as a format that learns its schema replaces the
  // record.
  std::optional<Splitter> splitter_;
  bool has_saved_schema_ = false;  // Whether the record was read from a run's data.json.
  std::string train_cache_key_;
  std::string eval_cache_key_;
};

}  // namespace

absl::StatusOr<JobData> JobData::Open(const DataSpec& spec, uint64_t seed, bool trains,
                                      InputFiles& files) {
  return Opener(spec, seed, trains, files).Open();
}

}  // namespace lockstep
