// Helpers shared by the ops. Related ops have one file here for their shapes and gradients. Their
// layers are in ops/layers, and their kernels in each back end, mostly in files of the same name.

#ifndef LOCKSTEP_OPS_OP_HELPERS_H_
#define LOCKSTEP_OPS_OP_HELPERS_H_

#include "core/graph/autodiff.h"

namespace lockstep {

void RegisterAttentionOps(Registry& registry);
void RegisterCachedAttentionOps(Registry& registry);
void RegisterConvolutionOps(Registry& registry);
void RegisterDropoutOps(Registry& registry);
void RegisterElementwiseOps(Registry& registry);
void RegisterEmbeddingOps(Registry& registry);
void RegisterLayoutOps(Registry& registry);
void RegisterLinearOps(Registry& registry);
void RegisterLossOps(Registry& registry);
void RegisterNormalizationOps(Registry& registry);
void RegisterOptimizers(Registry& registry);
void RegisterPoolingOps(Registry& registry);
void RegisterPositionOps(Registry& registry);
void RegisterRecurrentOps(Registry& registry);
void RegisterRmsNormOps(Registry& registry);
void RegisterSumOps(Registry& registry);

inline TensorSpec F32(Shape shape) { return {DType::kF32, std::move(shape)}; }

// Each returns `def` with an Autocast. The op is a product in the second.
OpDef Following(OpDef def, size_t inputs = 1, size_t outputs = 1);
OpDef Rounding(OpDef def, size_t inputs = 2);

// Returns `def` with `is_cheap` set.
OpDef Cheap(OpDef def);

Specs Join(std::initializer_list<Specs> groups);

// Checks that an op's inputs equal `expected`, which the caller derives from the first inputs.
absl::Status ExpectInputs(const Specs& inputs, const Specs& expected);

// Checks that the op has an input `index`, and that it has `rank` axes.
absl::Status ExpectRank(const Specs& inputs, size_t index, size_t rank);

// Checks that no input is without elements.
absl::Status ExpectElements(const Specs& inputs);

// Views `value` as a matrix. The first `axes` axes become the rows, and the others the columns.
ValueId AsMatrix(Graph& graph, ValueId value, size_t axes);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_OP_HELPERS_H_
