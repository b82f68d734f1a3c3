#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/onednn.h"
#include "ops/normalization.h"

namespace lockstep::cpu {
namespace {

using Flags = dnnl::normalization_flags;

struct BatchNorm {
  explicit BatchNorm(const KernelSetup& setup)
      : rows(setup.inputs[0].shape[0]),
        columns(setup.inputs[0].shape[1]),
        affine_inputs(setup.attrs.GetInt("affine_inputs")),
        fixed(setup.attrs.GetBool("fixed")),
        eps(static_cast<float>(setup.attrs.GetFloat("eps"))),
        by_channel(F32Desc({columns}, Tag::a)),
        data(F32Desc({1, columns, rows, 1}, Tag::nhwc)) {
    if (affine_inputs > 0) flags |= Flags::use_scale;
    if (affine_inputs > 1) flags |= Flags::use_shift;
    if (fixed) flags |= Flags::use_global_stats;
  }

  dnnl::batch_normalization_forward::primitive_desc Forward(const OneDnnKernel& kernel) const {
    return {kernel.engine(), dnnl::prop_kind::forward_training, data, data, eps, flags,
            kernel.attr()};
  }
  dnnl::batch_normalization_backward::primitive_desc Backward(const OneDnnKernel& kernel) const {
    return {kernel.engine(), dnnl::prop_kind::backward, data,         data, data, eps,
            flags,           Forward(kernel),           kernel.attr()};
  }

