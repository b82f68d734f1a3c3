#ifndef LOCKSTEP_OPS_ATTENTION_H_
#define LOCKSTEP_OPS_ATTENTION_H_

#include "core/graph/graph.h"
#include "ops/attention_geometry.h"

namespace lockstep {

// Returns the geometry of an attention or attention_grad op. The op's inputs must be valid.
Attention DescribeAttention(const Specs& inputs, const Attrs& attrs);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_ATTENTION_H_
