#ifndef LOCKSTEP_OPS_OPS_H_
#define LOCKSTEP_OPS_OPS_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Adds the built-in ops and optimizers. Their kernels come from a back end.
void RegisterOps(Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_OPS_H_
