#include "launcher/run/export.h"

#include <iostream>

#include "core/model/model_family.h"
#include "launcher/run/names.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kConfig = "config.json";
// A key of the config that tells our folders apart. It lists the files that we have copied there.
constexpr const char* kMark = "lockstep_export";
constexpr std::array kCopiedFiles = {"added_tokens.json",
                                     "chat_template.jinja",
                                     "chat_template.json",
                                     "generation_config.json",
                                     "merges.txt",
                                     "special_tokens_map.json",
                                     "tokenizer.json",
                                     "tokenizer.model",
                                     "tokenizer_config.json",
                                     "vocab.json"};

// Gives no object if the file is missing or damaged.
Json ReadConfig(const fs::path& folder) {
  return Json::parse(ReadFile(folder / kConfig, 1 << 20).value_or(""), nullptr,
                     /*allow_exceptions=*/false);
}

// The mark is found even in a config that the user has edited into invalid JSON.
bool IsOurs(const fs::path& folder) {
  return ReadFile(folder / kConfig, 1 << 20).value_or("").find(kMark) != std::string::npos;
}

// Gives those of kCopiedFiles that an export has put in `folder` or would take from `source`.
Strings CopiedFiles(const fs::path& folder, const std::string& source = "") {
  const Json config = ReadConfig(folder);
  const Json listed = config.contains(kMark) ? config[kMark] : Json::array();
  Strings names;
  for (const char* name : kCopiedFiles) {
    if (std::find(listed.begin(), listed.end(), name) != listed.end() ||
        (!source.empty() && Exists(fs::path(source) / name)))
      names.emplace_back(name);
  }
  return names;
}

absl::Status CopyInto(const fs::path& folder, const fs::path& file) {
  LS_TRY_ASSIGN(const auto source, MapForReading(file));
  return ReplaceFile(folder / file.filename(), source->bytes(), kUnfinished);
}

// An absent setting is written as null, or transformers would put in the ids of its own tokenizer.
std::string FormatConfig(const ModelSpec& spec, const FamilyDef& family, const Strings& copied) {
  Json config = {{"architectures", Json::array({family.architecture})},
                 {"model_type", spec.family},
                 {"torch_dtype", "float32"},
                 {kMark, copied}};
  for (const Param& param : family.params) {
    Json& value = config[param.name];
    if (!spec.config.Has(param.name)) continue;
    std::visit([&](const auto& held) { value = held; }, spec.config.Get(param.name));
    if (value.is_array() && value.size() == 1) value = Json(value.front());
  }
  return config.dump(2) + "\n";
}

absl::Status WriteFolder(const ModelSpec& spec, const FamilyDef& family, const fs::path& weights,
                         const fs::path& folder) {
  std::error_code error;
  fs::create_directory(folder, error);
  if (error) return Invalid("cannot create it: ", error.message());
  if (!IsOurs(folder) && (Exists(folder / kConfig) || Exists(folder / run_file::kModel))) {
    return Invalid("it holds a model that no run wrote; move that away");
  }
  LS_TRY(ReplaceFile(folder / kConfig,
                     FormatConfig(spec, family, CopiedFiles(folder, spec.pretrained)),
                     kUnfinished));
  if (spec.pretrained.empty()) return CopyInto(folder, weights);
  for (const char* name : kCopiedFiles) {
    const fs::path file = fs::path(spec.pretrained) / name;
    if (Exists(file)) LS_TRY(CopyInto(folder, file));
  }
  if (!Exists(spec.pretrained) && !Exists(folder / "tokenizer_config.json") &&
      !Exists(folder / "tokenizer.json")) {
    std::cerr << "Warning: " << spec.pretrained << " has gone, so " << folder.string()
              << " has no tokenizer; copy its files there\n";
  }
  return CopyInto(folder, weights);  // The weights come last, and so vouch for the rest.
}

}  // namespace

absl::Status ExportModel(const JobPlan& plan, const fs::path& folder) {
  const ModelSpec& spec = plan.job().model;
  if (spec.family.empty()) return absl::OkStatus();
  LS_TRY_ASSIGN(const FamilyDef* family,
                plan.model().graph.registry().Find<FamilyDef>(spec.family));
  if (family->architecture.empty()) return absl::OkStatus();
  const fs::path target = folder / run_file::kExport;
  LS_TRY(At(target.string() + " was not written",
            WriteFolder(spec, *family, folder / run_file::kModel, target)));
  std::cout << "Saved " << target.string() << " for from_pretrained\n";
  return absl::OkStatus();
}

absl::Status RemoveExport(const fs::path& folder) {
  const fs::path target = folder / run_file::kExport;
  if (!IsOurs(target)) return absl::OkStatus();
  Strings names = CopiedFiles(target);
  names.insert(names.end(), {run_file::kModel, kConfig});  // The mark goes last.
  std::error_code error;
  for (const std::string& name : names) {
    for (const std::string& file : {absl::StrCat(name, kUnfinished), name}) {
      fs::remove(target / file, error);
      if (error) return Invalid("cannot remove ", (target / file).string(), ": ", error.message());
    }
  }
  if (!fs::is_symlink(target, error))
    fs::remove(target, error);  // This fails, harmlessly, if the user has files there.
  return absl::OkStatus();
}

}  // namespace lockstep
