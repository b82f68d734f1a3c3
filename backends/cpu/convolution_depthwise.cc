// The gradient of a depthwise convolution's filters. An *item* is one tap of a block of channels.
// One thread sums it over all pixels in a fixed order, so its bits do not depend on the threads.

#include <vector>

#include "backends/cpu/convolution.h"
#include "backends/cpu/patch_geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/convolution_depthwise.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kItemChannels = 64;

struct DepthwiseItem {
  Range channels;
  int64_t row_tap;
  AxisPart columns;
};

// Adds to `sums` the products of `pixels` pixels, for each of `channels` channels.
template <typename T>
HWY_INLINE void AddRow(const T* dy, int64_t dy_step, const T* x, int64_t x_step, int64_t pixels,
                       int64_t channels, float* sums) {
  const auto add = [&]<int kVectors>(std::integral_constant<int, kVectors>, auto lanes) HWY_ATTR {
    Reals<kVectors> row;
    Unroll<kVectors>([&](int v) HWY_ATTR { row[v] = Splat(0); });
    for (int64_t i = 0; i < pixels; ++i) {
      Unroll<kVectors>([&](int v) HWY_ATTR {
        row[v] = hn::MulAdd(lanes.Load(dy + i * dy_step + v * kLanes),
                            lanes.Load(x + i * x_step + v * kLanes), row[v]);
      });
    }
    Unroll<kVectors>([&](int v) HWY_ATTR {
      lanes.Store(lanes.Load(sums + v * kLanes) + row[v], sums + v * kLanes);
    });
  };
  int64_t at = 0;
  for (; at + 4 * kLanes <= channels; at += 4 * kLanes)
    add(std::integral_constant<int, 4>(), Lanes<true>{at, kLanes});
  ForEachVector({at, channels},
                [&](auto lanes) HWY_ATTR { add(std::integral_constant<int, 1>(), lanes); });
}

// `sums` is [items, kItemChannels]. All items take a row of dy while it is in the cache.
template <typename T>
HWY_NOINLINE HWY_FLATTEN void SumItems(const Window& w, std::span<const DepthwiseItem> items,
                                       const T* dy, const T* x, float* sums) {
  for (int64_t line = 0; line < w.images * w.rows.output; ++line) {
    const int64_t image = line / w.rows.output;
    const int64_t output_row = line % w.rows.output;
    for (size_t i = 0; i < items.size(); ++i) {
      const auto& [channels, row_tap, columns] = items[i];
      const int64_t row = w.rows.InputAt(output_row, row_tap);
      if (row < 0 || row >= w.rows.input) continue;
      const int64_t output = line * w.columns.output + columns.outputs.begin;
      const int64_t input = (image * w.rows.input + row) * w.columns.input +
                            w.columns.InputAt(columns.outputs.begin, columns.taps.begin);
      AddRow(dy + output * w.channels + channels.begin, w.channels,
             x + input * w.channels + channels.begin, w.columns.stride * w.channels,
             columns.outputs.size(), channels.size(), sums + i * kItemChannels);
    }
  }
}

KernelOrError PrepareItems(const KernelSetup& setup, const Convolution& c) {
  const Window& w = c.window;
  std::vector<AxisPart> columns;  // One for each tap. It has no outputs if it meets only padding.
  columns.reserve(w.columns.kernel);
  for (int64_t tap = 0; tap < w.columns.kernel; ++tap) columns.push_back({{}, {tap, tap + 1}});
  for (const AxisPart& part : PartsByTap(w.columns)) columns[part.taps.begin] = part;
  std::vector<DepthwiseItem> all;
  for (int64_t first = 0; first < w.channels; first += kItemChannels) {
    for (int64_t tap = 0; tap < c.taps(); ++tap) {
      all.push_back({{first, std::min(first + kItemChannels, w.channels)},
                     tap / w.columns.kernel,
                     columns[tap % w.columns.kernel]});
    }
  }
  const auto body = [=](const KernelArgs& args, Range own) HWY_ATTR {
    const auto items = std::span(all).subspan(own.begin, own.size());
    float* sums = static_cast<float*>(args.scratch) + own.begin * kItemChannels;
    std::fill_n(sums, own.size() * kItemChannels, 0.0F);
    args.floats_in(0).is_bf16()
        ? SumItems(c.window, items, args.in<BFloat16>(0), args.in<BFloat16>(1), sums)
        : SumItems(c.window, items, args.in(0), args.in(1), sums);
    for (int64_t item = own.begin; item < own.end; ++item, sums += kItemChannels) {
      const Range channels = all[item].channels;
      for (int64_t i = 0; i < channels.size(); ++i)
        args.floats_out(0).Set((channels.begin + i) * c.taps() + item % c.taps(), sums[i]);
    }
  };
  return ParallelKernel(
      setup,
      {std::ssize(all), c.pixels() * kItemChannels, all.size() * kItemChannels * sizeof(float)},
      body);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(PrepareItems);

KernelOrError PrepareDepthwiseFilterGradient(const KernelSetup& setup, const Convolution& c) {
  return HWY_DYNAMIC_DISPATCH(PrepareItems)(setup, c);
}

}  // namespace lockstep::cpu
#endif
