// What a finished run exports by itself: `adapter` if it trained with LoRA, and otherwise
// `huggingface` for a model of a published family. Both come from the weights that are its result.

#ifndef LOCKSTEP_LAUNCHER_RUN_EXPORT_H_
#define LOCKSTEP_LAUNCHER_RUN_EXPORT_H_

#include <filesystem>

#include "core/state/output_folder.h"
#include "core/train/job_plan.h"

namespace lockstep {

absl::Status ExportResult(const JobPlan& plan, const OutputFolder& run);
// Whether that export is missing, damaged or from other weights.
bool NeedsExport(const JobPlan& plan, const std::filesystem::path& run);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_EXPORT_H_
