#include "core/graph/graph.h"

namespace lockstep {

ValueId Graph::Input(TensorSpec spec, std::optional<Location> location) {
  values_.push_back({.spec = std::move(spec), .storage = NextValue(), .binding = location});
  return values_.back().storage;
}

void Graph::Bind(ValueId input, Location location) {
  CHECK(value(input).storage == input && value(input).producer < 0) << "not an input";
  values_[input].binding = location;
}

ValueId Graph::View(ValueId id, Shape shape) {
  if (shape == spec(id).shape) return id;
  CHECK_EQ(NumElements(shape), spec(id).elements());
  values_.push_back({.spec = {spec(id).dtype, std::move(shape)}, .storage = value(id).storage});
  return NextValue() - 1;
}

absl::StatusOr<std::vector<ValueId>> Graph::AddNode(std::string_view op,
                                                    std::vector<ValueId> inputs, Attrs attrs) {
  LS_TRY_ASSIGN(const OpDef* def, registry_->Find<OpDef>(op));
  LS_TRY_ASSIGN(Specs specs, def->infer(SpecsOf(inputs), attrs));
  for (const TensorSpec& output : specs) LS_TRY(CheckShape(output.shape));
  std::vector<ValueId> outputs;
  for (TensorSpec& output : specs) {
    outputs.push_back(NextValue());
    values_.push_back({std::move(output), outputs.back(), static_cast<int>(nodes_.size())});
  }
  nodes_.push_back({std::string(op), def, std::move(inputs), outputs, std::move(attrs)});
  return outputs;
}

absl::StatusOr<ValueId> Graph::Apply(std::string_view op, std::vector<ValueId> inputs,
                                     Attrs attrs) {
  LS_TRY_ASSIGN(const auto outputs, AddNode(op, std::move(inputs), std::move(attrs)));
  return outputs.front();
}

Specs Graph::SpecsOf(std::span<const ValueId> ids) const {
  Specs specs;
  for (const ValueId id : ids) specs.push_back(spec(id));
  return specs;
}

}  // namespace lockstep
