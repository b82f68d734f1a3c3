// Batch norm takes two passes each way: one sums the columns, and the other applies the sums.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_BATCH_NORM_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_BATCH_NORM_H_

#include <array>

#include "backends/cuda/kernels/elementwise.h"
#include "ops/normalization.h"

namespace lockstep::cuda {

// Sums each column and its squares, into [parts, columns]. A thread works on the distances from its
// own first row, so that a large mean does not cancel the variance.
struct MomentParts {
  template <typename P, typename Strip>
  __device__ void operator()(P, const Strip& strip) const {
    constexpr int N = P::kWidth;
    Pack<N> origin = {}, sum = {}, squares = {};
    int rows = 0;
    strip.ForEachRow([&](int64_t at) { return Fetched<P>(x, at); },
                     [&](const Fetched<P>& values, int64_t) {
                       if (rows++ == 0) origin = *values;
                       const Pack<N> distance = *values - origin;
                       sum = sum + distance;
                       squares = squares + distance * distance;
                     });
    const auto own = PackOf<N>([&](int lane) {
      const double total = double{origin[lane]} * rows + sum[lane];
      return Pair{total, squares[lane] + origin[lane] * (total + sum[lane])};
    });
    strip.Sum(own, [&](int64_t c, Pair total) { parts[strip.part() * columns + c] = total; });
  }

  bool reads_bf16() const { return AllBf16(x); }

  ConstFloatPtr x;
  int64_t columns;
  Pair* parts;
};

struct FinishMoments {
  template <typename P, typename Strip>
  __device__ void operator()(P, const Strip& strip) const {
    Pack<P::kWidth, Pair> sum = {};
    strip.ForEachRow([&](int64_t at) { return parts[at]; },
                     [&](Pair part, int64_t) { sum[0] = sum[0] + part; });
    strip.Sum(sum, [&](int64_t c, Pair total) {
      const std::array<double, 3> sums = {rows, total.first, total.second};
      const Moments moments = MomentsOfChannel(0, 1, sums.data());
      mean[c] = moments.mean;
      variance[c] = moments.variance;
    });
  }

  const Pair* parts;
  double rows;
  float* mean;
  float* variance;
};

struct ChannelStatistics {
  template <int N>
  __device__ Pack<N> Factors(int64_t column) const {
    const Pack<N> variances = PackAt<N>(variance, column);
    return PackOf<N>([&](int lane) { return InverseDeviation(variances[lane], eps); });
  }

  const float* mean;
  const float* variance;
  float eps;
};

struct NormalizeChannels {
  template <typename P, typename Strip>
  __device__ void operator()(P, const Strip& strip) const {
    constexpr int N = P::kWidth;
    const int64_t c = strip.column();
    const Pack<N> mean = PackAt<N>(statistics.mean, c);
    const Pack<N> slope = statistics.Factors<N>(c) * LoadOr<N>(1, scale, c);
    const Pack<N> offset = LoadOr<N>(0, shift, c);
    struct Operands {
      Fetched<P> x, addend;
    };
    strip.ForEachRow([&](int64_t at) { return Operands{{x, at}, {addend, at}}; },
                     [&](const Operands& in, int64_t at) {
                       const Pack<N> sum = (*in.x - mean) * slope + offset + *in.addend;
                       Store(y, at, PackOf<N>([&](int lane) {
                               return rectifies ? Relu(sum[lane]) : sum[lane];
                             }));
                     });
  }

  bool reads_bf16() const { return AllBf16(x, addend); }

  ConstFloatPtr x;
  ChannelStatistics statistics;
  const float* scale;  // This, the shift and the addend may be null.
  const float* shift;
  ConstFloatPtr addend;
  bool rectifies;
  FloatPtr y;
};

// Sums the gradients of the scale and of the shift, into [parts, 2, columns].
template <typename Source>
struct AffineGradientParts {
  template <typename P, typename Strip>
  __device__ void operator()(P packing, const Strip& strip) const {
    constexpr int N = P::kWidth;
    const Pack<N> mean = PackAt<N>(statistics.mean, strip.column());
    struct Operands {
      decltype(dy.Fetch(packing, 0)) gradient;
      Fetched<P> x;
    };
    Pack<N> scale = {}, shift = {};
    strip.ForEachRow([&](int64_t at) { return Operands{dy.Fetch(packing, at), {x, at}}; },
                     [&](const Operands& in, int64_t at) {
                       const Pack<N> gradient = dy.Finish(in.gradient, at);
                       scale = scale + gradient * (*in.x - mean);
                       shift = shift + gradient;
                     });
    float* const own = parts + strip.part() * 2 * columns;
    strip.Sum(scale, [&](int64_t c, float sum) { own[c] = sum * statistics.Factors<1>(c)[0]; });
    strip.Sum(shift, [&](int64_t c, float sum) { own[columns + c] = sum; });
  }

