// LoRA's matrices in files of weights: a run's own, and PEFT's.

#ifndef LOCKSTEP_CORE_STATE_ADAPTERS_H_
#define LOCKSTEP_CORE_STATE_ADAPTERS_H_

#include <filesystem>
#include <set>
#include <string>

#include "core/model/model.h"
#include "core/state/tensor_source.h"

namespace lockstep {

// The key of LoraSpec::scaling in the metadata of a run's weights. The matrices alone do not say
// what they add to their module.
inline constexpr const char* kLoraScaling = "lockstep_lora_scaling";

namespace peft_file {

inline constexpr const char* kConfig = "adapter_config.json";
inline constexpr const char* kWeights = "adapter_model.safetensors";

}  // namespace peft_file

// Gives the modules that have one of LoRA's matrices among the tensors.
std::set<std::string> ModulesWithAdapters(const TensorSources& tensors);
// Reads only the file's header, and gives false if that fails.
bool HoldsAdapters(const std::filesystem::path& weights);

// These convert between a model's names for its tensors and those in PEFT's file.
TensorSources ToPeftNames(const TensorSources& tensors);
TensorSources FromPeftNames(const TensorSources& tensors);
bool HasPeftNames(const TensorSources& tensors);

// Says why `folder` has no peft_file::kWeights, and what to do.
absl::Status ExplainMissingPeftWeights(const std::filesystem::path& folder);

// Gives the variable that a name, or an alias, stands for. It is null if there is none.
const Variable* FindVariable(const Model& model, const std::string& name);
// Whether a linear module's weight is [in, out], as GPT-2's are, rather than [out, in].
bool IsFanInFanOut(const Model& model, const std::string& module);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_ADAPTERS_H_
