#include "launcher/job_file/data_section.h"

#include <algorithm>
#include <filesystem>

#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using enum ParamType;

constexpr Bounds kImageSide = {.min = 1, .max = 16384};

Param Word(std::string name, Strings words) {
  return {.name = std::move(name), .type = kString, .words = std::move(words)};
}

// In the order of their enums.
const Param kDecimal = Word("decimal", {"auto", "point", "comma"});
const Param kAlpha = Word("alpha", {"drop", "white", "black"});

// What data.eval leaves out it takes from data.train, so these have their defaults in DataSource.
Params KeysOf(const std::string& format, bool is_training) {
  const auto training_needs = [&](Param param) {
    param.required = is_training;
    return param;
  };
  if (format == "idx" || format == "npy") {
    return {Required("inputs", kPath), Required("targets", kPath)};
  }
  const Param path = Required("path", kPath);
  if (format == "image_folder") {
    return {path, Optional("size", kIntPair, kImageSide), Optional("channels", kInt, {1, 3}),
            kAlpha};
  }
  if (format != "csv") return {path, training_needs(Optional("sequence_length", kInt, kSize))};
  return {path,
          training_needs(Optional("target", kStrings)),
          Optional("features", kStrings),
          Optional("id", kString),
          Optional("categorical", kStrings),
          Word("missing", {"refuse", "mean"}),
          kDecimal,
          Optional("encoding", kString)};
}

template <typename T>
void Take(const Attrs& attrs, std::string_view key, T& value) {
  if (attrs.Has(key)) value = std::get<T>(attrs.Get(key));
}

template <typename Enum>
void TakeWord(const Attrs& attrs, const Param& param, Enum& value) {
  if (!attrs.Has(param.name)) return;
  value = static_cast<Enum>(std::ranges::find(param.words, attrs.GetString(param.name)) -
                            param.words.begin());
}

void TakeKeys(const Attrs& attrs, DataSource& source) {
  Take(attrs, "format", source.format);
  Take(attrs, "inputs", source.inputs);
  Take(attrs, "targets", source.targets);
  Take(attrs, "path", source.path);
  Take(attrs, "sequence_length", source.sequence_length);
  Take(attrs, "size", source.image.size);
  Take(attrs, "channels", source.image.channels);
  TakeWord(attrs, kAlpha, source.image.alpha);
  Take(attrs, "target", source.csv.target);
  Take(attrs, "features", source.csv.features);
  Take(attrs, "id", source.csv.id);
  Take(attrs, "categorical", source.csv.categorical);
  if (attrs.Has("missing")) source.csv.fills_missing = attrs.GetString("missing") == "mean";
  TakeWord(attrs, kDecimal, source.csv.decimal);
  Take(attrs, "encoding", source.csv.encoding);
  if (attrs.Has("split")) source.split = attrs.GetFloat("split");
  if (attrs.Has("max_samples")) source.max_samples = attrs.GetInt("max_samples");
}

// Both files are read by the training file's columns. data.eval may repeat those keys.
absl::Status CheckSameColumns(const Section& section, const CsvOptions& train,
                              const CsvOptions& eval) {
  for (const auto& [key, is_same] : {std::pair{"target", train.target == eval.target},
                                     {"features", train.features == eval.features},
                                     {"categorical", train.categorical == eval.categorical},
                                     {"missing", train.fills_missing == eval.fills_missing}}) {
    if (is_same) continue;
    return Invalid(section.OriginOf(key), ": data.eval has another '", key,
                   "' than data.train, but both are read alike; set it in data.train alone");
  }
  return absl::OkStatus();
}

absl::StatusOr<Params> FindKeys(const Section& section, const DataSource* train) {
  if (section.Get("split") != nullptr) {
    if (train == nullptr || section.Get("format") != nullptr) {
      return Invalid(section.OriginOf("split"),
                     ": to hold out a part of data.train, write data.eval as just {split: 0.1}");
    }
    return Params{Required("split", kFloat, {0, 1, /*excludes_min=*/true, /*excludes_max=*/true})};
  }
  Param format = Word("format", {"idx", "npy", "csv", "image_folder", "text", "tokens"});
  if (train != nullptr) format.default_value = train->format;
  LS_TRY_ASSIGN(const std::string name, section.Peek(format));
  Params params = KeysOf(name, train == nullptr);
  params.insert(params.begin(), format);
  if (train != nullptr) params.push_back(Optional("split", kFloat));  // For suggestions.
  return params;
}

