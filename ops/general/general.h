// The general ops, from which imported models are built. Values are float32: a boolean is 0 or 1,
// and an integer is exact up to 2^24. Each function adds nodes to the graph, and refuses operands
// that do not fit together as INVALID_ARGUMENT.

#ifndef LOCKSTEP_OPS_GENERAL_GENERAL_H_
#define LOCKSTEP_OPS_GENERAL_GENERAL_H_

#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "core/graph/graph.h"

namespace lockstep {

void RegisterGeneralOps(Registry& registry);

// A value, or a number that stands for every element.
using Operand = std::variant<ValueId, double>;

// Applies a function to each element. The values have one rank, and an axis of size 1 is broadcast.
absl::StatusOr<ValueId> Map(Graph& graph, std::string_view function, std::vector<Operand> operands);

// `kind` is sum, max, min, argmax or argmin. The axes remain, with size 1.
absl::StatusOr<ValueId> Reduce(Graph& graph, std::string_view kind, ValueId x, const Ints& axes);
absl::StatusOr<ValueId> SumOfProducts(Graph& graph, ValueId a, ValueId b, const Ints& axes);

// Some of a value's elements, as PyTorch describes a view. Only a stride of 0 repeats an element.
struct StridedView {
  Shape shape;
  Ints strides;
  int64_t offset = 0;
};
absl::StatusOr<ValueId> CopyStrided(Graph& graph, ValueId x, const StridedView& view);

// Row i has the entries from starts[i] up to starts[i + 1].
struct SparseMatrix {
  Ints starts;
  Ints columns;
  Floats weights;
};
// Multiplies each line of `x` along `axis` by the matrix.
absl::StatusOr<ValueId> Resample(Graph& graph, ValueId x, int64_t axis, const SparseMatrix& matrix);

absl::StatusOr<ValueId> CumulativeSum(Graph& graph, ValueId x, int64_t axis);

// Is torch.gather, but broadcasts the other axes. An index that is out of range gives NaN.
absl::StatusOr<ValueId> Gather(Graph& graph, ValueId x, int64_t axis, ValueId indices);

// `kind` is uniform or normal. If `per_sample`, axis 0 is the batch. Otherwise every micro-batch of
// a step gets the same numbers.
absl::StatusOr<ValueId> Draw(Graph& graph, std::string_view kind, const Shape& shape,
                             ValueId draw_position, int64_t layer, bool per_sample);

absl::StatusOr<ValueId> Constant(Graph& graph, const Shape& shape, std::span<const float> values);

// These convert to and from int32. An index is clamped to [0, count), and NaN becomes 0.
absl::StatusOr<ValueId> ToIndices(Graph& graph, ValueId x, int64_t count);
absl::StatusOr<ValueId> FromIndices(Graph& graph, ValueId x);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_GENERAL_GENERAL_H_
