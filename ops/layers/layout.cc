// The flatten, reshape, permute and concat layers, and the layout conversions of layout.h.

#include "ops/layers/layout.h"

#include <algorithm>
#include <numeric>

#include "ops/layers/layer_helpers.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

// Swaps the axes [1, split) of `value` with the axes from `split` on.
absl::StatusOr<ValueId> SwapAxisGroups(Graph& graph, ValueId value, size_t split) {
  Shape shape = graph.spec(value).shape;
  const auto middle = shape.begin() + static_cast<ptrdiff_t>(split);
  const Shape groups = {shape[0], NumElements({shape.begin() + 1, middle}),
                        NumElements({middle, shape.end()})};
  if (groups[1] > 1 && groups[2] > 1) {
    LS_TRY_ASSIGN(value, graph.Apply("transpose", {graph.View(value, groups)}));
  }
  std::rotate(shape.begin() + 1, middle, shape.end());
  return graph.View(value, shape);
}

absl::StatusOr<Activation> ViewAs(LayerContext& layer, Shape shape) {
  LS_TRY_ASSIGN(const ValueId value, ToVisibleOrder(layer.graph(), layer.input()));
  return Activation{layer.graph().View(value, std::move(shape))};
}

absl::StatusOr<Activation> BuildFlatten(LayerContext& layer) {
  LS_TRY_ASSIGN(const int64_t first, SampleAxis(layer, "start_dim"));
  LS_TRY_ASSIGN(const int64_t last, SampleAxis(layer, "end_dim"));
  if (first > last) return Invalid("start_dim comes after end_dim; swap them");
  Shape shape = layer.input_shape();
  shape[first] = NumElements({shape.begin() + first, shape.begin() + last + 1});
  shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
  return ViewAs(layer, shape);
}

absl::StatusOr<Activation> BuildReshape(LayerContext& layer) {
  const Shape input = layer.input_shape();
  const int64_t elements = NumElements(SampleOf(input));
  Shape sample = layer.attrs().GetInts("shape");
  const auto unknown = std::ranges::find(sample, -1);
  if (unknown != sample.end()) *unknown = 1;
  const bool valid = CheckShape(sample).ok() && NumElements(sample) > 0;
  if (valid && unknown != sample.end()) *unknown = elements / NumElements(sample);
  if (!valid || NumElements(sample) != elements) {
    return Invalid("shape ", FormatShape(layer.attrs().GetInts("shape")), " does not fit the ",
                   elements, " values in each sample of its input ",
                   FormatSampleShape(SampleOf(input)),
                   "; give one sample's shape, without the batch, with at most one -1");
  }
  return ViewAs(layer, Batched(input[0], sample));
}

// The first axes that are already in order stay, and each of the others moves to the end in turn.
absl::StatusOr<Activation> BuildPermute(LayerContext& layer) {
  Graph& graph = layer.graph();
  const Ints& dims = layer.attrs().GetInts("dims");
  ValueId value = layer.input().value;
  Shape shape = graph.spec(value).shape;
  Ints order(shape.size());  // The visible axis that each stored axis is.
  std::iota(order.begin(), order.end(), 0);
  if (!std::ranges::is_permutation(dims, order) || dims[0] != 0) {
    return Invalid("dims is ", FormatShape(dims), " but its input is ",
                   FormatSampleShape(SampleOf(layer.input_shape())), "; list each axis from 0 to ",
                   shape.size() - 1, " once, and the batch's axis 0 first");
  }
  if (layer.input().channels_last) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  size_t staying = 0;
  for (const int64_t axis : order) staying += axis == dims[staying] ? 1 : 0;
  for (size_t i = staying; i < dims.size(); ++i) {
    const auto at = std::ranges::find(order, dims[i]) - order.begin();
    const Shape groups = {NumElements({shape.begin(), shape.begin() + at}), shape[at],
                          NumElements({shape.begin() + at + 1, shape.end()})};
    LS_TRY_ASSIGN(value, SwapAxisGroups(graph, graph.View(value, groups), 2));
    std::rotate(shape.begin() + at, shape.begin() + at + 1, shape.end());
    std::rotate(order.begin() + at, order.begin() + at + 1, order.end());
  }
  return Activation{graph.View(value, shape)};
}

