#include "ops/general/general.h"

#include "ops/general/helpers.h"

namespace lockstep {
namespace general {

absl::Status CheckWalkable(const Shape& shape) {
  LS_TRY(CheckShape(shape));
  if (std::ssize(shape) - std::ranges::count(shape, 1) <= kMostAxes) return absl::OkStatus();
  return Invalid("the shape ", FormatShape(shape), " has more than ", kMostAxes,
                 " axes that are longer than 1");
}

absl::Status CheckAxis(const Shape& shape, int64_t axis) {
  if (axis >= 0 && axis < std::ssize(shape)) return absl::OkStatus();
  return Invalid("the shape ", FormatShape(shape), " has no axis ", axis);
}

absl::Status ExpectFloats(const Specs& inputs, size_t count) {
  if (inputs.size() != count) return Invalid("expected ", count, " inputs but got ", inputs.size());
  for (const TensorSpec& input : inputs) {
    if (input.dtype != DType::kF32) return Invalid("expected float32 but got ", FormatSpec(input));
  }
  return absl::OkStatus();
}

absl::StatusOr<Shape> CommonShape(const Specs& specs) {
  if (specs.empty()) return Invalid("at least one operand must be a tensor");
  LS_TRY(ExpectFloats(specs, specs.size()));
  Shape shape = specs[0].shape;
  for (const TensorSpec& spec : specs) {
    if (spec.shape.size() != shape.size()) {
      return Invalid("the shapes ", FormatShape(shape), " and ", FormatShape(spec.shape),
                     " do not broadcast");
    }
    LS_TRY_ASSIGN(shape, BroadcastShape(shape, spec.shape));
  }
  LS_TRY(CheckWalkable(shape));
  return shape;
}

Ints DenseStrides(const Shape& shape) {
  Ints strides(shape.size(), 1);
  for (size_t k = shape.size(); k-- > 1;) strides[k - 1] = strides[k] * shape[k];
  return strides;
}

Shape AroundAxis(const Shape& shape, int64_t axis) {
  const auto at = shape.begin() + axis;
  return {NumElements({shape.begin(), at}), *at, NumElements({at + 1, shape.end()})};
}

}  // namespace general

void RegisterGeneralOps(Registry& registry) {
  general::RegisterIndexOps(registry);
  general::RegisterMapOps(registry);
  general::RegisterReduceOps(registry);
  general::RegisterResampleOps(registry);
  general::RegisterSourceOps(registry);
  general::RegisterStridedOps(registry);
}

}  // namespace lockstep
