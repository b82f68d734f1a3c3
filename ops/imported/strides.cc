#include "ops/imported/strides.h"

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

// Some neighbouring axes before a reshape, and those that hold the same elements after it.
struct AxisGroup {
  Ints from;
  Ints to;
};

// Finds the smallest groups. Axes of size 1 are in none.
std::vector<AxisGroup> GroupAxes(const Shape& from, const Shape& to) {
  std::vector<AxisGroup> groups;
  int64_t before = 1;
  int64_t after = 1;
  for (int64_t i = 0, j = 0; i < std::ssize(from) || j < std::ssize(to);) {
    const bool takes_from = j == std::ssize(to) || (i < std::ssize(from) && before <= after);
    const int64_t axis = takes_from ? i++ : j++;
    const int64_t size = (takes_from ? from : to)[axis];
    if (size == 1) continue;
    if (before == after) groups.emplace_back();
    (takes_from ? groups.back().from : groups.back().to).push_back(axis);
    (takes_from ? before : after) *= size;
  }
  return groups;
}

}  // namespace

AxisOrder RowMajor(size_t rank) {
  AxisOrder order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

AxisOrder ChannelsLast(size_t rank) {
  AxisOrder order = RowMajor(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

AxisOrder OrderOf(const StridedView& view) {
  AxisOrder order = RowMajor(view.shape.size());
  Ints places = order;
  std::erase_if(places, [&](int64_t i) { return view.shape[i] == 1 || view.strides[i] == 0; });
  Ints axes = places;
  std::ranges::stable_sort(axes, std::greater(), [&](int64_t i) { return view.strides[i]; });
  for (size_t i = 0; i < axes.size(); ++i) order[places[i]] = axes[i];
  return order;
}

AxisOrder EndingRowMajor(AxisOrder order, size_t count) {
  const int64_t rank = std::ssize(order);
  const int64_t first = rank - static_cast<int64_t>(count);
  std::erase_if(order, [&](int64_t axis) { return axis >= first; });
  for (int64_t axis = first; axis < rank; ++axis) order.push_back(axis);
  return order;
}

int64_t PlaceOf(const AxisOrder& order, int64_t axis) {
  return std::ranges::find(order, axis) - order.begin();
}

Ints Permuted(const Ints& values, const Ints& axes) {
  Ints permuted;
  for (const int64_t axis : axes) permuted.push_back(values[axis]);
  return permuted;
}

StridedView Permuted(const StridedView& view, const Ints& axes) {
  return {Permuted(view.shape, axes), Permuted(view.strides, axes), view.offset};
}

StridedView DenseView(const Shape& shape, const AxisOrder& order) {
  StridedView view = {shape, Ints(shape.size())};
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;)
    view.strides[order[i]] = std::exchange(stride, stride * shape[order[i]]);
  return view;
}

StridedView Unexpanded(StridedView view) {
  for (size_t i = 0; i < view.shape.size(); ++i) {
    if (view.strides[i] == 0) view.shape[i] = 1;
  }
  return view;
}

absl::StatusOr<StridedView> Expanded(const StridedView& view, const Shape& shape) {
  LS_TRY_ASSIGN(const Shape common, BroadcastShape(view.shape, shape));
  if (common != shape)
    return Invalid(FormatShape(view.shape), " does not expand to ", FormatShape(shape));
  StridedView expanded = {shape, Ints(shape.size()), view.offset};
  for (size_t i = 0; i < view.shape.size(); ++i) {
    if (view.shape[i] > 1) expanded.strides[shape.size() - view.shape.size() + i] = view.strides[i];
  }
  return expanded;
}

std::optional<StridedView> Reshaped(const StridedView& view, const Shape& shape) {
  StridedView reshaped = {shape, Ints(shape.size()), view.offset};
  for (const auto& [from, to] : GroupAxes(view.shape, shape)) {
    for (size_t i = 1; i < from.size(); ++i) {
      if (view.strides[from[i - 1]] != view.strides[from[i]] * view.shape[from[i]])
        return std::nullopt;
    }
    int64_t stride = view.strides[from.back()];
    for (size_t i = to.size(); i-- > 0;)
      reshaped.strides[to[i]] = std::exchange(stride, stride * shape[to[i]]);
  }
  return reshaped;
}

AxisOrder OrderForReshape(const StridedView& view, const Shape& shape) {
  std::vector<AxisGroup> groups = GroupAxes(view.shape, shape);
  const AxisOrder present = OrderOf(view);
  std::ranges::sort(groups, {}, [&](const AxisGroup& group) {
    int64_t innermost = 0;
    for (const int64_t axis : group.from) innermost = std::max(innermost, PlaceOf(present, axis));
    return innermost;
  });
  AxisOrder order = present;
  std::erase_if(order, [&](int64_t axis) { return view.shape[axis] > 1; });
  for (const AxisGroup& group : groups)
    order.insert(order.end(), group.from.begin(), group.from.end());
  return order;
}

}  // namespace lockstep
