// The arithmetic of the passes in attention.h. Softmax works in powers of 2, which a GPU has an
// instruction for.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_PASSES_CUH_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_PASSES_CUH_

#include <array>
#include <limits>
#include <numbers>

#include "backends/cuda/kernels/attention_walk.cuh"

namespace lockstep::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// An online softmax: weights are relative to the highest score so far, and the sums shrink whenever
// that rises.
template <typename Walk>
__global__ void __launch_bounds__(Walk::kThreads, Walk::kBlocks) Attend(PassArgs args) {
  using ByRow = std::array<float, Walk::kLaneRows>;
  Walk walk(args);
  const float scale = args.a.scale * kLog2E;
  typename Walk::Result sums;
  ByRow peaks, totals{};
  // The peak starts finite, because a row may see nothing of its first tiles.
  ForLanes<Walk::kLaneRows>([&](int row) { peaks[row] = std::numeric_limits<float>::lowest(); });

  walk.ForEachTile([&](auto& products) {
    auto& weights = products[0];
    const ByRow highest = weights.ReduceRows([](float a, float b) { return fmaxf(a, b); });
    ByRow shrink;
    ForLanes<Walk::kLaneRows>([&](int row) {
      const float peak = fmaxf(peaks[row], highest[row] * scale);
      shrink[row] = ptx::Exp2(peaks[row] - peak);
      peaks[row] = peak;
    });
    weights.ForEach(
        [&](int row, int, float& weight) { weight = ptx::Exp2(fmaf(weight, scale, -peaks[row])); });
    const ByRow more = weights.ReduceRows([](float a, float b) { return a + b; });
    ForLanes<Walk::kLaneRows>(
        [&](int row) { totals[row] = fmaf(totals[row], shrink[row], more[row]); });
    if (args.a.drops) walk.DrawDropout().Apply(weights);
    sums.ForEach([&](int row, int, float& sum) { sum *= shrink[row]; });
    walk.AddWeighted(weights, 1, sums);
  });

  ForLanes<Walk::kLaneRows>([&](int row) {
    const float statistic = fmaf(peaks[row], std::numbers::ln2_v<float>, logf(totals[row]));
    if (LaneInQuad() == 0 && Walk::OwnSlice() == 0 && walk.Position(row) < args.a.length)
      args.statistics[walk.QueryIndex(row)] = statistic;
  });
  walk.Write(sums, [&](int row) { return 1 / totals[row]; }, args.results[0]);
}

// The two gradient passes differ in whether the queries are the rows or the columns.
template <typename Walk>
__global__ void __launch_bounds__(Walk::kThreads, Walk::kBlocks) AttendBackward(PassArgs args) {
  Walk walk(args);
  const float scale = args.a.scale * kLog2E;
  typename Walk::Result sums, value_sums;
  std::array<QueryNote, Walk::kLaneRows> own_notes{};
  if constexpr (!Walk::kOwnsKeys)
    ForLanes<Walk::kLaneRows>([&](int row) { own_notes[row] = args.notes[walk.QueryIndex(row)]; });

  walk.ForEachTile([&](auto& products) {
    auto& weights = products[0];
    auto& gradients = products[1];  // First those of the weights, and then those of the scores.
    KeptWeights<Walk::kLaneRows> kept{};
    if (args.a.drops) {
      kept = walk.DrawDropout();
      kept.Apply(gradients);
    }
    weights.ForEach([&](int row, int column, float& weight) {
      const QueryNote note = Walk::kOwnsKeys ? walk.StreamedNote(column) : own_notes[row];
      weight = ptx::Exp2(fmaf(weight, scale, -note.statistic));
      gradients.at(row, column) = weight * (gradients.at(row, column) - note.mean);
    });
    if (Walk::kOwnsKeys && args.a.drops) kept.Apply(weights);
    walk.AddWeighted(gradients, 0, sums);
    if constexpr (Walk::kOwnsKeys) walk.AddWeighted(weights, 1, value_sums);
  });

  walk.Write(sums, [&](int) { return args.a.scale; }, args.results[0]);
  if constexpr (Walk::kOwnsKeys) walk.Write(value_sums, [](int) { return 1.0F; }, args.results[1]);
}

template <Pass kPass, typename Format, int kWidth, TileSizes kSizes>
cudaError_t LaunchTiled(cudaStream_t stream, PassArgs args) {
  using Walk = TileWalk<kPass, Format, kWidth, kSizes>;
  void (*kernel)(PassArgs) = nullptr;
  if constexpr (kPass == Pass::kForward) {
    kernel = Attend<Walk>;
  } else {
    kernel = AttendBackward<Walk>;
  }
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Walk::kSharedBytes);
  if (error != cudaSuccess) return error;
  std::array<void*, 1> arguments = {&args};
  return cudaLaunchKernel(kernel, Walk::Grid(args.a), dim3(Walk::kThreads), arguments.data(),
                          Walk::kSharedBytes, stream);
}

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_PASSES_CUH_
