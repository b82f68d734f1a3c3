#include "core/data/data_record.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "core/data/format_names.h"
#include "core/data/tokenizer_json.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 2;

Json Write(const std::optional<Normalization>& scale) {
  return scale ? Json{{"mean", scale->mean}, {"std", scale->std}} : Json();
}

std::optional<Normalization> ReadNormalization(const Json& json) {
  if (json.is_null()) return std::nullopt;
  return Normalization{json.at("mean").get<Floats>(), json.at("std").get<Floats>()};
}

Json Write(const SampleSet& set) {
  return {{"bits", absl::Base64Escape(set.bits)}, {"probes", set.probes}};
}

// Bits that are not base64 give a set with no probes, which is not usable.
SampleSet ReadSampleSet(const Json& json) {
  SampleSet set = {.probes = json.at("probes").get<int>()};
  if (!absl::Base64Unescape(json.at("bits").get<std::string>(), &set.bits)) set.probes = 0;
  return set;
}

Json Write(const SampleHistory& history) {
  Json runs = Json::array();
  for (const auto& [trained, held_out, window] : history.runs) {
    runs.push_back(
        {{"trained", Write(trained)}, {"held_out", Write(held_out)}, {"window", window}});
  }
  return {{"runs", runs},
          {"is_complete", history.is_complete},
          {"runs_before_split", history.runs_before_split}};
}

SampleHistory ReadHistory(const Json& json) {
  SampleHistory history = {.is_complete = json.at("is_complete").get<bool>(),
                           .runs_before_split = json.at("runs_before_split").get<int64_t>()};
  for (const Json& run : json.at("runs")) {
    history.runs.push_back({ReadSampleSet(run.at("trained")), ReadSampleSet(run.at("held_out")),
                            run.at("window").get<int64_t>()});
  }
  return history;
}

bool IsUsable(const SampleHistory& history) {
  const auto has_probes = [](const SampleSet& set) {
    return set.probes >= 1 && set.probes <= SampleSet::kMaxProbes;
  };
  return history.runs_before_split >= 0 && history.runs_before_split <= std::ssize(history.runs) &&
         std::ranges::all_of(history.runs, [&](const SampleHistory::Run& run) {
           return has_probes(run.trained) && has_probes(run.held_out) && run.window >= 0;
         });
}

Json Write(const ImageRecord& images) {
  Json settings = Json::object();
  for (const auto& [name, value] : images.settings.entries()) {
    std::visit([&](const auto& held) { settings[name] = held; }, value);
  }
  return {{"settings", settings},
          {"cuts_to_8_bits", images.cuts_to_8_bits},
          {"scales_arrays", images.scales_arrays},
          {"white", images.white},
          {"has_masks", images.has_masks},
          {"has_binary_masks", images.has_binary_masks}};
}

ImageRecord ReadImages(const Json& json) {
  ImageRecord images = {.cuts_to_8_bits = json.at("cuts_to_8_bits").get<bool>(),
                        .scales_arrays = json.at("scales_arrays").get<bool>(),
                        .white = json.at("white").get<double>(),
                        .has_masks = json.value("has_masks", false),
                        .has_binary_masks = json.value("has_binary_masks", false)};
  for (const auto& [name, value] : json.at("settings").items()) {
    images.settings.Set(name, value.is_boolean()  ? Attr(value.get<bool>())
                              : value.is_number() ? Attr(value.get<double>())
                              : value.is_array()  ? Attr(value.get<Strings>())
                                                  : Attr(value.get<std::string>()));
  }
  return images;
}

// Version 1 read only JPEG and PNG files, at 8 bits, and took every array as it was stored.
ImageRecord ImagesOfVersion1(const std::string& format) {
  if (format != "image_folder") return {.settings = {{"channels_last", false}}};
  return {.settings = {{"extensions", Strings{"jpg", "jpeg", "jpe", "jfif", "png"}}},
          .cuts_to_8_bits = true};
}

bool IsUsable(const ImageRecord& images) {
  const absl::StatusOr<Attrs> checked = CompleteAttrs(ImageSettings(), images.settings);
  return checked.ok() && checked->entries() == images.settings.entries() && images.white > 0;
}

bool IsUsable(const std::optional<Normalization>& scale) {
  return !scale ||
         (!scale->mean.empty() && !scale->std.empty() && std::ranges::min(scale->std) > 0);
}

// Checks what the code that reads files by a record takes for granted.
bool IsUsable(const DataRecord& record) {
  const int64_t width = record.CountFeatureElements();
  const auto has_shape = [](const FieldRecord& field) { return CheckShape(field.spec.shape).ok(); };
  // A table gives either features or text.
  const bool has_columns =
      record.text_columns.empty() ? width > 0 : width == 0 && record.text_columns.size() <= 2;
  return CheckShape(record.input_shape).ok() && CheckShape(record.target_shape).ok() &&
         (record.fill.empty() || std::ssize(record.fill) == width) &&
         (!IsTableFormat(record.format) || has_columns) &&
         std::ranges::all_of(record.fields, has_shape) && IsUsable(record.history) &&
         IsUsable(record.images) && record.num_classes >= 0 && record.num_classes <= kSize.max &&
         IsUsable(record.normalization) && IsUsable(record.target_normalization);
}

