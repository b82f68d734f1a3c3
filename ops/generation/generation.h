// The GenerationPass for the built-in ops.

#ifndef LOCKSTEP_OPS_GENERATION_GENERATION_H_
#define LOCKSTEP_OPS_GENERATION_GENERATION_H_

#include "core/plugin/registry.h"

namespace lockstep {

void RegisterGenerationPass(Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_GENERATION_GENERATION_H_