  bool reads_bf16() const { return dy.reads_bf16() && AllBf16(x); }

  Source dy;
  ConstFloatPtr x;
  ChannelStatistics statistics;
  int64_t columns;
  float* parts;
};

struct BatchNormGradient {
  template <typename P, typename Strip>
  __device__ void operator()(P, const Strip& strip) const {
    constexpr int N = P::kWidth;
    const int64_t c = strip.column();
    const Pack<N> mean = PackAt<N>(statistics.mean, c);
    const Pack<N> factor = statistics.Factors<N>(c);
    const Pack<N> gain = factor * LoadOr<N>(1, scale, c);
    const Pack<N> slope = PackAt<N>(scale_gradient, c) * factor * share;
    const Pack<N> offset = PackAt<N>(shift_gradient, c) * share;
    struct Operands {
      Fetched<P> dy, x;
    };
    strip.ForEachRow([&](int64_t at) { return Operands{{dy, at}, {x, at}}; },
                     [&](const Operands& in, int64_t at) {
                       Pack<N> gradient = *in.dy;
                       if (share > 0) gradient = gradient - ((*in.x - mean) * slope + offset);
                       Store(dx, at, gradient * gain);
                     });
  }

  bool reads_bf16() const { return AllBf16(dy, x); }

  ConstFloatPtr dy;
  ConstFloatPtr x;
  ChannelStatistics statistics;
  const float* scale;  // May be null.
  const float* scale_gradient;
  const float* shift_gradient;
  float share;  // 1 / the number of rows in those two, or 0 if the statistics are fixed.
  FloatPtr dx;
};

struct SumStatistics {
  __device__ void operator()(int64_t c) const {
    WriteChannelSums(c, channels, rows, mean[c], variance[c], sums);
  }

  const float* mean;
  const float* variance;
  double* sums;
  int64_t channels;
  double rows;
};

struct MomentsOfSums {
  __device__ void operator()(int64_t c) const {
    const Moments moments = MomentsOfChannel(c, channels, sums);
    mean[c] = moments.mean;
    variance[c] = moments.variance;
  }

  const double* sums;
  float* mean;
  float* variance;
  int64_t channels;
};

// These two convert the gradients of the scale and the shift to and from batch_norm_grad_sums.
struct WidenGradientSums {
  __device__ void operator()(int64_t c) const {
    if (c == 0) sums[0] = rows;
    sums[1 + c] = shift_gradient[c];
    sums[1 + channels + c] = scale_gradient[c];
  }

  const float* scale_gradient;
  const float* shift_gradient;
  double* sums;
  int64_t channels;
  double rows;
};

struct AverageGradientSums {
  __device__ void operator()(int64_t c) const {
    shift_gradient[c] = static_cast<float>(sums[1 + c] / sums[0]);
    scale_gradient[c] = static_cast<float>(sums[1 + channels + c] / sums[0]);
  }

  const double* sums;
  float* scale_gradient;
  float* shift_gradient;
  int64_t channels;
};

struct UpdateStatistics {
  __device__ void operator()(int64_t c) const {
    const Moments updated =
        UpdateChannel(c, channels, sums, momentum, {old_mean[c], old_variance[c]});
    mean[c] = updated.mean;
    variance[c] = updated.variance;
    if (c == 0) *counter = *old_counter + 1;
  }

  const double* sums;
  const float* old_mean;
  const float* old_variance;
  const int64_t* old_counter;
  float* mean;
  float* variance;
  int64_t* counter;
  int64_t channels;
  double momentum;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_BATCH_NORM_H_
