// Pooling and convolution, one pack or element of the result to a thread. Gradients gather, so they
// need no atomics. The convolutions are only for shapes that cuDNN has no plan for.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_WINDOWS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_WINDOWS_H_

#include "backends/cuda/kernels/pack.h"
#include "ops/window_geometry.h"

namespace lockstep::cuda {

// An element of [N, H, W, C].
struct Pixel {
  __device__ Pixel(int64_t i, int64_t height, int64_t width, int64_t depth)
      : image(i / depth / width / height),
        row(i / depth / width % height),
        column(i / depth % width),
        channel(i % depth) {}

  int64_t image;
  int64_t row;
  int64_t column;
  int64_t channel;
};

// Calls visit(pixel, tap) for each input pixel under an output's window. Pixels are numbered
// through all images, and taps through the window.
template <typename Visit>
LOCKSTEP_MATH void ForEachInput(const Window& w, const Pixel& output, Visit visit) {
  for (int64_t r = 0; r < w.rows.kernel; ++r) {
    const int64_t row = w.rows.InputAt(output.row, r);
    if (row < 0 || row >= w.rows.input) continue;
    for (int64_t c = 0; c < w.columns.kernel; ++c) {
      const int64_t column = w.columns.InputAt(output.column, c);
      if (column < 0 || column >= w.columns.input) continue;
      visit((output.image * w.rows.input + row) * w.columns.input + column,
            r * w.columns.kernel + c);
    }
  }
}

// Calls visit(pixel, tap) for each output pixel whose window covers an input pixel.
template <typename Visit>
LOCKSTEP_MATH void ForEachOutput(const Window& w, const Pixel& input, Visit visit) {
  for (int64_t r = 0; r < w.rows.kernel; ++r) {
    const int64_t row = w.rows.OutputAt(input.row, r);
    if (row < 0) continue;
    for (int64_t c = 0; c < w.columns.kernel; ++c) {
      const int64_t column = w.columns.OutputAt(input.column, c);
      if (column < 0) continue;
      visit((input.image * w.rows.output + row) * w.columns.output + column,
            r * w.columns.kernel + c);
    }
  }
}

struct MaxPool {
  template <typename P>
  __device__ void operator()(P, int64_t i) const {
    constexpr int N = P::kWidth;
    const Pixel at(i, w.rows.output, w.columns.output, w.channels);
    auto best = PackOf<N>([](int) { return -INFINITY; });
    auto winner = PackOf<N>([](int) { return int32_t{-1}; });
    ForEachInput(w, at, [&](int64_t pixel, int64_t) {
      const Pack<N> values = *Fetched<P>(x, pixel * w.channels + at.channel);
      ForLanes<N>([&](int lane) {
        if (!(values[lane] > best[lane] || std::isnan(values[lane]))) return;
        best[lane] = values[lane];
        winner[lane] = static_cast<int32_t>(pixel - at.image * w.rows.input * w.columns.input);
      });
    });
    Store(y, i, best);
    StorePack(winners + i, winner);
  }

  Window w;
  ConstFloatPtr x;
  FloatPtr y;
  int32_t* winners;
};

struct MaxPoolGradient {
  template <typename P>
  __device__ void operator()(P, int64_t i) const {
    constexpr int N = P::kWidth;
    const Pixel at(i, w.rows.input, w.columns.input, w.channels);
    const auto own = static_cast<int32_t>(at.row * w.columns.input + at.column);
    Pack<N> sum = {};
    ForEachOutput(w, at, [&](int64_t pixel, int64_t) {
      const Fetched<P> fetched(dy, pixel * w.channels + at.channel);
      const auto winner = PackAt<N>(winners, pixel * w.channels + at.channel);
      const Pack<N> gradient = *fetched;
      ForLanes<N>([&](int lane) { sum[lane] += winner[lane] == own ? gradient[lane] : 0; });
    });
    Store(dx, i, sum);
  }

