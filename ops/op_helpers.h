// Shared by the ops. Related ops have one file for their shapes and gradients, and their kernels
// are in the file of the same name under each back end.

#ifndef LOCKSTEP_OPS_OP_HELPERS_H_
#define LOCKSTEP_OPS_OP_HELPERS_H_

#include "core/graph/autodiff.h"

namespace lockstep {

void RegisterAttentionOps(Registry& registry);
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
void RegisterRmsNormOps(Registry& registry);
void RegisterSumOps(Registry& registry);

inline TensorSpec F32(Shape shape) { return {DType::kF32, std::move(shape)}; }

Specs Join(std::initializer_list<Specs> groups);

// Checks an op's inputs: `expected` is what they must be, given their leading ones.
absl::Status ExpectInputs(const Specs& inputs, const Specs& expected);

// Checks that the op has an input `index`, and that it has `rank` axes.
absl::Status ExpectRank(const Specs& inputs, size_t index, size_t rank);

// The leading `axes` axes become rows and the others columns.
ValueId AsMatrix(Graph& graph, ValueId value, size_t axes);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_OP_HELPERS_H_