  int64_t rows;
  int64_t columns;
  size_t affine_inputs;
  bool fixed;
  float eps;
  Flags flags = Flags::none;
  Desc by_channel;
  Desc data;
};

constexpr int64_t kChannelsAtOnce = 64;
constexpr int64_t kBlockRows = 32;

// Blocks of rows are summed in float32, as distances from their first row, and merged in float64.
void MeasureChannels(const float* x, int64_t rows, int64_t stride, int64_t count, float* mean,
                     float* variance) {
  std::array<double, kChannelsAtOnce> sums{}, squares{};  // These sum the distances from row 0.
  for (int64_t first = 0; first < rows; first += kBlockRows) {
    const int64_t size = std::min(kBlockRows, rows - first);
    const float* pivot = x + first * stride;
    std::array<float, kChannelsAtOnce> block_sums{}, block_squares{};
    for (const float* row = pivot + stride; row < pivot + size * stride; row += stride) {
      for (int64_t c = 0; c < count; ++c) {
        const float distance = row[c] - pivot[c];
        block_sums[c] += distance;
        block_squares[c] += distance * distance;
      }
    }
    for (int64_t c = 0; c < count; ++c) {
      const double shift = double{pivot[c]} - x[c];
      sums[c] += block_sums[c] + static_cast<double>(size) * shift;
      squares[c] +=
          block_squares[c] + shift * (2.0 * block_sums[c] + static_cast<double>(size) * shift);
    }
  }
  for (int64_t c = 0; c < count; ++c) {
    const double offset = sums[c] / static_cast<double>(rows);
    mean[c] = static_cast<float>(x[c] + offset);
    variance[c] =
        static_cast<float>(std::max(squares[c] / static_cast<double>(rows) - offset * offset, 0.0));
  }
}

// oneDNN's own statistics add up a whole column in float32. In a deep network, that rounding error
// changes the sign of many ReLU inputs. This kernel writes the op's last two outputs.
std::unique_ptr<Kernel> PrepareMoments(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[0].shape[0];
  const int64_t channels = setup.inputs[0].shape[1];
  const size_t mean = setup.outputs.size() - 2;
  return ParallelKernel(setup, {channels, rows}, [=](const KernelArgs& args, Range own) {
    for (int64_t c = own.begin; c < own.end; c += kChannelsAtOnce) {
      MeasureChannels(args.in(0) + c, rows, channels, std::min(kChannelsAtOnce, own.end - c),
                      args.out(mean) + c, args.out(mean + 1) + c);
    }
  });
}

std::unique_ptr<Kernel> PrepareMomentsOfSums(const KernelSetup& setup) {
  const int64_t channels = setup.inputs[0].shape[1];
  const size_t sums = setup.inputs.size() - 1;
  return ParallelKernel(setup, {1}, [=](const KernelArgs& args, Range) {
    for (int64_t c = 0; c < channels; ++c) {
      const Moments moments = MomentsOfChannel(c, channels, args.in<double>(sums));
      args.out(1)[c] = moments.mean;
      args.out(2)[c] = moments.variance;
    }
  });
}

// Unless the statistics are fixed, the kernel from `prepare_moments` writes them first.
template <auto prepare_moments>
void BuildBatchNorm(OneDnnKernel& kernel, const KernelSetup& setup) {
  BatchNorm norm(setup);
  if (!norm.fixed) {
    kernel.RunFirst(prepare_moments(setup));
    norm.flags |= Flags::use_global_stats;
  }
  const auto statistic = [&](size_t index) {
    return norm.fixed ? Operand::Input(norm.affine_inputs + index, norm.by_channel)
                      : Operand::Output(index, norm.by_channel);
  };
  OneDnnKernel::Arguments arguments = {{DNNL_ARG_SRC, Operand::Input(0, norm.data)},
                                       {DNNL_ARG_DST, Operand::Output(0, norm.data)},
                                       {DNNL_ARG_MEAN, statistic(1)},
                                       {DNNL_ARG_VARIANCE, statistic(2)}};
  for (size_t i = 1; i <= norm.affine_inputs; ++i) {
    arguments.emplace_back(i == 1 ? DNNL_ARG_SCALE : DNNL_ARG_SHIFT,
                           Operand::Input(i, norm.by_channel));
  }
  kernel.Append(norm.Forward(kernel), arguments);
}

void BuildBackward(OneDnnKernel& kernel, const KernelSetup& setup) {
  const BatchNorm norm(setup);
  OneDnnKernel::Arguments arguments = {{DNNL_ARG_DIFF_DST, Operand::Input(0, norm.data)},
                                       {DNNL_ARG_SRC, Operand::Input(1, norm.data)},
                                       {DNNL_ARG_MEAN, Operand::Input(2, norm.by_channel)},
                                       {DNNL_ARG_VARIANCE, Operand::Input(3, norm.by_channel)},
                                       {DNNL_ARG_DIFF_SRC, Operand::Output(0, norm.data)}};
  if (norm.affine_inputs > 0) {
    arguments.emplace_back(DNNL_ARG_SCALE, Operand::Input(4, norm.by_channel));
  }
  for (size_t i = 1; i <= norm.affine_inputs; ++i) {
    arguments.emplace_back(i == 1 ? DNNL_ARG_DIFF_SCALE : DNNL_ARG_DIFF_SHIFT,
                           Operand::Output(i, norm.by_channel));
  }
  kernel.Append(norm.Backward(kernel), arguments);
}

// Sums dy and dy * (x - mean) over blocks of rows in float32, and merges the blocks in float64.
KernelOrError PrepareGradientSums(const KernelSetup& setup) {
  const BatchNorm norm(setup);
  const int64_t rows = norm.rows;
  const int64_t channels = norm.columns;
  return ParallelKernel(setup, {channels, rows}, [=](const KernelArgs& args, Range own) {
    double* sums = args.out<double>(0);
    if (own.begin == 0) sums[0] = static_cast<double>(rows);
    for (int64_t first = own.begin; first < own.end; first += kChannelsAtOnce) {
      const int64_t count = std::min(kChannelsAtOnce, own.end - first);
      const float* mean = args.in(2) + first;
      std::array<double, kChannelsAtOnce> plain{}, weighted{};
      for (int64_t block = 0; block < rows; block += kBlockRows) {
        std::array<float, kChannelsAtOnce> block_plain{}, block_weighted{};
        for (int64_t row = block; row < std::min(block + kBlockRows, rows); ++row) {
          const float* dy = args.in(0) + row * channels + first;
          const float* x = args.in(1) + row * channels + first;
          for (int64_t c = 0; c < count; ++c) {
            block_plain[c] += dy[c];
            block_weighted[c] += dy[c] * (x[c] - mean[c]);
          }
        }
        for (int64_t c = 0; c < count; ++c) {
          plain[c] += block_plain[c];
          weighted[c] += block_weighted[c];
        }
      }
      for (int64_t c = first; c < first + count; ++c) {
        const double shift = sums[1 + c] = plain[c - first];
        const double scale = sums[1 + channels + c] =
            weighted[c - first] / std::sqrt(double{args.in(3)[c]} + norm.eps);
        if (norm.affine_inputs > 0) args.out(1)[c] = static_cast<float>(scale);
        if (norm.affine_inputs > 1) args.out(2)[c] = static_cast<float>(shift);
      }
    }
  });
}

// dx = gain * (dy - offset - slope * (x - mean)), with three coefficients for each channel.
KernelOrError PrepareGlobalGradient(const KernelSetup& setup) {
  const BatchNorm norm(setup);
  const int64_t channels = norm.columns;
  return ParallelKernel(setup, {channels, norm.rows}, [=](const KernelArgs& args, Range own) {
    const double* sums = args.in<double>(4);
    for (int64_t first = own.begin; first < own.end; first += kChannelsAtOnce) {
      const int64_t count = std::min(kChannelsAtOnce, own.end - first);
      std::array<float, kChannelsAtOnce> gain{}, offset{}, slope{}, mean{};
      for (int64_t c = 0; c < count; ++c) {
        const int64_t channel = first + c;
        const double inverse = 1 / std::sqrt(double{args.in(3)[channel]} + norm.eps);
        gain[c] = static_cast<float>(inverse * (norm.affine_inputs > 0 ? args.in(5)[channel] : 1));
        offset[c] = static_cast<float>(sums[1 + channel] / sums[0]);
        slope[c] = static_cast<float>(inverse * sums[1 + channels + channel] / sums[0]);
        mean[c] = args.in(2)[channel];
      }
      for (int64_t start = first; start < norm.rows * channels; start += channels) {
        const float* dy = args.in(0) + start;
        const float* x = args.in(1) + start;
        float* dx = args.out(0) + start;
#pragma omp simd
        for (int64_t c = 0; c < count; ++c)
          dx[c] = gain[c] * (dy[c] - offset[c] - slope[c] * (x[c] - mean[c]));
      }
    }
  });
}

KernelOrError PrepareSums(const KernelSetup& setup) {
  const int64_t channels = setup.inputs[0].elements();
  const auto rows = static_cast<double>(setup.attrs.GetInt("rows"));
  return ParallelKernel(setup, {1}, [=](const KernelArgs& args, Range) {
    for (int64_t c = 0; c < channels; ++c)
      WriteChannelSums(c, channels, rows, args.in(0)[c], args.in(1)[c], args.out<double>(0));
  });
}

KernelOrError PrepareUpdate(const KernelSetup& setup) {
  const int64_t channels = setup.inputs[1].elements();
  const double momentum = setup.attrs.GetFloat("momentum");
  return ParallelKernel(setup, {1}, [=](const KernelArgs& args, Range) {
    for (int64_t c = 0; c < channels; ++c) {
      const Moments updated =
          UpdateChannel(c, channels, args.in<double>(0), momentum, {args.in(1)[c], args.in(2)[c]});
      args.out(0)[c] = updated.mean;
      args.out(1)[c] = updated.variance;
    }
    *args.out<int64_t>(2) = *args.in<int64_t>(3) + 1;
  });
}

}  // namespace

void RegisterBatchNorm(Registry& registry) {
  const auto add = [&](const char* op, void (*build)(OneDnnKernel&, const KernelSetup&)) {
    AddKernel(registry, op, [=](const KernelSetup& setup) {
      return PrepareOneDnnKernel(setup, [&](OneDnnKernel& kernel) { build(kernel, setup); });
    });
  };
  add("batch_norm", BuildBatchNorm<PrepareMoments>);
  add("global_batch_norm", BuildBatchNorm<PrepareMomentsOfSums>);
  add("batch_norm_grad", BuildBackward);
  AddKernel(registry, "batch_moments", PrepareMoments);
  AddKernel(registry, "batch_norm_grad_sums", PrepareGradientSums);
  AddKernel(registry, "global_batch_norm_grad", PrepareGlobalGradient);
  AddKernel(registry, "batch_norm_sums", PrepareSums);
  AddKernel(registry, "batch_norm_update", PrepareUpdate);
}

}  // namespace lockstep::cpu
