#include "ops/general/walk.h"

#include <ranges>

#include "core/base/arithmetic.h"

namespace lockstep::general {

Axes Coalesce(const Axes& axes) {
  Axes merged;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    Offsets span = axis.strides;
    for (int64_t& stride : span) stride *= axis.size;
    if (!merged.empty() && merged.back().strides == span) {
      merged.back() = {merged.back().size * axis.size, axis.strides};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

Walk Walk::Plain(const Axes& axes) {
  Walk walk = {.items = 1};
  for (const Axis& axis : axes) {
    if (axis.size == 0) return {};
  }
  for (const Axis& axis : axes | std::views::reverse) {
    if (axis.size == 1) continue;
    walk.axes.at(walk.rank++) = axis;
    walk.items *= axis.size;
  }
  return walk;
}

Walk Walk::Along(Axes axes, size_t lane_axis, int64_t width) {
  Axis& runs = axes.at(lane_axis);
  runs.strides[kLane] = 1;
  const Axis lanes = runs;
  runs.size = DivideRoundingUp(runs.size, width);
  for (int64_t& stride : runs.strides) stride *= width;
  Walk walk = Plain(axes);
  walk.lanes = lanes;
  walk.width = width;
  return walk;
}

Walk Walk::InRuns(const Axes& axes, int64_t width, int uniform) {
  Axes merged = Coalesce(axes);
  merged.emplace_back();  // In case no other axis can have the lanes.
  size_t best = merged.size() - 1;
  for (size_t k = best; k-- > 0 && merged[best].size < kShortestRun;) {
    if (merged[k].strides[uniform] == 0 && merged[k].size > merged[best].size) best = k;
  }
  return Along(std::move(merged), best, width);
}

}  // namespace lockstep::general
