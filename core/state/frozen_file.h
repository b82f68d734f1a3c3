// A checkpoint's model.safetensors leaves out the frozen tensors, and names the file that holds
// them by that file's seal. So do the final and the best weights of a LoRA run.

#ifndef LOCKSTEP_CORE_STATE_FROZEN_FILE_H_
#define LOCKSTEP_CORE_STATE_FROZEN_FILE_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/state/weights_file.h"

namespace lockstep {

// The key of that seal in the metadata of the file that lacks the tensors.
inline constexpr const char* kFrozenSeal = "lockstep_frozen";

namespace run_file {

inline constexpr const char* kCheckpoints = "checkpoints";

}  // namespace run_file

// Gives the seal that a file of weights names. It is empty if the file names none.
absl::StatusOr<std::string> FrozenSealNamedBy(const std::filesystem::path& weights);

std::string FrozenFileName(std::string_view seal);
// Gives the seal in the name of a frozen file, and nothing for any other name.
std::optional<std::string> SealInFrozenName(std::string_view name);

// Where the frozen file of the weights at `path` may be, best first: beside them, or where a run
// keeps it, which is the folder above a checkpoint and the checkpoints folder below a run.
std::vector<std::filesystem::path> PlacesOfFrozenFile(const std::filesystem::path& path,
                                                      std::string_view seal);

// Reads the whole file, and gives DATA_LOSS unless it holds the tensors that `seal` stands for.
absl::Status VerifyFrozenFile(const WeightsFile& file, std::string_view seal);
// The same, for a path. It also fails if the file cannot be opened.
absl::StatusOr<WeightsFile> MapFrozenFile(const std::filesystem::path& path, std::string_view seal);

// Maps and verifies a file of weights. If it names a frozen file, the result is the final model
// that the two make together.
absl::StatusOr<WeightsFile> MapWholeWeights(const std::filesystem::path& path);

// Adds the frozen tensors that `weights` lacks, with floats as float32.
void AddFrozenTensors(const TensorSources& frozen, TensorSources& weights);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_FROZEN_FILE_H_
