// The arithmetic of views. None of it touches a graph.

#ifndef LOCKSTEP_OPS_IMPORTED_STRIDES_H_
#define LOCKSTEP_OPS_IMPORTED_STRIDES_H_

#include <optional>

#include "ops/general/general.h"

namespace lockstep {

// Lists axes as they lie in memory, from the outermost to the innermost.
using AxisOrder = Ints;

AxisOrder RowMajor(size_t rank);
AxisOrder ChannelsLast(size_t rank);  // For [B, C, ...].
// Axes of size 1 and broadcast axes could lie anywhere, so they keep their places.
AxisOrder OrderOf(const StridedView& view);
// Moves the last `count` axes to the end of the order, where they lie as in a row-major tensor.
AxisOrder EndingRowMajor(AxisOrder order, size_t count);
int64_t PlaceOf(const AxisOrder& order, int64_t axis);

Ints Permuted(const Ints& values, const Ints& axes);
StridedView Permuted(const StridedView& view, const Ints& axes);
StridedView DenseView(const Shape& shape, const AxisOrder& order);

// Returns the view with size 1 on each broadcast axis.
StridedView Unexpanded(StridedView view);
// Broadcasts as NumPy does.
absl::StatusOr<StridedView> Expanded(const StridedView& view, const Shape& shape);

// Returns nullopt if no strides give the view's elements that shape. They do once they are dense in
// OrderForReshape, which is as near to their present order as it can be.
std::optional<StridedView> Reshaped(const StridedView& view, const Shape& shape);
AxisOrder OrderForReshape(const StridedView& view, const Shape& shape);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_IMPORTED_STRIDES_H_
