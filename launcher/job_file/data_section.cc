#include "launcher/job_file/data_section.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "core/base/file.h"
#include "core/data/format_names.h"
#include "core/data/image_settings.h"
#include "core/state/adapters.h"
#include "launcher/job_file/component.h"
#include "launcher/job_file/data_keys.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

template <typename T>
void Take(const Attrs& attrs, std::string_view key, T& value) {
  if (attrs.Has(key)) value = std::get<T>(attrs.Get(key));
}

void TakeKeys(const Keys& keys, const Attrs& attrs, DataSource& source) {
  Take(attrs, "format", source.format);
  Take(attrs, "inputs", source.inputs);
  Take(attrs, "targets", source.targets);
  Take(attrs, "path", source.path);
  Take(attrs, "masks", source.masks);
  Take(attrs, "sequence_length", source.sequence_length);
  Take(attrs, "pack", source.packs);
  Take(attrs, "size", source.image.size);
  Take(attrs, "channels", source.image.channels);
  Take(attrs, "classes", source.image.classes);
  for (const Param& param : ImageSettings()) {
    if (attrs.Has(param.name)) source.image.settings.Set(param.name, attrs.Get(param.name));
  }
  Take(attrs, "target", source.csv.target);
  Take(attrs, "features", source.csv.features);
  Take(attrs, "text", source.csv.text);
  Take(attrs, "id", source.csv.id);
  Take(attrs, "categorical", source.csv.categorical);
  if (attrs.Has("missing")) source.csv.fills_missing = attrs.GetString("missing") == "mean";
  Take(attrs, "exclude", source.csv.exclude);
  if (attrs.Has("missing_target")) {
    source.csv.drops_missing_targets = attrs.GetString("missing_target") == "drop";
  }
  TakeWord(keys, attrs, "totals", source.csv.totals);
  TakeWord(keys, attrs, "decimal", source.csv.decimal);
  Take(attrs, "encoding", source.csv.encoding);
  if (attrs.Has("split")) source.split = attrs.GetFloat("split");
  if (attrs.Has("max_samples")) source.max_samples = attrs.GetInt("max_samples");
}

// Besides a character, this takes the spellings that pandas' users know.
absl::StatusOr<std::optional<char>> ParseSeparator(const std::string& text) {
  if (text == "auto") return std::nullopt;
  if (text == "tab" || text == "\\t") return '\t';
  if (text == "space" || text == "whitespace" || text == "\\s+") return CsvOptions::kSpaces;
  if (text.size() == 1 && text != "\"" &&
      (absl::ascii_ispunct(text[0]) || absl::ascii_isblank(text[0]))) {
    return text[0];
  }
  return Invalid("'separator' must be auto, tab, space, or one punctuation mark such as \";\"");
}

// Reads the keys that say where a CSV file's rows and columns lie.
absl::Status TakeLayout(const Section& section, const Attrs& attrs, CsvOptions& csv) {
  if (attrs.Has("header")) csv.header = attrs.GetBool("header");
  if (csv.header != false) csv.columns.clear();
  Take(attrs, "columns", csv.columns);
  if (csv.header != false && !csv.columns.empty()) {
    return Invalid(section.OriginOf("columns"), ": 'columns' is for a file with no header; set ",
                   "header: false, and to replace a header also skip_rows: 1");
  }
  if (attrs.Has("quotes")) csv.has_quotes = attrs.GetBool("quotes");
  // Each file has its own title, so data.eval does not inherit this.
  csv.skip_rows = attrs.Has("skip_rows") ? attrs.GetInt("skip_rows") : 0;
  if (attrs.Has("separator")) {
    LS_TRY_ASSIGN(csv.separator,
                  At(section.OriginOf("separator"), ParseSeparator(attrs.GetString("separator"))));
  }
  return absl::OkStatus();
}

