// Shared by the layers. Each file here builds its layers from the ops in the file of the same name
// in ops/.

#ifndef LOCKSTEP_OPS_LAYERS_LAYER_HELPERS_H_
#define LOCKSTEP_OPS_LAYERS_LAYER_HELPERS_H_

#include <string_view>

#include "core/model/layer.h"

namespace lockstep {

void RegisterAttentionLayer(Registry& registry);
void RegisterConvolutionLayer(Registry& registry);
void RegisterDropoutLayer(Registry& registry);
void RegisterElementwiseLayers(Registry& registry);
void RegisterEmbeddingLayer(Registry& registry);
void RegisterLayoutLayers(Registry& registry);
void RegisterLinearLayer(Registry& registry);
void RegisterLosses(Registry& registry);
void RegisterNormalizationLayers(Registry& registry);
void RegisterPoolingLayers(Registry& registry);
void RegisterPositionLayer(Registry& registry);
void RegisterRmsNormLayer(Registry& registry);

// Input sizes are inferred, but one that is given anyway, as PyTorch requires, must be right.
absl::Status CheckGivenSize(const LayerContext& layer, std::string_view key, int64_t actual);

// Returns the last axes of the layer's input that `normalized_shape` names. The default is the last
// axis alone.
absl::StatusOr<Shape> NormalizedShape(const LayerContext& layer);

// The layer's input, which must be [N, L, D].
absl::StatusOr<ValueId> SequenceInput(const LayerContext& layer);

// The layer's input as [N, H, W, C].
absl::StatusOr<ValueId> ImageInput(const LayerContext& layer);

// Gives `x` times `factor`, plus `offset`. It adds no node if that is `x`.
absl::StatusOr<ValueId> Affine(Graph& graph, ValueId x, double factor, double offset = 0);

// PyTorch's default for the weight and the bias of linear and convolution layers.
Initializer UniformForFanIn(int64_t fan_in);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_LAYER_HELPERS_H_
