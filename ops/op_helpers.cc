#include "ops/op_helpers.h"

#include "absl/strings/str_join.h"
#include "core/graph/fusion.h"

namespace lockstep {

OpDef Following(OpDef def, size_t inputs, size_t outputs) {
  def.autocast = [=](const Attrs&) { return Autocast{inputs, outputs}; };
  return def;
}

OpDef Cheap(OpDef def) {
  def.is_cheap = true;
  return def;
}

OpDef Rounding(OpDef def, size_t inputs) {
  def.autocast = [=](const Attrs& attrs) {
    return attrs.Has(kKeepsFloat32) ? Autocast() : Autocast{inputs, 1, /*rounds=*/true};
  };
  return def;
}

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

absl::Status ExpectElements(const Specs& inputs) {
  for (const TensorSpec& input : inputs) {
    if (input.elements() == 0) return Invalid("an input is empty: ", FormatSpec(input));
  }
  return absl::OkStatus();
}

ValueId AsMatrix(Graph& graph, ValueId value, size_t axes) {
  const Shape shape = graph.spec(value).shape;
  const auto split = shape.begin() + static_cast<ptrdiff_t>(axes);
  return graph.View(value,
                    {NumElements({shape.begin(), split}), NumElements({split, shape.end()})});
}

}  // namespace lockstep
