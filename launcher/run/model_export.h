// A whole model in the form that transformers or timm loads.

#ifndef LOCKSTEP_LAUNCHER_RUN_MODEL_EXPORT_H_
#define LOCKSTEP_LAUNCHER_RUN_MODEL_EXPORT_H_

#include "core/data/data_record.h"
#include "core/model/model_family.h"
#include "core/train/job.h"
#include "launcher/run/export_folder.h"

namespace lockstep {

// Gives null unless the model is of a family that has a published form.
const FamilyDef* FamilyToExport(const Registry& registry, const ModelSpec& spec);

struct ModelExport {
  Job job;  // Its data.record names the run that the settings for generation come from.
  const Model& model;
  const DataRecord& record;
  DType dtype = DType::kF32;
  // Whether the folder is a run's own, with the same bytes of weights as that run's result.
  bool is_copy_of_result = false;

  absl::Status WriteTo(const ExportFolder& folder, ExportFolder::WriteWeights write_weights) const;
  // Gives the line that tells the user where it is.
  std::string Announce(const std::string& folder) const;
};

// Writes what an imported model's own library has `saved`, with the run's tokenizer.
absl::Status WriteImportedExport(const std::filesystem::path& saved, const DataRecord& record,
                                 const ExportFolder& folder);

// Whether the folder has an export of other weights than a copy of its run's result.
bool IsCustomExport(const std::filesystem::path& folder);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_MODEL_EXPORT_H_
