#include "launcher/run/result.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "core/base/file.h"
#include "core/state/adapters.h"
#include "core/state/stored_weights.h"
#include "launcher/job_file/graph_model.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/yaml_tree.h"
#include "launcher/run/names.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool JobOfRunHas(const fs::path& run_folder, const char* section, const char* key) {
  const fs::path path = run_folder / run_file::kJob;
  const YamlNode job =
      ParseYaml(ReadFile(path, kMaxYamlBytes).value_or(""), path).value_or(YamlNode());
  return job.Find(section) != nullptr && job.Find(section)->Find(key) != nullptr;
}

std::string DescribeBase(const ModelSpec& model, std::string_view option) {
  const fs::path weights = model.weights;
  const bool are_imported = IsImported(model) && weights.parent_path() == model.graph &&
                            Exists(weights.parent_path() / GraphFile::kReference);
  if (weights.empty() || are_imported)
    return "the pretrained weights in " + DescribeFolder(model.pretrained);
  const fs::path last = weights.parent_path() / run_file::kModel;
  if (!Exists(last) || !Exists(weights.parent_path() / run_file::kMetrics)) return model.weights;
  const char* kind =
      JobOfRunHas(weights.parent_path(), "train", "ema_decay") ? "averaged weights" : "weights";
  if (weights == last) return absl::StrCat("the run's last ", kind, ", ", model.weights);
  if (weights.filename() != run_file::kBest) return model.weights;
  return absl::StrCat("the run's best ", kind, ", ", model.weights,
                      option.empty() ? " (the last are " : " (for the last, pass ", option,
                      last.string(), ")");
}

}  // namespace

// A run that was resumed without checkpoint.best still holds the best weights of its first part.
fs::path ResultOf(const fs::path& run_folder) {
  const bool has_best = (JobOfRunHas(run_folder, "checkpoint", "best") ||
                         JobOfRunHas(run_folder, "train", "early_stopping")) &&
                        Exists(run_folder / run_file::kBest);
  return run_folder / (has_best ? run_file::kBest : run_file::kModel);
}

bool IsOlderThanModel(const fs::path& run_folder, const fs::path& file) {
  std::error_code ignored;
  return fs::last_write_time(file, ignored) <
         fs::last_write_time(run_folder / run_file::kModel, ignored);
}

bool IsLoraRun(const fs::path& run_folder) { return JobOfRunHas(run_folder, "model", "lora"); }

std::string DescribeWeights(const ModelSpec& model, std::string_view option) {
  if (model.adapter.empty()) return DescribeBase(model, option);
  return absl::StrCat(DescribeBase(model, option),
                      HoldsAdapters(model.weights) ? ", whose adapters take the place of those in "
                                                   : ", with the adapter in ",
                      DescribeFolder(model.adapter));
}

void SayWhichWeights(const ModelSpec& model) {
  if (!StoredWeights::AreNamedBy(model)) return;
  std::cerr << absl::StrCat("Using ", DescribeWeights(model, "--weights "), "\n");
}

}  // namespace lockstep
