#include "ops/layers/layer_helpers.h"

#include <algorithm>
#include <cmath>

#include "ops/layers/layout.h"

namespace lockstep {

absl::Status CheckGivenSize(const LayerContext& layer, std::string_view key, int64_t actual) {
  if (!layer.attrs().Has(key) || layer.attrs().GetInt(key) == actual) return absl::OkStatus();
  return Invalid(key, " is ", layer.attrs().GetInt(key), " but its input is ",
                 FormatSampleShape(SampleOf(layer.input_shape())), "; set it to ", actual,
                 " or leave it out");
}

absl::StatusOr<Shape> NormalizedShape(const LayerContext& layer) {
  const Attrs& settings = layer.attrs();
  const Shape shape = layer.input_shape();
  Shape normalized =
      settings.Has("normalized_shape") ? settings.GetInts("normalized_shape") : Shape{shape.back()};
  if (normalized.size() >= shape.size() ||
      !std::equal(normalized.rbegin(), normalized.rend(), shape.rbegin())) {
    return Invalid("normalized_shape is ", FormatShape(normalized), " but its input is ",
                   FormatSampleShape(SampleOf(shape)), "; give the last axes, or leave it out");
  }
  return normalized;
}

absl::StatusOr<ValueId> SequenceInput(const LayerContext& layer) {
  if (layer.input_shape().size() != 3) {
    return Invalid("it needs [N, positions, features] but its input is ",
                   FormatSampleShape(SampleOf(layer.input_shape())),
                   "; embed a sequence of ids, or reshape the input");
  }
  return ToVisibleOrder(layer.graph(), layer.input());
}

absl::StatusOr<ValueId> ImageInput(const LayerContext& layer) {
  if (layer.input_shape().size() != 4) {
    return Invalid("it needs images [N, C, H, W] but its input is ",
                   FormatSampleShape(SampleOf(layer.input_shape())),
                   "; put it before flatten, or put a reshape to [C, H, W] before it");
  }
  return ToChannelsLast(layer.graph(), layer.input());
}

absl::StatusOr<ValueId> Affine(Graph& graph, ValueId x, double factor, double offset) {
  if (factor == 1 && offset == 0) return x;
  return graph.Apply("affine", {x}, {{"factor", factor}, {"offset", offset}});
}

Initializer UniformForFanIn(int64_t fan_in) {
  return {Initializer::Kind::kUniform, 1 / std::sqrt(static_cast<double>(fan_in))};
}

}  // namespace lockstep
