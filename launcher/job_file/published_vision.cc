#include "launcher/job_file/published_vision.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "core/base/file.h"
#include "core/model/model_family.h"
#include "launcher/job_file/component.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// Removes a key and returns its value, which is null if it is absent.
Json TakeOut(Json& map, const std::string& key) {
  Json value = std::move(map[key]);
  map.erase(key);
  return value;
}

// Reads a size of transformers' image processors as [height, width].
Json SidesOf(const Json& size) {
  if (size.is_object() && !size.contains("shortest_edge")) {
    return {size.at("height").get<int>(), size.at("width").get<int>()};
  }
  const int side = size.is_object() && size.size() == 1 ? size.at("shortest_edge") : size;
  return {side, side};
}

// Gives the keys of pretrained_cfg for the way in which `processor` resizes and crops.
absl::StatusOr<Json> TranslateGeometry(Json& processor) {
  constexpr int kLeastSquashedSide = 384;  // From here on, ConvNext's processor does not crop.
  const Json size = TakeOut(processor, "size");
  const Json crop_pct = TakeOut(processor, "crop_pct");
  const Json crop_size = TakeOut(processor, "crop_size");
  const bool crops = TakeOut(processor, "do_center_crop") != false && !crop_size.is_null();
  if (size.is_null()) return Json::object();
  const Json scaled = SidesOf(size);
  const Json kept = crops ? SidesOf(crop_size) : scaled;
  bool squashes = size.contains("height") || (!crops && size.is_number());
  double fraction = kept[0].get<double>() / scaled[0].get<double>();
  if (!crop_pct.is_null()) {
    squashes = scaled[0] >= kLeastSquashedSide;
    fraction = squashes ? 1 : crop_pct.get<double>();
  } else if (!crops && !squashes) {
    return Invalid(
        "'size' without a crop gives each image its own shape, which is not implemented");
  } else if (kept[1].get<double>() / scaled[1].get<double>() != fraction) {
    return Invalid("a 'crop_size' of another shape than 'size' is not implemented");
  } else if (kept[0].get<double>() / fraction < scaled[0]) {
    fraction = std::nextafter(fraction, 0.0);  // The quotient is rounded down to the scaled size.
  }
  return Json{{"input_size", {3, kept[0], kept[1]}},
              {"crop_pct", fraction},
              {"crop_mode", squashes ? "squash" : "center"},
              {"crop_rounding", "down"}};
}

// Adds to `inputs`, which is pretrained_cfg, what the image processor's file says.
absl::Status AddProcessor(const std::string& path, Json& inputs) {
  constexpr int kMaxDepth = 4;
  LS_TRY_ASSIGN(const std::string text, ReadFile(path, 1 << 20));
  try {
    const auto shallow = [](int depth, Json::parse_event_t, const Json&) {
      return depth <= kMaxDepth;
    };
    LS_TRY_ASSIGN(const Json stated, TranslateProcessor(Json::parse(text, shallow)));
    for (const auto& [key, value] : stated.items()) {
      if (inputs.emplace(key, value).first.value() == value) continue;
      return Invalid("it gives the ", key, " as ", value.dump(), ", but config.json as ",
                     inputs[key].dump());
    }
  } catch (const Json::exception&) {
    return Invalid("it does not hold an image processor's settings");
  }
  return absl::OkStatus();
}

// Labels are a list, or a map from each output's number. A number that the map lacks names itself.
Json ListLabels(const Json& labels, const Json& outputs) {
  constexpr int64_t kMaxLabels = 100'000;
  if (!labels.is_object()) return labels;
  const int64_t count = outputs.is_number_integer() ? outputs.get<int64_t>() : labels.size();
  Json names = Json::array();
  for (int64_t i = 0; i < std::min(count, kMaxLabels); ++i) {
    const std::string number = absl::StrCat(i);
    names.push_back(labels.contains(number) ? labels[number] : Json(number));
  }
  return names;
}

void TranslateLabels(Json& config, Json& inputs) {
  Json labels;
  for (const Json& stated : {TakeOut(inputs, "label_names"), TakeOut(config, "id2label"),
                             TakeOut(config, "label_names")}) {
    if (!stated.empty()) labels = ListLabels(stated, config["num_classes"]);
  }
  // transformers makes these names up for a model that has none.
  const bool are_made_up = labels.is_array() && labels.front() == "LABEL_0";
  if (!are_made_up) config["label_names"] = labels;
}