  Window w;
  ConstFloatPtr dy;
  const int32_t* winners;
  FloatPtr dx;
};

// A window that ceil_mode extends past the padding counts only the taps up to the padding's end.
LOCKSTEP_MATH float AverageDivisor(const Window& w, int64_t output_pixel, bool counts_padding) {
  const auto taps = [&](const WindowAxis& axis, int64_t output) {
    const int64_t first = axis.InputAt(output, 0);
    const int64_t limit = axis.input + (counts_padding ? axis.pad_end : 0);
    return (first + axis.kernel < limit ? first + axis.kernel : limit) -
           (counts_padding || first > 0 ? first : 0);
  };
  return static_cast<float>(taps(w.rows, output_pixel / w.columns.output % w.rows.output) *
                            taps(w.columns, output_pixel % w.columns.output));
}

struct AveragePool {
  template <typename P>
  __device__ void operator()(P, int64_t i) const {
    const Pixel at(i, w.rows.output, w.columns.output, w.channels);
    Pack<P::kWidth> sum = {};
    ForEachInput(w, at, [&](int64_t pixel, int64_t) {
      sum = sum + *Fetched<P>(x, pixel * w.channels + at.channel);
    });
    Store(y, i, sum * (1 / AverageDivisor(w, i / w.channels, counts_padding)));
  }

  Window w;
  bool counts_padding;
  ConstFloatPtr x;
  FloatPtr y;
};

struct AveragePoolGradient {
  template <typename P>
  __device__ void operator()(P, int64_t i) const {
    const Pixel at(i, w.rows.input, w.columns.input, w.channels);
    Pack<P::kWidth> sum = {};
    ForEachOutput(w, at, [&](int64_t pixel, int64_t) {
      sum = sum + *Fetched<P>(dy, pixel * w.channels + at.channel) *
                      (1 / AverageDivisor(w, pixel, counts_padding));
    });
    Store(dx, i, sum);
  }

  Window w;
  bool counts_padding;
  ConstFloatPtr dy;
  FloatPtr dx;
};

// Filters are [outputs, group_inputs, taps].
struct ConvolutionShape {
  Window w;
  int64_t outputs;
  int64_t group_inputs;
  int64_t group_outputs;
  int64_t taps;
};

struct Convolve {
  __device__ void operator()(int64_t i) const {
    const Pixel at(i, s.w.rows.output, s.w.columns.output, s.outputs);
    const ConstFloatPtr group = x + at.channel / s.group_outputs * s.group_inputs;
    const ConstFloatPtr filter = filters + at.channel * s.group_inputs * s.taps;
    float sum = 0;
    ForEachInput(s.w, at, [&](int64_t pixel, int64_t tap) {
      for (int64_t c = 0; c < s.group_inputs; ++c)
        sum += group.Get(pixel * s.w.channels + c) * filter.Get(c * s.taps + tap);
    });
    Store(y, i, sum);
  }

  ConvolutionShape s;
  ConstFloatPtr x;
  ConstFloatPtr filters;
  FloatPtr y;
};

struct ConvolveInputGradient {
  __device__ void operator()(int64_t i) const {
    const Pixel at(i, s.w.rows.input, s.w.columns.input, s.w.channels);
    const int64_t first = at.channel / s.group_inputs * s.group_outputs;
    float sum = 0;
    ForEachOutput(s.w, at, [&](int64_t pixel, int64_t tap) {
      for (int64_t o = first; o < first + s.group_outputs; ++o) {
        sum += dy.Get(pixel * s.outputs + o) *
               filters.Get((o * s.group_inputs + at.channel % s.group_inputs) * s.taps + tap);
      }
    });
    Store(dx, i, sum);
  }

  ConvolutionShape s;
  ConstFloatPtr dy;
  ConstFloatPtr filters;
  FloatPtr dx;
};

struct ConvolveFilterGradient {
  template <typename Team>
  __device__ void operator()(int64_t i, const Team& team) const {
    const Window& w = s.w;
    const int64_t output = i / s.taps / s.group_inputs;
    const int64_t channel = output / s.group_outputs * s.group_inputs + i / s.taps % s.group_inputs;
    const float sum = team.Sum(w.images * w.rows.output * w.columns.output, [&](int64_t pixel) {
      const Pixel at(pixel, w.rows.output, w.columns.output, 1);
      const int64_t row = w.rows.InputAt(at.row, i % s.taps / w.columns.kernel);
      const int64_t column = w.columns.InputAt(at.column, i % w.columns.kernel);
      if (row < 0 || row >= w.rows.input || column < 0 || column >= w.columns.input) return 0.0F;
      return dy.Get(pixel * s.outputs + output) *
             x.Get(((at.image * w.rows.input + row) * w.columns.input + column) * w.channels +
                   channel);
    });
    if (team.leads()) Store(filters, i, sum);
  }

  ConvolutionShape s;
  ConstFloatPtr dy;
  ConstFloatPtr x;
  FloatPtr filters;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_WINDOWS_H_
