#ifndef LOCKSTEP_CORE_INFER_REFERENCE_BATCH_H_
#define LOCKSTEP_CORE_INFER_REFERENCE_BATCH_H_

#include <string>

#include "core/device/device.h"
#include "core/model/graph_file.h"
#include "core/plugin/registry.h"

namespace lockstep {

// Computes the reference batch of an exported folder in float32, from that folder's weights, and
// compares the outputs of both modes and the gradients with those that PyTorch gave. A difference
// is INVALID_ARGUMENT. Random draws are left out on both sides.
absl::Status CheckReferenceBatch(const Registry& registry, const GraphFile& file,
                                 const std::string& folder, Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_INFER_REFERENCE_BATCH_H_
