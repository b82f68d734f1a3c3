#ifndef LOCKSTEP_OPS_GENERATION_CACHEABLE_H_
#define LOCKSTEP_OPS_GENERATION_CACHEABLE_H_

#include "core/model/model.h"

namespace lockstep {

// See GenerationPass::check.
absl::Status CheckCacheable(const Model& one, const Model& several);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_GENERATION_CACHEABLE_H_
