// What a run folder holds.

#ifndef LOCKSTEP_LAUNCHER_RUN_NAMES_H_
#define LOCKSTEP_LAUNCHER_RUN_NAMES_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "core/state/checkpoint_directory.h"

namespace lockstep::run_file {

inline constexpr const char* kBest = "best.safetensors";
inline constexpr const char* kCheckpoints = "checkpoints";
inline constexpr const char* kCoordinator = ".coordinator";  // Its address, while a job runs.
inline constexpr const char* kData = "data.json";
inline constexpr const char* kExport = "huggingface";
inline constexpr const char* kJob = "job.yaml";
inline constexpr const char* kLogs = "logs";
inline constexpr const char* kMachines = ".machines";  // See FolderShare.
inline constexpr const char* kMetrics = "metrics.jsonl";
inline constexpr const char* kModel = "model.safetensors";
// A finished run's model, while that run is being made longer.
inline constexpr const char* kPreviousModel = "model.previous.safetensors";
inline constexpr const char* kReport = "report.html";
inline constexpr const char* kTensorBoard = "tensorboard";

inline constexpr const char* kTrace = "trace.json";

// Ends the names of what that worker is writing.
inline std::string DraftSuffix(int pid) { return absl::StrCat("-", pid, kUnfinished); }

}  // namespace lockstep::run_file

#endif  // LOCKSTEP_LAUNCHER_RUN_NAMES_H_
