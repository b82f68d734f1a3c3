// These kernels do not use oneDNN's pooling. Its record of the maxima has a layout and size of its
// own, and its averages divide differently from PyTorch's under ceil_mode.

#include <algorithm>
#include <limits>

#include "backends/cpu/kernels.h"
#include "ops/window.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/pooling.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// The input pixels under one window, as (first, count, step) along an axis, without the padding.
struct Taps {
  HWY_INLINE Taps(const WindowAxis& axis, int64_t output)
      : first(axis.InputAt(output, 0)), count(axis.kernel), step(axis.dilation) {
    padded_count = std::min(count, axis.input + axis.pad_end - first);
    for (; first < 0; first += step) --count;
    while (count > 0 && first + (count - 1) * step >= axis.input) --count;
  }

  int64_t first;
  int64_t count;
  int64_t step;
  int64_t padded_count;  // The count with the padding, but without what ceil_mode adds beyond it.
};

// One output pixel of one image.
struct Cell {
  // Calls visit(pixel, offset) for each input pixel under the window.
  template <typename Visit>
  HWY_INLINE void ForEachTap(const Visit& visit) const {
    for (int64_t r = 0; r < rows.count; ++r) {
      int64_t pixel = (rows.first + r * rows.step) * width + columns.first;
      for (int64_t c = 0; c < columns.count; ++c, pixel += columns.step) {
        visit(SplatWord(static_cast<uint32_t>(pixel)), image + pixel * channels);
      }
    }
  }

  HWY_INLINE Real Divisor(bool counts_padding) const {
    return Splat(static_cast<float>(counts_padding ? rows.padded_count * columns.padded_count
                                                   : rows.count * columns.count));
  }

  Taps rows;
  Taps columns;
  int64_t width;
  int64_t channels;
  int64_t image;   // The input image's offset.
  int64_t output;  // This pixel's offset.
};

// Calls body(cell, lanes) for every output pixel of `images` and every vector of its channels.
// `to_clear`, if any, is an input-shaped array; each image is zeroed just before its cells.
template <typename Body>
HWY_INLINE void ForEachCell(Window w, Range images, float* to_clear, const Body& body) {
  const int64_t image_elements = w.rows.input * w.columns.input * w.channels;
  int64_t output = images.begin * w.rows.output * w.columns.output * w.channels;
  for (int64_t n = images.begin; n < images.end; ++n) {
    if (to_clear != nullptr) std::fill_n(to_clear + n * image_elements, image_elements, 0.0F);
    for (int64_t row = 0; row < w.rows.output; ++row) {
      const Taps rows(w.rows, row);
      for (int64_t column = 0; column < w.columns.output; ++column, output += w.channels) {
        const Cell cell = {rows,       Taps(w.columns, column), w.columns.input,
                           w.channels, n * image_elements,      output};
        ForEachVector({0, w.channels}, [&](auto lanes) HWY_ATTR { body(cell, lanes); });
      }
    }
  }
}

void MaxPool(const Window& window, bool, const KernelArgs& args, Range images) {
  const float* x = args.in(0);
  float* y = args.out(0);
  auto* winners = args.out<uint32_t>(1);
  ForEachCell(window, images, nullptr, [=](const Cell& cell, auto lanes) HWY_ATTR {
    Real best = Splat(-std::numeric_limits<float>::infinity());
    Word winner = SplatWord(~0U);
    cell.ForEachTap([&](Word pixel, int64_t offset) HWY_ATTR {
      FetchAhead(x + offset + lanes.at);
      const Real value = lanes.Load(x + offset);
      const auto wins = hn::Or(value > best, hn::IsNaN(value));
      best = hn::IfThenElse(wins, value, best);
      winner = hn::IfThenElse(hn::RebindMask(kWords, wins), pixel, winner);
    });
    lanes.Store(best, y + cell.output);
    lanes.Store(winner, winners + cell.output);
  });
}

void MaxPoolGradient(const Window& window, bool, const KernelArgs& args, Range images) {
  const float* dy = args.in(0);
  const auto* winners = args.in<uint32_t>(1);
  float* dx = args.out(0);
  ForEachCell(window, images, dx, [=](const Cell& cell, auto lanes) HWY_ATTR {
    const Real gradient = lanes.Load(dy + cell.output);
    const Word winner = lanes.Load(winners + cell.output);
    cell.ForEachTap([&](Word pixel, int64_t offset) HWY_ATTR {
      const Real share = hn::IfThenElseZero(hn::RebindMask(kReals, winner == pixel), gradient);
      lanes.Store(lanes.Load(dx + offset) + share, dx + offset);
    });
  });
}

void AveragePool(const Window& window, bool counts_padding, const KernelArgs& args, Range images) {
  const float* x = args.in(0);
  float* y = args.out(0);
  ForEachCell(window, images, nullptr, [=](const Cell& cell, auto lanes) HWY_ATTR {
    Real sum = Splat(0);
    cell.ForEachTap([&](Word, int64_t offset) HWY_ATTR { sum = sum + lanes.Load(x + offset); });
    lanes.Store(sum / cell.Divisor(counts_padding), y + cell.output);
  });
}

void AveragePoolGradient(const Window& window, bool counts_padding, const KernelArgs& args,
                         Range images) {
  const float* dy = args.in(0);
  float* dx = args.out(0);
  ForEachCell(window, images, dx, [=](const Cell& cell, auto lanes) HWY_ATTR {
    const Real share = lanes.Load(dy + cell.output) / cell.Divisor(counts_padding);
    cell.ForEachTap([&](Word, int64_t offset)
                        HWY_ATTR { lanes.Store(lanes.Load(dx + offset) + share, dx + offset); });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(MaxPool);
HWY_EXPORT(MaxPoolGradient);
HWY_EXPORT(AveragePool);
HWY_EXPORT(AveragePoolGradient);

KernelOrError PoolKernel(const KernelSetup& setup,
                         void (*loop)(const Window&, bool, const KernelArgs&, Range)) {
  const Attrs& attrs = setup.attrs;
  const Shape& input =
      attrs.Has("input_shape") ? attrs.GetInts("input_shape") : setup.inputs[0].shape;
  LS_TRY_ASSIGN(const Window window, MakeWindow(input, attrs));
  const bool counts_padding = attrs.Has("count_include_pad") && attrs.GetBool("count_include_pad");
  return ParallelKernel(
      setup, {window.images, NumElements(SampleOf(input))},
      [=](const KernelArgs& args, Range images) { loop(window, counts_padding, args, images); });
}

}  // namespace

void RegisterPooling(Registry& registry) {
  AddKernel(registry, "max_pool2d", [](const KernelSetup& setup) {
    return PoolKernel(setup, HWY_DYNAMIC_POINTER(MaxPool));
  });
  AddKernel(registry, "max_pool2d_grad", [](const KernelSetup& setup) {
    return PoolKernel(setup, HWY_DYNAMIC_POINTER(MaxPoolGradient));
  });
  AddKernel(registry, "avg_pool2d", [](const KernelSetup& setup) {
    return PoolKernel(setup, HWY_DYNAMIC_POINTER(AveragePool));
  });
  AddKernel(registry, "avg_pool2d_grad", [](const KernelSetup& setup) {
    return PoolKernel(setup, HWY_DYNAMIC_POINTER(AveragePoolGradient));
  });
}

}  // namespace lockstep::cpu
#endif
