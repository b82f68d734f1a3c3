#include "ops/family.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "ops/layout.h"

namespace lockstep {

Specs Join(std::initializer_list<Specs> groups) {
  Specs all;
  for (const Specs& group : groups) all.insert(all.end(), group.begin(), group.end());
  return all;
}

absl::Status ExpectInputs(const Specs& inputs, const Specs& expected) {
  if (inputs == expected) return absl::OkStatus();
  const auto list = [](const Specs& specs) {
    return absl::StrJoin(specs, ", ",
                         [](std::string* out, const auto& s) { *out += FormatSpec(s); });
  };
  return Invalid("expected inputs (", list(expected), ") but got (", list(inputs), ")");
}

absl::Status ExpectRank(const Specs& inputs, size_t index, size_t rank) {
  if (index < inputs.size() && inputs[index].shape.size() == rank) return absl::OkStatus();
  return Invalid("input ", index, " must be a tensor with ", rank, " axes");
}

ValueId AsMatrix(Graph& graph, ValueId value, size_t axes) {
  const Shape shape = graph.spec(value).shape;
  const auto split = shape.begin() + static_cast<ptrdiff_t>(axes);
  return graph.View(value,
                    {NumElements({shape.begin(), split}), NumElements({split, shape.end()})});
}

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

Initializer UniformForFanIn(int64_t fan_in) {
  return {Initializer::Kind::kUniform, 1 / std::sqrt(static_cast<double>(fan_in))};
}

}  // namespace lockstep
