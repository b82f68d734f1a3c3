#include "core/data/open/job_data.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/data/formats/csv/csv.h"
#include "core/data/formats/format.h"
#include "core/data/formats/image/image_folder.h"
#include "core/data/open/normalization.h"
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
};

absl::StatusOr<Format> FindFormat(const DataSource& source) {
  const std::map<std::string, Format> formats = {
      {"idx", {OpenArrays}},    {"npy", {OpenArrays}},
      {"csv", {OpenCsv, true}}, {"image_folder", {OpenImageFolder, true}},
      {"text", {OpenTokens}},   {"tokens", {OpenTokens}}};
  if (formats.contains(source.format)) return formats.at(source.format);
  return At(source.origin, Invalid("unknown format '", source.format, "'"));
}

// Lists all that decides a source's stored values. The key stays on one machine, so it may hold
// paths.
std::string CacheKeyOf(const DataSource& source) {
  const CsvOptions& csv = source.csv;
  const auto list = [](const auto& items) { return absl::StrJoin(items, "\t"); };
  return absl::StrJoin(
      std::tuple(source.format, source.inputs, source.targets, source.path, source.sequence_length,
                 list(csv.target), list(csv.features), list(csv.categorical), csv.id,
                 csv.fills_missing, static_cast<int>(csv.decimal), csv.encoding, list(csv.exclude),
                 csv.drops_missing_targets, static_cast<int>(csv.totals),
                 csv.header ? int{*csv.header} : -1, list(csv.columns),
                 int{csv.separator.value_or(0)}, csv.skip_rows, list(source.image.size),
                 source.image.channels, static_cast<int>(source.image.alpha), source.has_targets),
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

// A constant column gets a deviation of 1, so that it is only shifted.
double UsableDeviation(double deviation) { return deviation > 1e-30 ? deviation : 1; }

// Carries out JobData::Open.
class Opener {
 public:
  Opener(const DataSpec& spec, uint64_t seed, InputFiles& files)
      : spec_(spec), seed_(seed), files_(files) {}

  absl::StatusOr<JobData> Open(bool trains) && {
    if (!trains && !spec_.eval) {
      return At(spec_.train.origin, Invalid("there is nothing to evaluate on; add data.eval"));
    }
    LS_TRY_ASSIGN(const Format format, FindFormat(spec_.train));
    LS_TRY(CheckFormatsAgree(format));
    record().format = spec_.train.format;
    if (!trains) LS_TRY(AdoptSavedRecord());
    const bool must_learn = !has_saved_schema_ && (format.has_schema || IsAuto(spec_.normalize) ||
                                                   IsAuto(spec_.normalize_targets));
    if (!trains && must_learn && !spec_.eval->has_targets) {
      return Invalid("the run's data.json is missing, so its classes, columns and statistics are ",
                     "unknown; name the run's folder, or restore that file");
    }
    if (trains || must_learn || spec_.eval->split) LS_TRY(OpenTraining());
    if (spec_.eval) LS_TRY(OpenEvaluation());
    if (trains) CompareWithSavedRecord();
    if (!trains) data_.train.reset();
    ChooseNormalization();
    if (data_.train) LS_TRY(FillAndNormalize(*data_.train));
    if (data_.eval) LS_TRY(FillAndNormalize(*data_.eval));
    if (data_.train && spec_.augment) LS_TRY(At(spec_.augment->origin, AddAugmentation()));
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
    if (!train.has_schema && !eval.has_schema) return absl::OkStatus();
    return At(spec_.eval->origin,
              Invalid("data.eval is ", spec_.eval->format, " but data.train is ",
                      spec_.train.format, "; give both in one format"));
  }

  absl::Status AdoptSavedRecord() {
    if (spec_.record.empty()) return absl::OkStatus();
    LS_TRY_ASSIGN(const auto file, files_.Map(spec_.record));
    LS_TRY_ASSIGN(DataRecord saved, At(spec_.record, ParseDataRecord(file->bytes())));
    has_saved_schema_ = saved.format == spec_.train.format;
    if (has_saved_schema_) record() = std::move(saved);
    return absl::OkStatus();
  }

  // A job that trains from another run's weights learns its classes and columns anew, so the
  // weights may not suit them.
  void CompareWithSavedRecord() {
    const auto file = MapForReading(spec_.record);
    if (!file.ok()) return;
    const absl::StatusOr<DataRecord> saved = ParseDataRecord((*file)->bytes());
    if (!saved.ok()) return;
    if (saved->class_names == record().class_names && saved->features == record().features) return;
    data_.notes.push_back("the weights were trained on other classes, columns or categories (" +
                          spec_.record + "), so the first or last layer starts out mismatched");
  }

  absl::StatusOr<Dataset> OpenSource(const DataSource& source, bool fits_schema) {
    LS_TRY_ASSIGN(const Format format, FindFormat(source));
    const std::string cache_key =
        absl::StrCat(CacheKeyOf(source), "\n", fits_schema ? "" : SchemaCacheKey());
    LS_TRY_ASSIGN(Dataset dataset, format.open({spec_, source, cache_key, fits_schema, record(),
                                                files_, data_.notes}));
    dataset.class_names = record().class_names;
    if (!source.has_targets) {
      dataset.targets = std::make_shared<Zeros>(dataset.inputs->source(),
                                                Batched(dataset.size(), record().target_shape));
    }
    return dataset;
  }

  // Identifies where the classes and columns come from, for a source that is read by them.
  std::string SchemaCacheKey() const {
    return has_saved_schema_ ? spec_.record : CacheKeyOf(spec_.train);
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

  absl::Status HoldOut(double fraction) {
    const Dataset whole = *data_.train;
    const int64_t count = std::llround(fraction * whole.size());
    if (count < 1 || count >= whole.size()) {
      return At(spec_.eval->origin, Invalid("a split of ", FormatNumber(fraction), " of ",
                                            Plural(whole.size(), "sample"),
                                            count < 1 ? " leaves none to evaluate; raise it"
                                                      : " leaves none to train on; lower it"));
    }
    const uint64_t key = KeyFor(seed_, DataDraw::kSplit);
    LS_TRY_ASSIGN(data_.eval, TakePart(whole, Part::kChosen, count, key, train_cache_key_, files_));
    LS_TRY_ASSIGN(data_.train, TakePart(whole, Part::kRest, count, key, train_cache_key_, files_));
    eval_cache_key_ = absl::StrCat(train_cache_key_, "\nchosen ", count, " by ", key);
    absl::StrAppend(&train_cache_key_, "\nwithout ", count, " by ", key);
    return RecordHeldOut();
  }

  // Records the held-out samples' fingerprint, and notes if it differs from the saved one. Another
  // seed, or a file that has grown, gives another split.
  absl::Status RecordHeldOut() {
    LS_TRY_ASSIGN(const auto hash,
                  files_.Derive("fingerprint " + eval_cache_key_, [&](ByteSink write) {
                    return write(FormatHash(data_.eval->inputs->Fingerprint()));
                  }));
    if (has_saved_schema_ && record().held_out != hash->bytes()) {
      data_.notes.emplace_back(
          "this split is not the one that the run held out, so the model may "
          "have been trained on some of its samples");
    }
    record().held_out = hash->bytes();
    return absl::OkStatus();
  }

  absl::Status OpenTraining() {
    LS_TRY_ASSIGN(data_.train, OpenSource(spec_.train, /*fits_schema=*/!has_saved_schema_));
    train_cache_key_ =
        absl::StrCat(CacheKeyOf(spec_.train), FormatShape(data_.train->inputs->shape()));
    if (spec_.eval && spec_.eval->split) LS_TRY(HoldOut(*spec_.eval->split));
    if (has_saved_schema_) return absl::OkStatus();
    LS_TRY(LimitSamples(spec_.train, *data_.train, train_cache_key_));
    record().input_shape = SampleOf(data_.train->inputs->shape());
    record().target_shape = SampleOf(data_.train->targets->shape());
    LS_TRY(MeasureInputs());
    return MeasureTargets();
  }

  absl::Status OpenEvaluation() {
    const DataSource& source = *spec_.eval;
    if (!source.split) {
      LS_TRY_ASSIGN(data_.eval, OpenSource(source, /*fits_schema=*/false));
      eval_cache_key_ = CacheKeyOf(source);
    }
    if (data_.train) {
      LS_TRY(CheckSameSamples(*data_.train->inputs, *data_.eval->inputs, source.origin));
      LS_TRY(CheckSameSamples(*data_.train->targets, *data_.eval->targets, source.origin));
    }
    return LimitSamples(source, *data_.eval, eval_cache_key_);
  }

  absl::Status MeasureInputs() {
    const bool fills = spec_.train.csv.fills_missing;
    if (!fills && !IsAuto(spec_.normalize)) return absl::OkStatus();
    LS_TRY_ASSIGN(Normalization measured,
                  Measure(*data_.train->inputs, "inputs " + train_cache_key_, files_));
    if (fills) record().fill = measured.mean;
    if (!IsAuto(spec_.normalize)) return absl::OkStatus();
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

  // The columns share one scale, so that an error that is summed over them can be scaled back.
  absl::Status MeasureTargets() {
    if (!IsAuto(spec_.normalize_targets)) return absl::OkStatus();
    LS_TRY_ASSIGN(Normalization measured,
                  Measure(*data_.train->targets, "targets " + train_cache_key_, files_));
    double variance = 0;
    for (const double deviation : measured.std) variance += deviation * deviation;
    measured.std = {UsableDeviation(std::sqrt(variance / measured.std.size()))};
    record().target_normalization = std::move(measured);
    return absl::OkStatus();
  }

  // Statistics that the job gives take precedence over those that were measured or saved.
  void ChooseNormalization() {
    const auto choose = [](const auto& given, std::optional<Normalization>& chosen) {
      if (given && !given->is_auto()) chosen = given;
      if (given && chosen) chosen->origin = given->origin;
    };
    choose(spec_.normalize, record().normalization);
    choose(spec_.normalize_targets, record().target_normalization);
    if (!has_saved_schema_ && !spec_.normalize && spec_.train.format == "image_folder") {
      record().normalization = spec_.image_statistics;
    }
  }

  absl::Status FillAndNormalize(Dataset& dataset) {
    if (!record().fill.empty()) dataset.inputs = FillMissing(dataset.inputs, record().fill);
    dataset.padding_value = {0};
    if (const std::optional<Normalization>& scale = record().normalization) {
      LS_TRY_ASSIGN(dataset.inputs, Normalize(dataset.inputs, *scale, Role::kInputs));
      dataset.padding_value.resize(std::max(scale->mean.size(), scale->std.size()));
      for (size_t i = 0; i < dataset.padding_value.size(); ++i) {
        dataset.padding_value[i] =
            -scale->mean[i % scale->mean.size()] / scale->std[i % scale->std.size()];
      }
    }
    if (const std::optional<Normalization>& scale = record().target_normalization) {
      LS_TRY_ASSIGN(dataset.targets, Normalize(dataset.targets, *scale, Role::kTargets));
      dataset.target_units = scale->std;
    }
    return absl::OkStatus();
  }

  absl::Status AddAugmentation() {
    if (!spec_.augment->flip && spec_.augment->crop_padding == 0) return absl::OkStatus();
    const Column& inputs = *data_.train->inputs;
    const Column& targets = *data_.train->targets;
    const Shape& shape = inputs.shape();
    if (shape.size() != 4) {
      return Invalid("augment needs images of [N, C, H, W], but ", inputs.source(), " is ",
                     FormatShape(shape), "; remove it");
    }
    if (targets.shape().size() > 2) {
      return Invalid("augment moves only the inputs, so the targets ", FormatShape(targets.shape()),
                     " would no longer line up with them; remove it");
    }
    if (spec_.augment->crop_padding >= std::min(shape[2], shape[3])) {
      return Invalid("a crop_padding of ", spec_.augment->crop_padding, " could leave nothing of ",
                     shape[2], " by ", shape[3], " pixels; lower it");
    }
    data_.train->augmentation = spec_.augment;
    return absl::OkStatus();
  }

  const DataSpec& spec_;
  const uint64_t seed_;
  InputFiles& files_;
  JobData data_;
  bool has_saved_schema_ = false;  // Whether the record was read from a run's data.json.
  std::string train_cache_key_;
  std::string eval_cache_key_;
};

}  // namespace

absl::StatusOr<JobData> JobData::Open(const DataSpec& spec, uint64_t seed, bool trains,
                                      InputFiles& files) {
  return Opener(spec, seed, files).Open(trains);
}

}  // namespace lockstep
