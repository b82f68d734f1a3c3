#ifndef LOCKSTEP_LAUNCHER_RUN_RESULT_H_
#define LOCKSTEP_LAUNCHER_RUN_RESULT_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "core/model/model_spec.h"

namespace lockstep {

// Returns the file of weights that stands for a finished run in every command and in its export.
// These are the best weights if the run's job keeps them, and otherwise the last.
std::filesystem::path ResultOf(const std::filesystem::path& run_folder);

// Whether `file` was written before the run's final model, and so before the run was made longer.
bool IsOlderThanModel(const std::filesystem::path& run_folder, const std::filesystem::path& file);

// Whether the job of that run has model.lora.
bool IsLoraRun(const std::filesystem::path& run_folder);

// Names the weights that `model` loads, for the user. If they are a run's best, it adds that
// `option`, followed by a file's name, gives the last. `option` may be empty.
std::string DescribeWeights(const ModelSpec& model, std::string_view option);

// Tells the user, on standard error, which weights a command has loaded, if any.
void SayWhichWeights(const ModelSpec& model);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_RESULT_H_
