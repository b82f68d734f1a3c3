#ifndef LOCKSTEP_OPS_LAYERS_LAYERS_H_
#define LOCKSTEP_OPS_LAYERS_LAYERS_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Adds the built-in layers and losses.
void RegisterLayers(Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_LAYERS_H_
