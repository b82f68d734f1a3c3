// Shared by the files of this folder. Each has a few ops, with their shapes, gradients and plans.

#ifndef LOCKSTEP_OPS_GENERAL_HELPERS_H_
#define LOCKSTEP_OPS_GENERAL_HELPERS_H_

#include "ops/general/general.h"
#include "ops/general/kernel_plan.h"
#include "ops/op_helpers.h"

namespace lockstep::general {

void RegisterIndexOps(Registry& registry);
void RegisterMapOps(Registry& registry);
void RegisterReduceOps(Registry& registry);
void RegisterResampleOps(Registry& registry);
void RegisterSourceOps(Registry& registry);
void RegisterStridedOps(Registry& registry);

using PlanOrError = absl::StatusOr<KernelPlan>;
PlanOrError PlanConstant(const KernelSetup& setup, int64_t width);
PlanOrError PlanCopyStrided(const KernelSetup& setup, int64_t width);
PlanOrError PlanCumulativeSum(const KernelSetup& setup, int64_t width);
PlanOrError PlanDraw(const KernelSetup& setup, int64_t width);
PlanOrError PlanFromIndices(const KernelSetup& setup, int64_t width);
PlanOrError PlanGather(const KernelSetup& setup, int64_t width);
PlanOrError PlanGatherGradient(const KernelSetup& setup, int64_t width);
PlanOrError PlanMap(const KernelSetup& setup, int64_t width);
PlanOrError PlanPlaceStrided(const KernelSetup& setup, int64_t width);
PlanOrError PlanReduce(const KernelSetup& setup, int64_t width);
PlanOrError PlanResample(const KernelSetup& setup, int64_t width);
PlanOrError PlanToIndices(const KernelSetup& setup, int64_t width);

// For shapes.

// Fails if the shape is too large, or has more than kMostAxes axes that are longer than 1.
absl::Status CheckWalkable(const Shape& shape);
absl::Status CheckAxis(const Shape& shape, int64_t axis);
// Checks that there are `count` inputs, and that they are float32.
absl::Status ExpectFloats(const Specs& inputs, size_t count);
// Returns the shape to which one or more float32 tensors of one rank broadcast.
absl::StatusOr<Shape> CommonShape(const Specs& specs);
Ints DenseStrides(const Shape& shape);
// Returns [outer, size, inner], in which the axes before `axis` are one, as are those after it.
Shape AroundAxis(const Shape& shape, int64_t axis);

// For gradients. Shapes are passed by value, as a graph's own move when it grows.

// Is Map for the functions that have no name.
absl::StatusOr<ValueId> ApplyFunction(Graph& graph, Function function,
                                      const std::vector<Operand>& operands);
// Each gives a value of `shape`. It sums the axes on which that is 1, and repeats its own such
// axes.
absl::StatusOr<ValueId> SumTo(Graph& graph, ValueId x, Shape shape);
absl::StatusOr<ValueId> ProductTo(Graph& graph, ValueId a, ValueId b, Shape shape);
absl::StatusOr<ValueId> Expand(Graph& graph, ValueId x, Shape shape);
absl::StatusOr<ValueId> Zeros(Graph& graph, Shape shape);

// For plans.

// Returns the axes of `shape`. Each channel follows a dense tensor that is broadcast to it.
Axes AxesOf(const Shape& shape, const std::map<int, Shape>& channels);
// Walks through `count` elements, in channel 0 and in the output's.
Walk InOrder(int64_t count, int64_t width);
Pass ClearOutput(const KernelSetup& setup, int64_t width);
absl::StatusOr<Buffer> UploadTable(Device& device, std::span<const std::byte> bytes);

}  // namespace lockstep::general

#endif  // LOCKSTEP_OPS_GENERAL_HELPERS_H_