absl::StatusOr<Activation> BuildConcat(LayerContext& layer) {
  Graph& graph = layer.graph();
  LS_TRY_ASSIGN(int64_t axis, SampleAxis(layer, "dim"));
  const Shape first = layer.input_shape();
  for (const Activation input : layer.inputs()) {
    const Shape shape = VisibleShape(graph, input);
    Shape expected = first;
    if (shape.size() == first.size()) expected[axis] = shape[axis];
    if (shape == expected) continue;
    return Invalid("its inputs ", FormatSampleShape(SampleOf(first)), " and ",
                   FormatSampleShape(SampleOf(shape)), " may differ only on axis ", axis,
                   "; change dim or the layers before it");
  }
  LS_TRY_ASSIGN(const auto inputs, ToCommonLayout(layer));
  if (inputs[0].channels_last) axis = axis == 1 ? std::ssize(first) - 1 : axis - 1;
  Shape shape = graph.spec(inputs[0].value).shape;
  shape[axis] = 0;
  std::vector<ValueId> matrices;
  for (const Activation input : inputs) {
    shape[axis] += graph.spec(input.value).shape[axis];
    matrices.push_back(AsMatrix(graph, input.value, axis));
  }
  LS_TRY_ASSIGN(const ValueId joined, graph.Apply("concat_columns", matrices));
  return Activation{graph.View(joined, shape), inputs[0].channels_last};
}

}  // namespace

absl::StatusOr<int64_t> SampleAxis(const LayerContext& layer, std::string_view key) {
  const Shape shape = layer.input_shape();
  const int64_t given = layer.attrs().GetInt(key);
  const int64_t axis = given < 0 ? given + std::ssize(shape) : given;
  if (axis >= 1 && axis < std::ssize(shape)) return axis;
  return Invalid(key, " is ", given, " but its input is ", FormatSampleShape(SampleOf(shape)),
                 "; choose from 1 to ", shape.size() - 1, ", as axis 0 is the batch");
}

absl::StatusOr<ValueId> ToVisibleOrder(Graph& graph, Activation activation) {
  if (!activation.channels_last) return activation.value;
  return SwapAxisGroups(graph, activation.value, graph.spec(activation.value).shape.size() - 1);
}

absl::StatusOr<ValueId> ToChannelsLast(Graph& graph, Activation activation) {
  if (activation.channels_last) return activation.value;
  return SwapAxisGroups(graph, activation.value, 2);
}

absl::StatusOr<std::vector<Activation>> ToCommonLayout(const LayerContext& layer) {
  std::vector<Activation> inputs = layer.inputs();
  if (std::ranges::none_of(inputs, &Activation::channels_last)) return inputs;
  for (Activation& input : inputs) {
    LS_TRY_ASSIGN(input.value, ToChannelsLast(layer.graph(), input));
    input.channels_last = true;
  }
  return inputs;
}

void RegisterLayoutLayers(Registry& registry) {
  using enum ParamType;
  registry.Add("flatten", LayerDef{.params = {{"start_dim", kInt, 1}, {"end_dim", kInt, -1}},
                                   .build = BuildFlatten,
                                   .takes = LayerDef::Takes::kEither,
                                   .keeps_range = true});
  registry.Add("reshape", LayerDef{.params = {Required("shape", kInts, {.min = -1})},
                                   .build = BuildReshape,
                                   .takes = LayerDef::Takes::kEither,
                                   .keeps_range = true});
  registry.Add("permute", LayerDef{.params = {Required("dims", kInts, kNonNegative)},
                                   .build = BuildPermute,
                                   .keeps_range = true});
  registry.Add("concat", LayerDef{.params = {{"dim", kInt, 1}},
                                  .build = BuildConcat,
                                  .joins_inputs = true,
                                  .keeps_range = true});
}

}  // namespace lockstep
