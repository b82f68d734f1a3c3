// The tools that the file's ops are lowered with.

#include "ops/imported/lowering.h"

#include <algorithm>

namespace lockstep::imported {

AxisOrder CommonOrder(const std::vector<Tensor>& tensors) {
  return OrderOf(std::ranges::max(tensors, {}, [](const Tensor& tensor) {
                   return std::pair(NumElements(Unexpanded(tensor.view).shape), tensor.batched);
                 }).view);
}

bool AnyIsBatched(const std::vector<Tensor>& tensors) {
  return std::ranges::any_of(tensors, &Tensor::batched);
}

absl::Status ExpectAxes(const Tensor& tensor, size_t least, size_t most) {
  if (tensor.rank() >= least && tensor.rank() <= most) return absl::OkStatus();
  return Invalid("it cannot take an operand of ", FormatShape(tensor.shape()));
}

absl::StatusOr<int64_t> Lowering::Axis() const {
  const int64_t axis = attrs().GetInt("axis");
  if (axis < std::ssize(input().shape())) return axis;
  return Invalid(FormatShape(input().shape()), " has no axis ", axis);
}

const Variable* Lowering::VariableAt(size_t input) const {
  const int64_t index = node_->inputs.at(input) - request_.file.first_tensor();
  return index >= 0 && index < std::ssize(model_.variables) ? &model_.variables[index] : nullptr;
}

bool Lowering::IsFrozenByJob(const Variable& variable) const {
  return Matches(request_.shared.freeze, variable.name);
}

absl::StatusOr<ValueId> Lowering::Dense(const Tensor& tensor, const AxisOrder& order,
                                        bool batched) {
  StridedView view = Permuted(tensor.view, order);
  view.shape = Batched(Samples(batched || tensor.batched), view.shape);
  LS_TRY(CheckShape(view.shape));
  const TensorSpec stored = graph().spec(tensor.value);
  if (stored.dtype != DType::kF32) return Invalid("it cannot compute with batch norm's counter");
  view.strides = Batched(tensor.batched ? stored.elements() / request_.samples : 0, view.strides);
  const auto key = std::tuple(tensor.value, view.shape, view.strides, view.offset);
  if (!copies_.contains(key)) {
    LS_TRY_ASSIGN(copies_[key], CopyStrided(graph(), tensor.value, view));
  }
  return copies_[key];
}

TensorOrError Lowering::Wrap(ValueId value, const Shape& shape, const AxisOrder& order,
                             bool batched) const {
  const Shape whole = Batched(Samples(batched), shape);
  if (!CheckShape(whole).ok() || NumElements(whole) != graph().spec(value).elements() ||
      order.size() != shape.size()) {
    return Invalid("its result is not ", FormatShape(shape));
  }
  return Tensor{value, DenseView(shape, order), batched};
}

absl::StatusOr<ValueId> Lowering::Weight(const Tensor& tensor) {
  if (tensor.batched) return Invalid("its weights cannot depend on the input");
  LS_TRY_ASSIGN(const ValueId value, Dense(tensor, RowMajor(tensor.rank())));
  return graph().View(value, tensor.shape());
}

TensorOrError Lowering::Number(double number) {
  const auto single = static_cast<float>(number);
  LS_TRY_ASSIGN(const ValueId value, Constant(graph(), {1}, {&single, 1}));
  return Tensor{.value = value, .number = single};
}

TensorOrError Lowering::Reshape(const Tensor& tensor, const Shape& shape) {
  if (NumElements(shape) != NumElements(tensor.shape()))
    return Invalid(FormatShape(tensor.shape()), " cannot become ", FormatShape(shape));
  if (const auto view = Reshaped(tensor.view, shape)) return tensor.Viewed(*view);
  const AxisOrder order = OrderForReshape(tensor.view, shape);
  LS_TRY_ASSIGN(const ValueId copy, Dense(tensor, order));
  return Tensor{copy, *Reshaped(DenseView(tensor.shape(), order), shape), tensor.batched};
}

// An axis on which all operands are broadcast is computed once, and stays broadcast. That is how
// attention's mask stays one row for each sample.
TensorOrError Lowering::Map(std::string_view function, const std::vector<Tensor>& operands) {
  Shape shape;
  for (const Tensor& operand : operands) {
    LS_TRY_ASSIGN(shape, BroadcastShape(shape, operand.shape()));
  }
  std::vector<Tensor> aligned;
  Shape computed;
  for (const Tensor& operand : operands) {
    aligned.push_back(operand.Viewed(Unexpanded(*Expanded(operand.view, shape))));
    computed = *BroadcastShape(computed, aligned.back().shape());
  }
  const AxisOrder order = CommonOrder(aligned);
  const bool all_are_numbers =
      std::ranges::all_of(operands, [](const Tensor& one) { return one.number.has_value(); });
  std::vector<Operand> dense;
  for (const Tensor& operand : aligned) {
    if (operand.number && !all_are_numbers) {
      dense.emplace_back(*operand.number);
    } else {
      LS_TRY_ASSIGN(dense.emplace_back(), Dense(operand, order));
    }
  }
  LS_TRY_ASSIGN(const ValueId value, lockstep::Map(graph(), function, std::move(dense)));
  LS_TRY_ASSIGN(const Tensor result, Wrap(value, computed, order, AnyIsBatched(operands)));
  return result.Viewed(*Expanded(result.view, shape));
}

TensorOrError Lowering::Reduce(std::string_view kind, const Tensor& tensor, const Ints& axes) {
  const AxisOrder order = OrderOf(tensor.view);
  Shape shape = tensor.shape();
  Ints places;
  for (const int64_t axis : axes) {
    if (axis >= std::ssize(shape)) return Invalid(FormatShape(shape), " has no axis ", axis);
    shape[axis] = 1;
    places.push_back(1 + PlaceOf(order, axis));
  }
  std::ranges::sort(places);
  LS_TRY_ASSIGN(const ValueId x, Dense(tensor, order));
  LS_TRY_ASSIGN(const ValueId y, lockstep::Reduce(graph(), kind, x, places));
  return Wrap(y, shape, order, tensor.batched);
}

bool Lowering::LimitIds(const Tensor& ids, int64_t count) {
  const GraphFile& file = request_.file;
  const auto largest = static_cast<double>(count - 1);
  const int64_t leaf = std::ranges::find(tensors_, ids.value, &Tensor::value) - tensors_.begin();
  if (leaf >= file.first_constant() && leaf < file.first_node()) {
    return std::ranges::all_of(file.constants[leaf - file.first_constant()].values,
                               [&](float id) { return id >= 0 && id <= largest; });
  }
  if (leaf >= file.first_tensor() || file.inputs[leaf].spec.dtype == DType::kF32 ||
      NumElements(Unexpanded(ids.view).shape) != file.inputs[leaf].spec.elements()) {
    return false;
  }
  ValueRule& rule = request_.inputs[leaf].rule;
  rule.min = 0;
  if (largest >= rule.max) return true;
  rule.max = largest;
  rule.explanation =
      absl::StrCat("the model looks up '", file.inputs[leaf].name, "' in a table of ", count,
                   " rows, so it takes whole numbers from 0 to ", count - 1);
  return true;
}

}  // namespace lockstep::imported
