#ifndef LOCKSTEP_OPS_IMPORTED_IMPORTED_H_
#define LOCKSTEP_OPS_IMPORTED_IMPORTED_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Registers the lowering of graph files, and the ops that such files may hold.
void RegisterGraphLowering(Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_IMPORTED_IMPORTED_H_
