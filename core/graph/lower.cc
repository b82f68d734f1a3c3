#include "core/graph/lower.h"

#include "core/device/device.h"
#include "core/graph/accumulation.h"
#include "core/graph/autocast.h"
#include "core/graph/device_pass.h"
#include "core/graph/fusion.h"
#include "core/graph/joining.h"
#include "core/graph/recompute.h"

namespace lockstep {

Graph Lower(Graph graph, std::string_view device_kind) {
  if (const auto pass = graph.registry().Find<DevicePass>(device_kind); pass.ok())
    graph = (*pass)->apply(std::move(graph));
  graph = SumInPlace(std::move(graph));
  if (graph.options().precision == Precision::kBf16)
    graph = ChooseTypes(std::move(graph), device_kind);
  graph = JoinNodes(Fuse(std::move(graph), device_kind), device_kind);
  if (graph.options().recomputes) return Recompute(std::move(graph));
  const auto device = graph.registry().Find<DeviceDef>(device_kind);
  return RecomputeCheapValues(std::move(graph), device.ok() ? (*device)->spare_bytes_per_flop : 0);
}

}  // namespace lockstep
