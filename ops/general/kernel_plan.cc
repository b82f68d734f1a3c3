#include "ops/general/kernel_plan.h"

#include "core/device/region.h"
#include "ops/general/helpers.h"

namespace lockstep::general {

std::map<std::string, KernelPlanner> KernelPlanners() {
  return {{"map", PlanMap},
          {"outer_map", PlanMap},
          {"detached_map", PlanMap},
          {"reduce", PlanReduce},
          {"copy_strided", PlanCopyStrided},
          {"place_strided", PlanPlaceStrided},
          {FusedOp("place_strided", "add"), PlanPlaceStrided},
          {"resample", PlanResample},
          {"resample_grad", PlanResample},
          {"cumulative_sum", PlanCumulativeSum},
          {"gather", PlanGather},
          {"gather_grad", PlanGatherGradient},
          {"to_indices", PlanToIndices},
          {"from_indices", PlanFromIndices},
          {"draw", PlanDraw},
          {"constant", PlanConstant}};
}

Axes AxesOf(const Shape& shape, const std::map<int, Shape>& channels) {
  Axes axes;
  for (const int64_t size : shape) axes.push_back({size});
  for (const auto& [channel, own] : channels) {
    const Ints strides = DenseStrides(own);
    for (size_t k = 0; k < axes.size(); ++k) axes[k].strides[channel] = own[k] > 1 ? strides[k] : 0;
  }
  return axes;
}

Walk InOrder(int64_t count, int64_t width) {
  return Walk::InRuns(AxesOf({count}, {{0, {count}}, {kOutput, {count}}}), width);
}

Pass ClearOutput(const KernelSetup& setup, int64_t width) {
  return {InOrder(setup.outputs[0].elements(), width),
          [](const KernelArgs& args) -> Body { return CopyBody{.y = args.floats_out(0)}; }};
}

absl::StatusOr<Buffer> UploadTable(Device& device, std::span<const std::byte> bytes) {
  if (bytes.empty()) return Buffer();
  LS_TRY_ASSIGN(const auto stream, device.NewStream("kernel setup"));
  LS_TRY_ASSIGN(Region table, Region::OnDevice(device, bytes.size()));
  LS_TRY(Upload(*stream, table, bytes.data()));
  return table.buffer();
}

}  // namespace lockstep::general