// The evaluation file is read with the training file's column settings. data.eval may repeat those
// keys, but not change them.
absl::Status CheckSameColumns(const Section& section, const CsvOptions& train,
                              const CsvOptions& eval) {
  for (const auto& [key, is_same] : {std::pair{"target", train.target == eval.target},
                                     {"features", train.features == eval.features},
                                     {"text", train.text == eval.text},
                                     {"exclude", train.exclude == eval.exclude},
                                     {"categorical", train.categorical == eval.categorical},
                                     {"missing", train.fills_missing == eval.fills_missing}}) {
    if (is_same) continue;
    return Invalid(section.OriginOf(key), ": data.eval has another '", key,
                   "' than data.train, but both are read alike; set it in data.train alone");
  }
  return absl::OkStatus();
}

absl::Status CheckTextKeys(const Section& section, const DataSource& source) {
  const Strings& text = source.csv.text;
  if (text.empty() && section.Get("sequence_length") != nullptr) {
    return Invalid(section.OriginOf("sequence_length"),
                   ": 'sequence_length' is for a column of text; set 'text', or remove it");
  }
  if (text.size() > 2)
    return Invalid(section.OriginOf("text"), ": 'text' must be one column, or a pair");
  for (const char* key : {"features", "exclude", "missing"}) {
    if (text.empty() || section.Get(key) == nullptr) continue;
    return Invalid(section.OriginOf(key), ": with 'text', no column is a feature; remove '", key,
                   "'");
  }
  return absl::OkStatus();
}

// If the section gives a map for the setting `name`, makes that a part of `keys`, and returns true.
bool TakesMap(const Section& section, const std::string& name, Keys& keys) {
  if (section.Get(name) == nullptr || !section.Get(name)->is(YamlNode::Kind::kMap)) return false;
  std::erase_if(keys.settings, [&](const Keys::Setting& one) { return one.param.name == name; });
  keys.parts.push_back({name});
  return true;
}

absl::StatusOr<std::vector<NamedArray>> ReadNamedInputs(const Section& source) {
  Keys keys;
  for (const YamlNode& entry : source.Get("inputs")->children) {
    if (entry.deletes) continue;
    if (entry.key.empty()) return Invalid(entry.origin, ": an input's name is empty; write one");
    keys.settings.push_back({Required(entry.key, ParamType::kPath)});
  }
  if (keys.settings.empty())
    return Invalid(source.OriginOf("inputs"), ": 'inputs' is empty; write it as {x: x.npy}");
  std::erase_if(source.Get("inputs")->children, [](const YamlNode& e) { return e.deletes; });
  LS_TRY_ASSIGN(Section inputs, source.Require("inputs"));
  LS_TRY_ASSIGN(const Attrs paths, inputs.Read(keys));
  std::vector<NamedArray> arrays;
  arrays.reserve(keys.settings.size());
  for (const auto& [param, meaning] : keys.settings)
    arrays.push_back({param.name, paths.GetString(param.name)});
  return arrays;
}

absl::StatusOr<Keys> FindKeys(const Section& section, const DataSource* train) {
  if (section.Get("split") != nullptr) {
    if (train == nullptr || section.Get("format") != nullptr) {
      return Invalid(section.OriginOf("split"),
                     ": to hold out a part of data.train, write data.eval as just {split: 0.1}");
    }
    return SplitKeys();
  }
  const auto inherited = train != nullptr ? std::optional(train->format) : std::nullopt;
  LS_TRY_ASSIGN(const std::string format, section.Peek(FormatParam(inherited)));
  return SourceKeys(format, inherited);
}