// A field that version 1 lacks is given the value that stands for what that version did. A record
// is always written whole and as the newest version, so it means the same when it is read again.
DataRecord Read(const Json& json, int version) {
  DataRecord record = {.format = json.at("format").get<std::string>(),
                       .input_shape = json.at("input_shape").get<Shape>(),
                       .target_shape = json.at("target_shape").get<Shape>(),
                       .class_names = json.at("class_names").get<Strings>(),
                       .target_columns = json.at("target_columns").get<Strings>(),
                       .fill = json.at("fill").get<Floats>(),
                       .normalization = ReadNormalization(json.at("normalize")),
                       .target_normalization = ReadNormalization(json.at("normalize_targets")),
                       .held_out = json.at("held_out").get<std::string>(),
                       .decimal = json.value("decimal", "")};
  for (const Json& feature : json.at("features")) {
    record.features.push_back(
        {feature.at("name").get<std::string>(), feature.value("categories", Strings())});
  }
  record.history =
      version >= 2 ? ReadHistory(json.at("history")) : SampleHistory{.is_complete = false};
  record.tokenizer = TokenizerFromJson(json.value("tokenizer", Json()));
  record.headerless_columns = json.value("headerless_columns", Strings());
  record.unifies_accents = json.value("unifies_accents", false);
  record.keeps_every_row = json.value("keeps_every_row", false);
  record.input_name = json.value("input_name", "");
  for (const Json& field : json.value("fields", Json::array())) {
    const DType dtype = field.at("dtype") == DTypeName(DType::kI32) ? DType::kI32 : DType::kF32;
    record.fields.push_back(
        {field.at("name").get<std::string>(), {dtype, field.at("shape").get<Shape>()}});
  }
  record.text_columns = json.value("text_columns", Strings());
  record.images = version >= 2 ? ReadImages(json.at("images")) : ImagesOfVersion1(record.format);
  if (version >= 2) record.num_classes = json.at("num_classes").get<int64_t>();
  return record;
}

}  // namespace

Strings DataRecord::FeatureNames() const {
  Strings names;
  names.reserve(features.size());
  for (const Feature& feature : features) names.push_back(feature.name);
  return names;
}

int64_t DataRecord::CountFeatureElements() const {
  int64_t elements = 0;
  for (const Feature& feature : features) elements += feature.width();
  return elements;
}

std::string FormatDataRecord(const DataRecord& record) {
  Json features = Json::array();
  for (const Feature& feature : record.features) {
    features.push_back({{"name", feature.name}});
    if (!feature.categories.empty()) features.back()["categories"] = feature.categories;
  }
  Json fields = Json::array();
  for (const auto& [name, spec] : record.fields)
    fields.push_back({{"name", name}, {"dtype", DTypeName(spec.dtype)}, {"shape", spec.shape}});
  const Json json = {{"version", kVersion},
                     {"format", record.format},
                     {"input_shape", record.input_shape},
                     {"input_name", record.input_name},
                     {"fields", fields},
                     {"target_shape", record.target_shape},
                     {"class_names", record.class_names},
                     {"num_classes", record.num_classes},
                     {"images", Write(record.images)},
                     {"features", features},
                     {"text_columns", record.text_columns},
                     {"target_columns", record.target_columns},
                     {"headerless_columns", record.headerless_columns},
                     {"unifies_accents", record.unifies_accents},
                     {"keeps_every_row", record.keeps_every_row},
                     {"fill", record.fill},
                     {"normalize", Write(record.normalization)},
                     {"normalize_targets", Write(record.target_normalization)},
                     {"tokenizer", TokenizerToJson(record.tokenizer)},
                     {"held_out", record.held_out},
                     {"history", Write(record.history)},
                     {"decimal", record.decimal}};
  // Invalid UTF-8 is replaced, because a class may be named after a folder with any bytes.
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

absl::StatusOr<DataRecord> ParseDataRecord(std::string_view text) {
  try {
    // The parser does not recurse. A callback that limited the depth would make it take quadratic
    // time over the list of features.
    const Json json = Json::parse(text);
    const int version = json.at("version").get<int>();
    if (version > kVersion) return Invalid("a newer Lockstep wrote this file; use that version");
    if (DataRecord record = Read(json, version); IsUsable(record)) return record;
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): the same answer as below.
  }
  return Invalid("the file is damaged; restore it from a copy of the run");
}

}  // namespace lockstep
