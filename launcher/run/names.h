// What a run folder holds, beside the files that core/train/state_files.h names.

#ifndef LOCKSTEP_LAUNCHER_RUN_NAMES_H_
#define LOCKSTEP_LAUNCHER_RUN_NAMES_H_

#include "core/model/graph_file.h"
#include "core/train/state_files.h"

namespace lockstep::run_file {

inline constexpr const char* kAdapter = "adapter";  // A LoRA run's result, for PEFT.
// PEFT's keys for the model that a LoRA run's frozen weights came from. Both may be null.
inline constexpr const char* kBaseModel = "base_model.json";
inline constexpr const char* kCoordinator = ".coordinator";  // Its address, while a job runs.
inline constexpr const char* kData = "data.json";
inline constexpr const char* kExport = "huggingface";
// A language model's published settings for generation, as they were when the run began.
inline constexpr const char* kGeneration = "generation_config.json";
inline constexpr const char* kGraph = GraphFile::kName;
inline constexpr const char* kImport = "import.json";  // See launcher/job_file/graph_model.h.
inline constexpr const char* kLogs = "logs";
inline constexpr const char* kMachines = ".machines";  // See FolderShare.
inline constexpr const char* kMetrics = "metrics.jsonl";
inline constexpr const char* kReport = "report.html";
inline constexpr const char* kStateDict = "state_dict.safetensors";  // From `lockstep export`.
inline constexpr const char* kTensorBoard = "tensorboard";
inline constexpr const char* kTrace = "trace.json";

}  // namespace lockstep::run_file

#endif  // LOCKSTEP_LAUNCHER_RUN_NAMES_H_