// Reads data.train if `train` is null, and otherwise data.eval.
absl::StatusOr<DataSource> ReadSource(const Section& data, const DataSource* train,
                                      bool needs_targets) {
  LS_TRY_ASSIGN(Section section, data.Require(train == nullptr ? "train" : "eval"));
  LS_TRY_ASSIGN(Keys keys, FindKeys(section, train));
  if (!needs_targets) keys = WithOptionalTargets(std::move(keys));
  const auto inherited = train != nullptr ? std::optional(train->format) : std::nullopt;
  const bool has_names = section.Get("split") == nullptr &&
                         section.Peek(FormatParam(inherited)).value_or("") == "npy" &&
                         TakesMap(section, "inputs", keys);
  LS_TRY_ASSIGN(const Attrs attrs, section.Read(keys));
  DataSource source;
  if (train != nullptr) {
    source = {.sequence_length = train->sequence_length,
              .packs = train->packs,
              .csv = train->csv,
              .image = train->image};
  }
  TakeKeys(keys, attrs, source);
  LS_TRY(TakeLayout(section, attrs, source.csv));
  if (has_names) {
    LS_TRY_ASSIGN(source.named_inputs, ReadNamedInputs(section));
  }
  if (IsTableFormat(source.format)) LS_TRY(CheckTextKeys(section, source));
  // Errors about the files point at a --set, if one changed them.
  source.origin = section.origin();
  for (const char* changed : {"format", "inputs", "targets", "path", "masks", "split"}) {
    if (section.IsFromSetting(changed)) source.origin = section.OriginOf(changed);
  }
  if (source.image.channels == 2) {
    return Invalid(section.OriginOf("channels"), ": 'channels' must be 1 for grey or 3 for colour");
  }
  if (train != nullptr && IsTableFormat(train->format)) {
    LS_TRY(CheckSameColumns(section, train->csv, source.csv));
  }
  return source;
}

absl::Status ReadNormalization(const Section& data, const std::string& key,
                               std::optional<Normalization>& normalization) {
  const YamlNode* node = data.Get(key);
  if (node == nullptr) return absl::OkStatus();
  if (!node->is(YamlNode::Kind::kMap)) {
    normalization = {.origin = node->origin};
    if (node->text == "auto") return absl::OkStatus();
    return Invalid(node->origin, ": write data.", key, " as auto, or as {mean: 0.5, std: 0.25}");
  }
  LS_TRY_ASSIGN(Section section, data.Require(key));
  LS_TRY_ASSIGN(const Attrs attrs, section.Read(NormalizeKeys()));
  normalization = {attrs.GetFloats("mean"), attrs.GetFloats("std"), section.origin()};
  return absl::OkStatus();
}

absl::StatusOr<ResizedCrop> ReadResizedCrop(const Section& augment) {
  LS_TRY_ASSIGN(Section section, augment.Require("random_resized_crop"));
  LS_TRY_ASSIGN(const Attrs attrs, section.Read(ResizedCropKeys()));
  ResizedCrop crop;
  for (const auto& [key, range] : {std::pair{"scale", &crop.scale}, {"ratio", &crop.ratio}}) {
    const Floats& given = attrs.GetFloats(key);
    if (given.size() != 2 || given[0] > given[1]) {
      return Invalid(section.OriginOf(key), ": '", key,
                     "' must be the least and then the greatest value, as in [0.75, 1]");
    }
    *range = {given[0], given[1]};
  }
  return crop;
}

absl::StatusOr<Augmentation> ReadAugmentation(const Section& data) {
  if (!data.Get("augment")->is(YamlNode::Kind::kMap)) {
    return Invalid(data.OriginOf("augment"),
                   ": write data.augment as {flip: true, crop_padding: 2}");
  }
  LS_TRY_ASSIGN(Section augment, data.Require("augment"));
  Keys keys = AugmentKeys();
  const bool has_crop_settings = TakesMap(augment, "random_resized_crop", keys);
  LS_TRY_ASSIGN(const Attrs attrs, augment.Read(keys));
  Augmentation read = {attrs.GetBool("flip"), attrs.GetInt("crop_padding"), augment.origin()};
  if (has_crop_settings) {
    LS_TRY_ASSIGN(read.random_resized_crop, ReadResizedCrop(augment));
  } else if (attrs.Has("random_resized_crop") && attrs.GetBool("random_resized_crop")) {
    read.random_resized_crop = ResizedCrop();
  }
  return read;
}

