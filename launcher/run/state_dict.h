// A model's whole state_dict as one file, which `lockstep export` writes.

#ifndef LOCKSTEP_LAUNCHER_RUN_STATE_DICT_H_
#define LOCKSTEP_LAUNCHER_RUN_STATE_DICT_H_

#include <filesystem>

#include "core/state/tensor_source.h"

namespace lockstep {

// The file appears whole or not at all. It replaces only a file that this function has written.
absl::Status WriteStateDict(const std::filesystem::path& path, TensorSources tensors,
                            Metadata metadata = {});
bool IsOurStateDict(const std::filesystem::path& path);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_STATE_DICT_H_
