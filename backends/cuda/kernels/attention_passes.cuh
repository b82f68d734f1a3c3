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
// that rises. Biased scores may be too large to convert to base 2, so only their differences are.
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
      const float peak = fmaxf(peaks[row], Walk::kBiased ? highest[row] : highest[row] * scale);
      shrink[row] = ptx::Exp2(Walk::kBiased ? (peaks[row] - peak) * kLog2E : peaks[row] - peak);
      peaks[row] = peak;
    });
    weights.ForEach([&](int row, int, float& weight) {
      weight = ptx::Exp2(Walk::kBiased ? (weight - peaks[row]) * kLog2E
                                       : fmaf(weight, scale, -peaks[row]));
    });
    const ByRow more = weights.ReduceRows([](float a, float b) { return a + b; });
    ForLanes<Walk::kLaneRows>(
        [&](int row) { totals[row] = fmaf(totals[row], shrink[row], more[row]); });
    if (args.a.drops) walk.DrawDropout().Apply(weights);
    sums.ForEach([&](int row, int, float& sum) { sum *= shrink[row]; });
    walk.AddWeighted(weights, 1, sums);
  });

  ForLanes<Walk::kLaneRows>([&](int row) {
    if (Walk::kBiased && totals[row] == 0) totals[row] = 1;  // The bias hides every key.
    const float log = logf(totals[row]);
    const float statistic = Walk::kBiased ? log : fmaf(peaks[row], std::numbers::ln2_v<float>, log);
    if (LaneInQuad() == 0 && Walk::OwnSlice() == 0 && walk.Position(row) < args.a.length) {
      args.statistics[walk.QueryIndex(row)] = statistic;
      if (Walk::kBiased) args.statistics[args.a.PeaksAt(0, 0) + walk.QueryIndex(row)] = peaks[row];
    }
  });
  walk.Write(sums, [&](int row) { return 1 / totals[row]; }, args.results[0]);
}

// The two gradient passes differ in whether the queries are the rows or the columns.
template <typename Walk>
__global__ void __launch_bounds__(Walk::kThreads, Walk::kBlocks) AttendBackward(PassArgs args) {
  Walk walk(args);
  const float scale = Walk::kBiased ? kLog2E : args.a.scale * kLog2E;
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

template <Pass kPass, typename Format, int kWidth, TileSizes kSizes, bool kBiased>
cudaError_t LaunchTiled(cudaStream_t stream, PassArgs args) {
  using Walk = TileWalk<kPass, Format, kWidth, kSizes, kBiased>;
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

// The tilings are those of the three passes, in order.
template <typename Format, int kWidth, TileSizes kForward, TileSizes kQueries, TileSizes kKeys,
          bool kBiased = false>
cudaError_t LaunchOneOf(cudaStream_t stream, Pass pass, const PassArgs& args) {
  if (pass == Pass::kForward)
    return LaunchTiled<Pass::kForward, Format, kWidth, kForward, kBiased>(stream, args);
  if (pass == Pass::kQueryGradient)
    return LaunchTiled<Pass::kQueryGradient, Format, kWidth, kQueries, kBiased>(stream, args);
  return LaunchTiled<Pass::kKeyValueGradient, Format, kWidth, kKeys, kBiased>(stream, args);
}

// Has a LaunchOneOf by precision, and then for the widths 64 and 128.
using PassLaunches = std::array<cudaError_t (*)(cudaStream_t, Pass, const PassArgs&), 6>;

template <bool kBiased>
cudaError_t LaunchFrom(const PassLaunches& launches, cudaStream_t stream, Pass pass,
                       Precision precision, const PassArgs& args) {
#ifndef __CUDACC__
  // Tests run this code on the CPU, where their tiny models would be slow with so much padding.
  constexpr TileSizes kTiny = {1, 16, 16, 1};
  constexpr std::array kTinyLaunches = {LaunchOneOf<Fp32Format, 16, kTiny, kTiny, kTiny, kBiased>,
                                        LaunchOneOf<Tf32Format, 16, kTiny, kTiny, kTiny, kBiased>,
                                        LaunchOneOf<Bf16Format, 16, kTiny, kTiny, kTiny, kBiased>};
  if (args.a.head_dim <= 16) return kTinyLaunches[static_cast<int>(precision)](stream, pass, args);
#endif
  const int index = 2 * static_cast<int>(precision) + (args.a.head_dim > 64 ? 1 : 0);
  return launches[index](stream, pass, args);
}

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_PASSES_CUH_
