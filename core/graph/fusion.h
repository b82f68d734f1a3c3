#ifndef LOCKSTEP_CORE_GRAPH_FUSION_H_
#define LOCKSTEP_CORE_GRAPH_FUSION_H_

#include <string_view>

#include "core/graph/graph.h"

namespace lockstep {

// A product that has this attribute takes and gives float32 under any precision. It is not fused,
// since it would then give its reader's type.
inline constexpr std::string_view kKeepsFloat32 = "float32";

// Merges pairs of nodes wherever this kind of device has a fused kernel for them. See FusedOp.
// An activation that can be fused with each of its readers is computed again in each, and not kept.
Graph Fuse(Graph graph, std::string_view device_kind);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_FUSION_H_
