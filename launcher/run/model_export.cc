#include "launcher/run/model_export.h"

#include <set>

#include "core/state/weights_file.h"
#include "launcher/job_file/published_config.h"
#include "launcher/job_file/published_vision.h"
#include "launcher/run/generation_config.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Files = ExportFolder::Files;

// A key of the config that says how the model differs from the one that its weights were made for.
constexpr const char* kOverrides = "lockstep_overrides";
// A key that is true in the config of a custom export.
constexpr const char* kCustom = "lockstep_custom";

std::string FormatExported(const Json& settings) {
  return settings.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

// Gives the tokenizer's files. Its own config.json gives way to the model's, which therefore has to
// name the class that transformers would have chosen by that file.
Files TakeTokenizer(const Tokenizer& tokenizer, Json& config) {
  Files files = tokenizer.files;
  const Json own = Json::parse(files[kModelExport.config], nullptr, /*allow_exceptions=*/false);
  files.erase(kModelExport.config);
  if (own.contains("tokenizer_class")) {
    config["tokenizer_class"] = own["tokenizer_class"];
  } else if (!tokenizer.class_name.empty() &&
             !(own.contains("model_type") && own["model_type"] == config["model_type"])) {
    config["tokenizer_class"] = tokenizer.class_name;
  }
  return files;
}

absl::Status AddGenerationConfig(const ModelExport& source, Json& config, Files& files) {
  LS_TRY_ASSIGN(const GenerationConfig generation,
                ReadGenerationConfig(source.job, source.record.tokenizer));
  if (!generation.path.empty()) {
    files[run_file::kGeneration] = generation.Format();
  } else if (generation.settings.contains("eos_token_id")) {
    config["eos_token_id"] = generation.settings["eos_token_id"];
  }
  return absl::OkStatus();
}

// A run's earlier export keeps its files, unless they are known to belong to another tokenizer.
bool OutlivesExport(const ModelExport& source, const ExportFolder& folder,
                    const std::string& name) {
  const DataRecord& record = source.record;
  const bool knows_tokens = !record.tokenizer.empty() || record.format == "text";
  const fs::path own = fs::path(source.job.data.record).parent_path() / run_file::kExport;
  std::error_code ignored;
  return !source.job.data.record.empty() && fs::equivalent(folder.path(), own, ignored) &&
         !(knows_tokens && IsTokenizerFile(name));
}

}  // namespace

const FamilyDef* FamilyToExport(const Registry& registry, const ModelSpec& spec) {
  const FamilyDef* family = registry.Find<FamilyDef>(spec.family).value_or(nullptr);
  return family != nullptr && !(family->architecture.empty() && family->head.empty()) ? family
                                                                                      : nullptr;
}

absl::Status ModelExport::WriteTo(const ExportFolder& folder,
                                  ExportFolder::WriteWeights write_weights) const {
  const ModelSpec& spec = job.model;
  const FamilyDef& family = *FamilyToExport(model.graph.registry(), spec);
  const bool is_classifier = !family.head.empty();
  Json config = is_classifier ? DescribeForTimm(spec, record, model.layers.back().output.back())
                              : MakePublishedConfig(spec, family);
  if (dtype == DType::kBF16) config["torch_dtype"] = "bfloat16";
  if (!spec.overrides.empty()) config[kOverrides] = spec.overrides;
  if (!is_copy_of_result) config[kCustom] = true;
  Files files = TakeTokenizer(record.tokenizer, config);
  // The weights are worth having even if the published settings cannot be read.
  if (const absl::Status added =
          is_classifier ? absl::OkStatus() : AddGenerationConfig(*this, config, files);
      !added.ok()) {
    folder.Warning(
        absl::StrCat(folder.path().string(), " has no settings for generation: ", added.message()));
  }
  std::set<std::string> names;
  for (const auto& [name, contents] : files) names.insert(name);
  Strings outdated;
  for (const std::string& name : folder.ListedFiles()) {
    if (files.contains(name) || OutlivesExport(*this, folder, name)) {
      names.insert(name);
    } else {
      outdated.push_back(name);
    }
  }
  config[kExportMark] = names;
  files[kModelExport.config] = FormatExported(config);
  LS_TRY(folder.Replace(files, outdated, write_weights));
  if (!is_classifier && !spec.pretrained.empty() && !Exists(spec.pretrained) &&
      !names.contains(run_file::kGeneration)) {
    folder.Warning(absl::StrCat(spec.pretrained, " has gone, so ", folder.path().string(),
                                " lacks any ", run_file::kGeneration,
                                names.empty() ? " and tokenizer" : "",
                                " that it had; copy those files there"));
  }
  return absl::OkStatus();
}

std::string ModelExport::Announce(const std::string& folder) const {
  const bool is_classifier = !FamilyToExport(model.graph.registry(), job.model)->head.empty();
  return absl::StrCat("Saved ", folder, is_classifier ? " in timm's form" : " for from_pretrained");
}

absl::Status WriteImportedExport(const fs::path& saved, const DataRecord& record,
                                 const ExportFolder& folder) {
  LS_TRY_ASSIGN(Json config, ReadJsonObject(saved / kModelExport.config));
  LS_TRY_ASSIGN(const WeightsFile weights, WeightsFile::Map(saved / kModelExport.weights));
  Files files = TakeTokenizer(record.tokenizer, config);
  if (!record.tokenizer.empty()) {
    // Texts were cut to the rows' length, and truncation=True should cut them alike.
    std::string& text = files["tokenizer_config.json"];
    Json settings = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!settings.is_object()) settings = Json::object();
    settings["model_max_length"] = NumElements(record.input_shape);
    text = FormatExported(settings);
  }
  if (Exists(saved / kImageProcessorFile)) {
    LS_TRY_ASSIGN(files[kImageProcessorFile], ReadFile(saved / kImageProcessorFile, 1 << 20));
  }
  Strings outdated = folder.ListedFiles();
  std::erase_if(outdated, [&](const std::string& name) { return files.contains(name); });
  config[kExportMark] = Json::array();
  for (const auto& [name, contents] : files) config[kExportMark].push_back(name);
  config[kCustom] = true;  // Its tensors may have other names than the run's.
  files[kModelExport.config] = FormatExported(config);
  return folder.Replace(files, outdated,
                        [&](const fs::path& path) { return SealIntoFile(path, weights.tensors); });
}

bool IsCustomExport(const fs::path& folder) {
  return ReadJsonObject(folder / kModelExport.config).value_or(Json::object()).contains(kCustom);
}

}  // namespace lockstep
