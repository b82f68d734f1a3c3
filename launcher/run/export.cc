#include "launcher/run/export.h"

#include <iostream>
#include <map>
#include <set>

#include "absl/strings/str_split.h"
#include "core/base/hash.h"
#include "core/base/passing_error.h"
#include "core/model/model_family.h"
#include "core/state/seal.h"
#include "launcher/job_file/published_config.h"
#include "launcher/job_file/published_vision.h"
#include "launcher/run/generation_config.h"
#include "launcher/run/names.h"
#include "launcher/run/result.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kConfig = "config.json";
// A key of the config that tells our folders apart. It lists the files that we have copied there.
constexpr const char* kMark = "lockstep_export";
// A key of the config that says how the model differs from the one that its weights were made for.
constexpr const char* kOverrides = "lockstep_overrides";

// Each line has a hash, two spaces and the name of a file. The weights hold their own checksum.
constexpr const char* kChecksums = ".lockstep-checksums";

// The contents of files, by their paths in the export.
using Files = std::map<std::string, std::string>;

// Gives no object if the file is missing or damaged.
Json ReadConfig(const fs::path& folder) {
  return Json::parse(ReadFile(folder / kConfig, 1 << 20).value_or(""), nullptr,
                     /*allow_exceptions=*/false);
}

// The mark is found even in a config that the user has edited into invalid JSON.
bool IsOurs(const fs::path& folder) {
  return Exists(folder / kChecksums) ||
         ReadFile(folder / kConfig, 1 << 20).value_or("").find(kMark) != std::string::npos;
}

// Gives the names of the files that do not match their checksums.
absl::StatusOr<Strings> ChangedFiles(const fs::path& folder) {
  const absl::StatusOr<std::string> listed = ReadFile(folder / kChecksums, 1 << 20);
  if (MayPass(listed.status())) return listed.status();
  const std::string list = listed.value_or("");
  Strings names;
  for (const std::string_view line : absl::StrSplit(list, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> entry =
        absl::StrSplit(line, absl::MaxSplits("  ", 1));
    const auto& [hash, name] = entry;
    const bool is_exported =
        name == kConfig || name == run_file::kGeneration || IsTokenizerFile(name);
    const auto file = MapForReading(folder / (is_exported ? name : kChecksums));
    if (MayPass(file.status())) return file.status();
    if (!file.ok() || FormatHash(HashBytes((*file)->bytes())) != hash)
      names.push_back(is_exported ? name : kChecksums);
  }
  return names;
}

// Gives null unless the job's model is of a family that has a published form.
const FamilyDef* FamilyToExport(const JobPlan& plan) {
  const FamilyDef* family =
      plan.model().graph.registry().Find<FamilyDef>(plan.job().model.family).value_or(nullptr);
  return family != nullptr && !(family->architecture.empty() && family->head.empty()) ? family
                                                                                      : nullptr;
}

// Gives the files beside the config and the weights that an export has put in `folder`.
Strings ListedFiles(const fs::path& folder) {
  const Json config = ReadConfig(folder);
  Strings names;
  if (!config.contains(kMark)) return names;
  for (const Json& name : config[kMark]) {
    if (name == run_file::kGeneration || (name.is_string() && IsTokenizerFile(name))) {
      names.push_back(name);
    }
  }
  return names;
}

// Gives the tokenizer's files. Its own config.json gives way to the model's, which therefore has to
// name the class that transformers would have chosen by that file.
Files TakeTokenizer(const Tokenizer& tokenizer, Json& config) {
  Files files = tokenizer.files;
  const Json own = Json::parse(files[kConfig], nullptr, /*allow_exceptions=*/false);
  files.erase(kConfig);
  if (own.contains("tokenizer_class")) {
    config["tokenizer_class"] = own["tokenizer_class"];
  } else if (!tokenizer.class_name.empty() &&
             !(own.contains("model_type") && own["model_type"] == config["model_type"])) {
    config["tokenizer_class"] = tokenizer.class_name;
  }
  return files;
}

absl::Status AddGenerationConfig(const JobPlan& plan, const fs::path& run, Json& config,
                                 Files& files) {
  Job job = plan.job();
  job.data.record = run / run_file::kData;  // The exported weights come from this run.
  LS_TRY_ASSIGN(const GenerationConfig generation,
                ReadGenerationConfig(job, plan.data().record.tokenizer));
  if (!generation.path.empty()) {
    files[run_file::kGeneration] = generation.Format();
  } else if (generation.settings.contains("eos_token_id")) {
    config["eos_token_id"] = generation.settings["eos_token_id"];
  }
  return absl::OkStatus();
}

absl::Status MakeExportFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directory(folder, error);
  return error ? Invalid("cannot create it: ", error.message()) : absl::OkStatus();
}