// Moves the keys of `inputs` into `config`. One that is unknown keeps its name, and so is refused.
void TranslateInputs(Json inputs, Json& config) {
  const Json defaults = {{"input_size", {3, 224, 224}}, {"interpolation", "bicubic"},
                         {"crop_pct", 0.875},           {"crop_mode", "center"},
                         {"crop_rounding", nullptr},    {"mean", {0.485, 0.456, 0.406}},
                         {"std", {0.229, 0.224, 0.225}}};
  for (const auto& [key, fallback] : defaults.items()) {
    const Json value = TakeOut(inputs, key);
    if (value.is_null() && fallback.is_null()) continue;
    config[absl::StrCat(kImagePrefix, key)] = value.is_null() ? fallback : value;
  }
  Json& size = config["image_size"] = TakeOut(config, "image_input_size");
  if (size.is_array() && size.size() == 3) size.erase(0);
  // timm's own evaluation transform takes the test_ settings only when it is asked to.
  const Patterns idle = {{"architecture",
                          "classifier",
                          "custom_load",
                          "description",
                          "file",
                          "first_conv",
                          "fixed_input_size",
                          "hf_hub_*",
                          "label_descriptions",
                          "license",
                          "min_input_size",
                          "notes",
                          "num_classes",
                          "origin_url",
                          "paper_*",
                          "pool_size",
                          "source",
                          "tag",
                          "test_crop_pct",
                          "test_input_size",
                          "url"}};
  for (const auto& [key, value] : inputs.items()) {
    if (!Matches(idle, key) && value != 0) config[key] = value;
  }
}

Floats ForEachChannel(const Floats& values, int64_t channels, double white) {
  Floats all(channels);
  for (int64_t c = 0; c < channels; ++c) all[c] = values[c % values.size()] / white;
  return all;
}

}  // namespace

absl::StatusOr<Json> TranslateProcessor(Json processor) {
  if (processor.contains("data_config")) return processor["data_config"];  // It wraps timm's own.
  LS_TRY_ASSIGN(Json inputs, TranslateGeometry(processor));
  if (const Json filter = TakeOut(processor, "resample"); !filter.is_null()) {
    inputs["interpolation"] = filter == 2 ? "bilinear" : filter == 3 ? "bicubic" : filter.dump();
  }
  const bool normalizes = TakeOut(processor, "do_normalize") != false;
  for (const auto& [key, neutral] : {std::pair<std::string, int>{"mean", 0}, {"std", 1}}) {
    const Json values = TakeOut(processor, "image_" + key);
    if (!normalizes || !values.is_null()) {
      inputs[key] = normalizes ? values : Json(Ints(3, neutral));
    }
  }
  const Json fixed = {{"do_resize", true},          {"do_rescale", true},
                      {"do_convert_rgb", true},     {"rescale_factor", 1 / 255.0},
                      {"default_to_square", false}, {"data_format", "channels_first"}};
  for (const auto& [key, value] : processor.items()) {
    const bool is_idle = key.ends_with("_type") || key.ends_with("_class") || value.is_null() ||
                         (fixed.contains(key) ? value == fixed[key] : value == false);
    if (!is_idle) return Invalid("'", key, "' as ", value.dump(), " is not implemented");
  }
  return inputs;
}

bool IsPlainTimmResNet(const Json& config, bool ignores_options) {
  const Json& architecture = config.at("architecture");
  if (architecture != "resnet18" && architecture != "resnet34" && architecture != "resnet50")
    return false;
  const Json arguments = config.value("model_args", Json());
  const Json pool = config.value("global_pool", Json());
  return ignores_options || (arguments.size() == (arguments.contains("in_chans") ? 1 : 0) &&
                             (pool.is_null() || pool == "avg"));
}

absl::Status TranslateTimm(const std::string& folder, Json& config) {
  const std::string path = fs::path(folder) / "config.json";
  const bool is_resnet = IsPlainTimmResNet(config, /*ignores_options=*/true);
  const std::string architecture = TakeOut(config, "architecture");
  if (!is_resnet) {
    return Invalid(path, ": the architecture '", architecture,
                   "' is not implemented; choose resnet18, resnet34 or resnet50");
  }
  config["model_type"] = "resnet";
  config["depth"] = std::stoi(architecture.substr(architecture.size() - 2));
  // The data gives the number of channels, and the weights are checked against it.
  if (config["model_args"].is_object()) config["model_args"].erase("in_chans");
  Json inputs = TakeOut(config, "pretrained_cfg");
  if (inputs.is_null()) inputs = Json::object();
  if (!inputs.is_object())
    return Invalid(path, ": 'pretrained_cfg' must be a map; download it again");
  if (const std::string processor = fs::path(folder) / "preprocessor_config.json";
      Exists(processor)) {
    if (const absl::Status added = AddProcessor(processor, inputs); !added.ok()) {
      return Invalid(processor, ": ", added.message(),
                     "; correct that file, or remove it to go by config.json alone");
    }
  }
  TranslateLabels(config, inputs);
  TranslateInputs(std::move(inputs), config);
  return absl::OkStatus();
}