// `train` is null while that itself is read.
absl::StatusOr<DataSource> ReadSource(const Section& data, const DataSource* train) {
  LS_TRY_ASSIGN(Section section, data.Require(train == nullptr ? "train" : "eval"));
  LS_TRY_ASSIGN(Params params, FindKeys(section, train));
  params.push_back(Optional("max_samples", kInt, {.min = 1}));
  LS_TRY_ASSIGN(const Attrs attrs, section.Read({params}));
  DataSource source;
  if (train != nullptr) {
    source = {.sequence_length = train->sequence_length, .csv = train->csv, .image = train->image};
  }
  TakeKeys(attrs, source);
  // Errors about the files point at a --set, if one changed them.
  source.origin = section.origin();
  for (const char* changed : {"format", "inputs", "targets", "path", "split"}) {
    if (section.OriginOf(changed).starts_with("--set")) source.origin = section.OriginOf(changed);
  }
  if (source.image.channels == 2) {
    return Invalid(section.OriginOf("channels"), ": 'channels' must be 1 for grey or 3 for colour");
  }
  if (train != nullptr && train->format == "csv") {
    LS_TRY(CheckSameColumns(section, train->csv, source.csv));
  }
  return source;
}

absl::Status ReadNormalization(const Section& data, const std::string& key, ParamType std_type,
                               std::optional<Normalization>& normalization) {
  const YamlNode* node = data.Get(key);
  if (node == nullptr) return absl::OkStatus();
  if (!node->is(YamlNode::Kind::kMap)) {
    normalization = {.origin = node->origin};
    if (node->text == "auto") return absl::OkStatus();
    return Invalid(node->origin, ": write data.", key, " as auto, or as {mean: 0.5, std: 0.25}");
  }
  LS_TRY_ASSIGN(Section section, data.Require(key));
  LS_TRY_ASSIGN(const Attrs attrs,
                section.Read({{{"mean", kFloats, 0.0}, {"std", std_type, 1.0, {.min = 1e-30}}}}));
  normalization = {attrs.GetFloats("mean"),
                   std_type == kFloats ? attrs.GetFloats("std") : Floats{attrs.GetFloat("std")},
                   section.origin()};
  return absl::OkStatus();
}

absl::StatusOr<Augmentation> ReadAugmentation(const Section& data) {
  if (!data.Get("augment")->is(YamlNode::Kind::kMap)) {
    return Invalid(data.OriginOf("augment"),
                   ": write data.augment as {flip: true, crop_padding: 2}");
  }
  LS_TRY_ASSIGN(Section augment, data.Require("augment"));
  LS_TRY_ASSIGN(const Attrs attrs,
                augment.Read({{Flag("flip", false), {"crop_padding", kInt, 0, kSizeOrZero}}}));
  return Augmentation{attrs.GetBool("flip"), attrs.GetInt("crop_padding"), augment.origin()};
}

// Weights that lie in a run folder, or in one of its checkpoints, bring that run's record.
std::string FindRecord(const Section& root) {
  const YamlNode* model = root.Get("model");
  const YamlNode* weights = model != nullptr ? model->Find("weights") : nullptr;
  if (weights == nullptr) return "";
  const absl::StatusOr<Attr> path = ReadValue(Optional("weights", kPath), *weights);
  if (!path.ok()) return "";
  fs::path folder = fs::path(std::get<std::string>(*path)).parent_path();
  if (folder.parent_path().filename() == "checkpoints" && !RecordIn(folder)) {
    folder = folder.parent_path().parent_path();
  }
  return RecordIn(folder).value_or("");
}

}  // namespace

std::optional<std::string> RecordIn(const std::string& run_folder) {
  const fs::path folder = run_folder;
  std::error_code ignored;
  if (!fs::exists(folder / "job.yaml", ignored) || !fs::exists(folder / "data.json", ignored)) {
    return std::nullopt;
  }
  return folder / "data.json";
}

absl::Status ReadData(const Section& root, DataSpec& spec) {
  LS_TRY_ASSIGN(Section data, root.Require("data"));
  LS_TRY_ASSIGN(
      const Attrs attrs,
      data.Read({.params = {Flag("shuffle", true), Flag("drop_last", false)},
                 .nested = {"train", "eval", "normalize", "normalize_targets", "augment"}}));
  spec.shuffle = attrs.GetBool("shuffle");
  spec.drop_last = attrs.GetBool("drop_last");
  LS_TRY_ASSIGN(spec.train, ReadSource(data, nullptr));
  if (data.Get("eval") != nullptr) {
    LS_TRY_ASSIGN(spec.eval, ReadSource(data, &spec.train));
  }
  LS_TRY(ReadNormalization(data, "normalize", kFloats, spec.normalize));
  LS_TRY(ReadNormalization(data, "normalize_targets", kFloat, spec.normalize_targets));
  if (data.Get("augment") != nullptr) {
    LS_TRY_ASSIGN(spec.augment, ReadAugmentation(data));
  }
  spec.record = FindRecord(root);
  return absl::OkStatus();
}

}  // namespace lockstep
