#include "launcher/run/result.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "core/base/file.h"
#include "core/state/stored_weights.h"
#include "launcher/job_file/yaml_tree.h"
#include "launcher/run/names.h"

namespace lockstep {

namespace fs = std::filesystem;

// A run that was resumed without checkpoint.best still holds the best weights of its first part.
fs::path ResultOf(const fs::path& run_folder) {
  const fs::path path = run_folder / run_file::kJob;
  const YamlNode job =
      ParseYaml(ReadFile(path, kMaxYamlBytes).value_or(""), path).value_or(YamlNode());
  const YamlNode* checkpoint = job.Find("checkpoint");
  const bool has_best = checkpoint != nullptr && checkpoint->Find("best") != nullptr &&
                        Exists(run_folder / run_file::kBest);
  return run_folder / (has_best ? run_file::kBest : run_file::kModel);
}

std::string DescribeWeights(const ModelSpec& model, std::string_view option) {
  if (model.weights.empty()) return "the pretrained weights in " + model.pretrained;
  const fs::path weights = model.weights;
  const fs::path last = weights.parent_path() / run_file::kModel;
  if (!Exists(last) || !Exists(weights.parent_path() / run_file::kMetrics)) return model.weights;
  if (weights == last) return "the run's last weights, " + model.weights;
  if (weights.filename() != run_file::kBest) return model.weights;
  return absl::StrCat("the run's best weights, ", model.weights,
                      option.empty() ? " (the last are " : " (for the last, pass ", option,
                      last.string(), ")");
}

void SayWhichWeights(const ModelSpec& model) {
  if (!StoredWeights::AreNamedBy(model)) return;
  std::cerr << absl::StrCat("Using ", DescribeWeights(model, "--weights "), "\n");
}

}  // namespace lockstep