absl::Status WriteFolder(const JobPlan& plan, const FamilyDef& family, const fs::path& weights,
                         const OutputFolder& run) {
  const ModelSpec& spec = plan.job().model;
  const fs::path folder = run.path() / run_file::kExport;
  const auto warn = [&](const auto&... parts) {
    std::cerr << run.Show(absl::StrCat("Warning: ", parts..., "\n"));
  };
  LS_TRY_ASSIGN(const auto source, MapForReading(weights));
  LS_TRY(At(weights.string(), VerifyWeights(source->bytes())).status());
  LS_TRY(MakeExportFolder(folder));
  if (!IsOurs(folder) && (Exists(folder / kConfig) || Exists(folder / run_file::kModel))) {
    return Invalid("it holds a model that no run wrote; move that away");
  }
  // The user may have made the change, so the file is kept.
  LS_TRY_ASSIGN(const Strings changed, ChangedFiles(folder));
  for (const std::string& name : changed) {
    const std::string file = folder / name;
    if (PublishFile(file, absl::StrCat(file, CheckpointDirectory::kSetAside)).ok())
      warn(file, " had changed since it was exported, and has been set aside");
  }
  const bool is_classifier = !family.head.empty();
  Json config = is_classifier ? DescribeForTimm(spec, plan.data().record,
                                                plan.model().layers.back().output.back())
                              : MakePublishedConfig(spec, family);
  if (!spec.overrides.empty()) config[kOverrides] = spec.overrides;
  const DataRecord& record = plan.data().record;
  Files files = TakeTokenizer(record.tokenizer, config);
  // The weights are worth having even if the published settings cannot be read.
  if (const absl::Status added =
          is_classifier ? absl::OkStatus()
                        : AddGenerationConfig(plan, folder.parent_path(), config, files);
      !added.ok()) {
    warn(folder.string(), " has no settings for generation: ", added.message());
  }
  std::set<std::string> names;
  // An earlier export's files stay, unless they are known to belong to another tokenizer.
  const bool knows_tokens = !record.tokenizer.empty() || record.format == "text";
  for (std::string& name : ListedFiles(folder)) {
    if (std::error_code ignored; !knows_tokens || !IsTokenizerFile(name) || files.contains(name) ||
                                 !fs::remove(folder / name, ignored)) {
      names.insert(std::move(name));
    }
  }
  for (const auto& [name, contents] : files) names.insert(name);
  config[kMark] = names;
  const std::string config_text =
      config.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
  // An empty list keeps the folder ours while its files are replaced.
  std::string checksums;
  LS_TRY(ReplaceFile(folder / kChecksums, checksums, kUnfinished));
  const auto write = [&](const std::string& name, std::string_view contents) {
    absl::StrAppend(&checksums, FormatHash(HashBytes(contents)), "  ", name, "\n");
    LS_TRY(MakeExportFolder((folder / name).parent_path()));
    return ReplaceFile(folder / name, contents, kUnfinished);
  };
  LS_TRY(write(kConfig, config_text));
  for (const auto& [name, contents] : files) LS_TRY(write(name, contents));
  LS_TRY(ReplaceFile(folder / kChecksums, checksums, kUnfinished));
  if (!is_classifier && !spec.pretrained.empty() && !Exists(spec.pretrained) &&
      !names.contains(run_file::kGeneration)) {
    warn(spec.pretrained, " has gone, so ", folder.string(), " lacks any ", run_file::kGeneration,
         names.empty() ? " and tokenizer" : "", " that it had; copy those files there");
  }
  // The weights come last, and so vouch for the rest.
  return ReplaceFile(folder / run_file::kModel, source->bytes(), kUnfinished);
}

}  // namespace

absl::Status ExportModel(const JobPlan& plan, const OutputFolder& run) {
  const FamilyDef* family = FamilyToExport(plan);
  if (family == nullptr) return absl::OkStatus();
  const std::string target = run.name() / run_file::kExport;
  const fs::path weights = ResultOf(run.path());
  LS_TRY(At(target + " was not written", run.Show(WriteFolder(plan, *family, weights, run))));
  std::cerr << "Exported " << run.Show(DescribeWeights({.weights = weights}, "")) << "\n";
  std::cout << "Saved " << target
            << (family->head.empty() ? " for from_pretrained\n" : " in timm's form\n");
  return absl::OkStatus();
}

bool NeedsExport(const JobPlan& plan, const fs::path& run) {
  const auto model = MapForReading(ResultOf(run));
  if (FamilyToExport(plan) == nullptr || !model.ok()) return false;
  const auto copy = MapForReading(run / run_file::kExport / run_file::kModel);
  const absl::StatusOr<Strings> changed = ChangedFiles(run / run_file::kExport);
  return !copy.ok() || (*copy)->bytes() != (*model)->bytes() || !changed.ok() || !changed->empty();
}

absl::Status VerifyExport(const fs::path& folder, std::string_view only) {
  LS_TRY_ASSIGN(Strings changed, ChangedFiles(folder));
  std::erase_if(changed, [&](const std::string& name) { return !only.empty() && name != only; });
  if (changed.empty()) return absl::OkStatus();
  return Invalid((folder / changed.front()).string(), " has changed since it was exported; ",
                 "resume its run to export it again or, if you meant the change, remove ",
                 (folder / kChecksums).string());
}

absl::Status RemoveExport(const fs::path& folder) {
  const fs::path target = folder / run_file::kExport;
  if (!IsOurs(target)) return absl::OkStatus();
  Strings names = ListedFiles(target);
  names.insert(names.end(), {run_file::kModel, kChecksums, kConfig});  // The mark goes last.
  std::error_code error;
  for (const std::string& name : names) {
    for (const std::string& file : {absl::StrCat(name, kUnfinished), name}) {
      fs::remove(target / file, error);
      if (error) return Invalid("cannot remove ", (target / file).string(), ": ", error.message());
    }
  }
  for (const fs::path& emptied : {target / "additional_chat_templates", target}) {
    // This fails, harmlessly, if the user has files there.
    if (!fs::is_symlink(emptied, error)) fs::remove(emptied, error);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