// Returns the data record of the run that holds a file of weights, or an empty string. The file may
// be in the run's folder, in one of its checkpoints or in its export.
std::string RecordBeside(const fs::path& weights) {
  fs::path folder = weights.parent_path();
  if ((folder.filename() == "huggingface" || folder.filename() == "adapter") && !RecordIn(folder)) {
    folder = folder.parent_path();
  } else if (folder.parent_path().filename() == "checkpoints" && !RecordIn(folder)) {
    folder = folder.parent_path().parent_path();
  }
  return RecordIn(folder).value_or("");
}

// Returns the data record of the run that holds the path in the model's `key`, or an empty string.
// For a folder, `file` names the weights in it. Returns nothing if the key is absent.
std::optional<std::string> RecordOf(const YamlNode& model, const char* key, const char* file) {
  const YamlNode* node = model.Find(key);
  if (node == nullptr || node->is(YamlNode::Kind::kNull)) return std::nullopt;
  const absl::StatusOr<Attr> value = ReadValue(Optional(key, ParamType::kPath), *node);
  if (!value.ok()) return "";
  fs::path weights = std::get<std::string>(*value);
  if (file != nullptr) weights /= file;
  // A link to the weights is followed first, since it may lie in another run's folder.
  std::error_code error;
  const fs::path target = fs::canonical(weights, error);
  const std::string linked = error ? "" : RecordBeside(target);
  return linked.empty() ? RecordBeside(weights) : linked;
}

// Returns the data record of the run that the job's weights come from, or an empty string.
std::string FindRecord(const Section& root) {
  const YamlNode* model = root.Get("model");
  if (model == nullptr) return "";
  const std::optional<std::string> of_weights = RecordOf(*model, "weights", nullptr);
  if (!of_weights.value_or("").empty()) return *of_weights;
  std::string of_adapter = RecordOf(*model, "adapter", peft_file::kWeights).value_or("");
  if (of_weights || !of_adapter.empty()) return of_adapter;
  return RecordOf(*model, "pretrained", "model.safetensors").value_or("");
}

}  // namespace

std::optional<std::string> RecordIn(const std::string& run_folder) {
  const fs::path folder = run_folder;
  if (!Exists(folder / "job.yaml") || !Exists(folder / "data.json")) return std::nullopt;
  return folder / "data.json";
}

absl::Status ReadData(const Section& root, DataSpec& spec) {
  LS_TRY_ASSIGN(Section data, root.Require("data"));
  LS_TRY_ASSIGN(spec.tokenizer, ReadFolder(data, "tokenizer"));
  LS_TRY_ASSIGN(const Attrs attrs, data.Read(DataKeys()));
  spec.shuffle = attrs.GetBool("shuffle");
  spec.drop_last = attrs.GetBool("drop_last");
  Take(attrs, "tokenize", spec.tokenizes);
  LS_TRY_ASSIGN(spec.train, ReadSource(data, nullptr, spec.needs_targets));
  if (data.Get("eval") != nullptr) {
    LS_TRY_ASSIGN(spec.eval, ReadSource(data, &spec.train, spec.needs_targets));
  }
  LS_TRY(ReadNormalization(data, "normalize", spec.normalize));
  LS_TRY(ReadNormalization(data, "normalize_targets", spec.normalize_targets));
  if (data.Get("augment") != nullptr) {
    LS_TRY_ASSIGN(spec.augment, ReadAugmentation(data));
  }
  spec.record = FindRecord(root);
  Take(attrs, "refit", spec.refits);
  return absl::OkStatus();
}

void SuitChatsToModel(const Attrs& config, const Attrs& loss, DataSpec& spec) {
  int64_t length = 2048;
  for (const char* key : {"max_position_embeddings", "n_positions"}) {
    if (config.Has(key)) length = std::min(length, config.GetInt(key));
  }
  for (DataSource* source : {&spec.train, spec.eval ? &*spec.eval : nullptr}) {
    if (source != nullptr && source->format == "chat" && source->sequence_length == 0)
      source->sequence_length = length;
  }
  const auto ignored = loss.entries().find("ignore_index");
  if (ignored != loss.entries().end() && std::holds_alternative<int64_t>(ignored->second))
    spec.ignored_target = std::get<int64_t>(ignored->second);
}

}  // namespace lockstep
