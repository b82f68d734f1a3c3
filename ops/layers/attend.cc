#include "ops/layers/attend.h"

namespace lockstep {

absl::StatusOr<ValueId> ApplyAttention(LayerContext& layer, std::vector<ValueId> operands,
                                       int64_t heads, int64_t kv_heads) {
  const double p = layer.training() ? layer.attrs().GetFloat("dropout") : 0;
  Attrs attrs = {{"heads", heads},
                 {"kv_heads", kv_heads},
                 {"packed", operands.size() == 1},
                 {"is_causal", layer.attrs().Get("is_causal")},
                 {"p", p},
                 {"layer", layer.index()}};
  for (const char* name : {"window", "scale"}) {
    if (layer.attrs().Has(name)) attrs.Set(name, layer.attrs().Get(name));
  }
  if (const std::optional<ValueId> ids = layer.FindField(kSegmentIds)) operands.push_back(*ids);
  if (p > 0) operands.push_back(layer.draw_position());
  return layer.graph().Apply("attention", std::move(operands), attrs);
}

}  // namespace lockstep
