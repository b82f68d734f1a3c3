#include "launcher/run/generation_config.h"

#include <algorithm>
#include <filesystem>

#include "core/base/file.h"
#include "core/state/seal.h"
#include "launcher/job_file/decoder_config.h"
#include "launcher/job_file/published_config.h"
#include "launcher/run/export_folder.h"
#include "launcher/run/model_export.h"
#include "launcher/run/names.h"
#include "ops/models/language_model.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

fs::path FolderOfSettings(const Job& job) {
  if (job.data.record.empty()) return job.model.pretrained;
  const fs::path run = fs::path(job.data.record).parent_path();
  for (const fs::path& folder : {run / run_file::kExport, run}) {
    if (Exists(folder / run_file::kGeneration) && !IsCustomExport(folder)) return folder;
  }
  return job.model.pretrained;
}

// Gives an empty object for a missing file.
absl::StatusOr<Json> ReadSettingsIn(const fs::path& folder, const char* name) {
  if (folder.empty() || !Exists(folder / name)) return Json::object();
  return ReadJsonObject(folder / name);
}

Ints TokenIdsOf(const Attrs& config, const char* key) {
  if (!config.Has(key)) return {};
  const auto* one = std::get_if<int64_t>(&config.Get(key));
  return one != nullptr ? Ints{*one} : config.GetInts(key);
}

void SetTokenIds(Json& settings, const char* key, const Ints& ids) {
  settings.erase(key);
  if (!ids.empty()) settings[key] = ids.size() == 1 ? Json(ids.front()) : Json(ids);
}

}  // namespace

Ints TokenIdsIn(const Json& settings, const char* key) {
  Ints ids;
  for (const Json& id : settings.value(key, Json())) {  // A number counts as a list of one.
    if (id.is_number_integer()) ids.push_back(id.get<int64_t>());
  }
  return ids;
}

absl::StatusOr<GenerationConfig> ReadGenerationConfig(const Job& job, const Tokenizer& tokenizer) {
  const fs::path folder = FolderOfSettings(job);
  Json config = ReadSettingsIn(folder, "config.json").value_or(Json::object());
  TakeTextConfig(config);
  if (!folder.empty()) LS_TRY(VerifyExport(folder, run_file::kGeneration));
  LS_TRY_ASSIGN(Json published, ReadSettingsIn(folder, run_file::kGeneration));
  published.erase(kJsonSeal);
  GenerationConfig result = {Json::object()};
  Json& settings = result.settings;
  for (const auto& [key, value] : (published.empty() ? config : published).items()) {
    if (value.is_null() || (published.empty() && !Matches({GenerationKeys()}, key))) continue;
    settings[key] = value;
    result.path = folder / (published.empty() ? "config.json" : run_file::kGeneration);
  }

  const auto is_changed = [&](const char* key) {
    const auto names_it = [&](const std::string& change) { return change.starts_with(key); };
    return std::ranges::any_of(job.model.overrides, names_it) ||
           (!config.empty() && TokenIdsIn(config, key) != TokenIdsOf(job.model.config, key));
  };
  for (const char* key : {"bos_token_id", "pad_token_id", "eos_token_id"}) {
    if (is_changed(key) || !settings.contains(key)) {
      SetTokenIds(settings, key, TokenIdsOf(job.model.config, key));
    }
  }
  if (is_changed("eos_token_id")) return result;
  Ints ends = TokenIdsIn(settings, "eos_token_id");
  for (const int64_t id : tokenizer.end_ids) {
    if (std::ranges::count(ends, id) == 0) ends.push_back(id);
  }
  SetTokenIds(settings, "eos_token_id", ends);
  return result;
}

}  // namespace lockstep
