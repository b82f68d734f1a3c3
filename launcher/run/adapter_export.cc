#include "launcher/run/adapter_export.h"

#include "absl/strings/str_join.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/peft_config.h"
#include "launcher/job_file/published_config.h"
#include "launcher/run/model_export.h"
#include "launcher/run/result.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

nlohmann::json UnnamedBase() {
  return {{"base_model_name_or_path", nullptr}, {"revision", nullptr}};
}

nlohmann::json BaseModelOfRun(const fs::path& run) {
  nlohmann::json base = UnnamedBase();
  const nlohmann::json noted = ReadJsonObject(run / run_file::kBaseModel).value_or(base);
  for (const auto& [key, value] : base.items()) value = noted.value(key, nlohmann::json());
  return base;
}

nlohmann::json NameFirstWeights(const ModelSpec& spec) {
  nlohmann::json base = UnnamedBase();
  const fs::path weights = spec.weights;
  fs::path folder = spec.pretrained;
  if (!weights.empty()) {
    const fs::path parent = weights.parent_path();
    const fs::path run = Checkpoint::IsOurs(parent) ? parent.parent_path().parent_path() : parent;
    if (HoldsAdapters(weights)) return BaseModelOfRun(run);  // They bring their own base along.
    const bool is_exported = weights == ResultOf(run) && !IsCustomExport(run / run_file::kExport) &&
                             Exists(run / run_file::kExport / run_file::kModel);
    const bool is_published =
        weights.filename() == run_file::kModel && Exists(parent / kModelExport.config);
    folder = is_exported ? run / run_file::kExport : is_published ? parent : fs::path();
  }
  if (const std::optional<HubName> name = HubName::OfFolder(folder)) {
    base = {{"base_model_name_or_path", name->name}, {"revision", name->commit}};
  } else if (!folder.empty()) {
    base["base_model_name_or_path"] = folder.string();
  }
  return base;
}

}  // namespace

// A resumed run keeps its frozen weights, whatever its job names now.
std::string FormatBaseModel(const Job& job, const fs::path& run) {
  const bool resumes =
      (job.data.resumes || job.start.steps > 0) && Exists(run / run_file::kBaseModel);
  const nlohmann::json base = resumes ? BaseModelOfRun(run) : NameFirstWeights(job.model);
  return base.dump(2, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace) + "\n";
}

absl::StatusOr<WeightsFile> MapAsPeftWeights(const JobPlan& plan, const fs::path& weights) {
  LS_TRY_ASSIGN(WeightsFile file, WeightsFile::Map(weights));
  LS_TRY(At(weights.string(), file.Verify()));
  // An adapter that model.freeze matches is among the frozen weights.
  const TensorSources frozen = plan.frozen().File().tensors;
  for (const Variable& variable : plan.model().variables) {
    if (variable.is_adapter && frozen.contains(variable.name))
      file.tensors.try_emplace(variable.name, Converted(frozen.at(variable.name), DType::kF32));
  }
  return Sealed(ToPeftNames(file.tensors), std::move(file.metadata));
}

absl::Status WriteAdapterExport(const JobPlan& plan, const WeightsFile& peft_weights,
                                const ExportFolder& folder) {
  const ModelSpec& spec = plan.job().model;
  const FamilyDef* family = FamilyToExport(plan.model().graph.registry(), spec);
  const bool is_language_model = family != nullptr && !family->architecture.empty();
  nlohmann::json config = DescribeForPeft(*spec.lora, plan.model(), is_language_model);
  config.update(BaseModelOfRun(folder.path().parent_path()));
  const std::string text =
      config.dump(2, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace) + "\n";
  LS_TRY(folder.Replace({{peft_file::kConfig, text}}, {}, [&](const fs::path& path) {
    return WriteWeightsFile(path, peft_weights);
  }));
  const auto published = ReadJsonObject(fs::path(spec.pretrained) / kModelExport.config);
  if (is_language_model && !spec.pretrained.empty() && published.ok() &&
      published->contains("text_config")) {
    folder.Warning(absl::StrCat(folder.path().string(), " has the names of ", family->architecture,
                                ", so PEFT cannot apply it to the whole multimodal model"));
  }
  if (!spec.overrides.empty()) {
    folder.Warning(absl::StrCat(folder.path().string(), " needs a base model with this job's ",
                                "model.config, which changes ",
                                absl::StrJoin(spec.overrides, "; ")));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