absl::Status TakeImageDefaults(const Section& section, const Attrs& config, DataSpec& data) {
  if (config.Has("image_mean") != config.Has("image_std")) {
    return Invalid(section.origin(), ": set both 'image_mean' and 'image_std', or neither");
  }
  if (config.Has("image_mean")) {
    data.image_statistics = {config.GetFloats("image_mean"), config.GetFloats("image_std"),
                             section.OriginOf("image_mean")};
  }
  if (config.Has("image_size")) data.image_size = config.GetInts("image_size");
  for (const char* name : kPublishedImageSettings) {
    const std::string key = absl::StrCat(kImagePrefix, name);
    if (config.Has(key)) data.image_defaults.Set(name, config.Get(key));
  }
  data.label_names = OptionalStrings(config, "label_names");
  return absl::OkStatus();
}

absl::Status TakeImageDefaults(const Json& inputs, const std::string& origin, DataSpec& data) {
  Json config = Json::object();
  TranslateInputs(inputs, config);
  LS_TRY_ASSIGN(YamlNode tree, ParseYaml(config.dump(), origin, /*with_lines=*/false));
  LS_TRY_ASSIGN(Section section, Section::Of(tree, "the settings for images"));
  Params params = {Optional("image_size", ParamType::kIntPair, {1, 16384}),
                   Optional("image_mean", ParamType::kFloats),
                   Optional("image_std", ParamType::kFloats, kPositive)};
  for (const char* name : kPublishedImageSettings)
    params.emplace_back(ImageSetting(name)).name = absl::StrCat(kImagePrefix, name);
  LS_TRY_ASSIGN(const Attrs attrs, section.Read(ConfigKeys(params)));
  return TakeImageDefaults(section, attrs, data);
}

Json DescribeImages(const DataRecord& record) {
  const int64_t channels = record.input_shape.front();
  const Normalization scale = record.normalization.value_or(Normalization{{0}, {1}});
  Json inputs = {{"input_size", record.input_shape},
                 {"interpolation", "bilinear"},
                 {"crop_pct", 1.0},
                 {"crop_mode", "center"},
                 {"mean", ForEachChannel(scale.mean, channels, record.images.white)},
                 {"std", ForEachChannel(scale.std, channels, record.images.white)}};
  for (const char* name : kPublishedImageSettings) {
    if (!record.images.settings.Has(name)) continue;
    std::visit([&](const auto& held) { inputs[name] = held; }, record.images.settings.Get(name));
  }
  return inputs;
}

Json DescribeForTimm(const ModelSpec& spec, const DataRecord& record, int64_t outputs) {
  const int64_t channels = record.input_shape.front();
  Json inputs = DescribeImages(record);
  inputs.update({{"num_classes", outputs}, {"first_conv", "conv1"}, {"classifier", "fc"}});
  Json config = {{"architecture", absl::StrCat("resnet", spec.config.GetInt("depth"))},
                 {"num_classes", outputs}};
  // What timm has no key for stands beside its keys, under the family's name for it.
  for (const char* name : {"alpha", "crop_rounding"}) {
    if (inputs.contains(name)) config[absl::StrCat(kImagePrefix, name)] = TakeOut(inputs, name);
  }
  config["width"] = spec.config.GetInt("width");
  if (channels != 3) config["model_args"] = {{"in_chans", channels}};
  if (!record.class_names.empty()) config["label_names"] = record.class_names;
  config["pretrained_cfg"] = std::move(inputs);
  return config;
}

bool KeepVisionSettings(const YamlNode& earlier, YamlNode& job) {
  YamlNode& model = *job.Find("model");
  const YamlNode* earlier_model = earlier.Find("model");
  const YamlNode* had = earlier_model != nullptr ? earlier_model->Find("config") : nullptr;
  if (had == nullptr || model.Find("pretrained") == nullptr) return false;
  YamlNode& config = *model.Find("config");
  const size_t dropped = std::erase_if(config.children, [&](const YamlNode& entry) {
    return (entry.key.starts_with(kImagePrefix) || entry.key == "label_names") &&
           entry.origin.ends_with("/config.json") && had->Find(entry.key) == nullptr;
  });
  const YamlNode* classes = had->Find(FamilyDef::kClasses);
  if (classes == nullptr || config.Find(FamilyDef::kClasses) != nullptr) return dropped > 0;
  config.Put(*classes);
  return true;
}

}  // namespace lockstep
