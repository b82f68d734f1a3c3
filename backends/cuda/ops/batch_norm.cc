// The statistics are float32, whichever type the matrices have.

#include "backends/cuda/kernels/batch_norm.h"

#include "backends/cuda/ops/elementwise.h"

namespace lockstep::cuda {
namespace {

float EpsOf(const KernelSetup& setup) { return static_cast<float>(setup.attrs.GetFloat("eps")); }

// Takes the mean and the variance of each column of input 0.
class ColumnMoments {
 public:
  ColumnMoments(const Tiling& tiling, Scratch& scratch)
      : tiling_(tiling), parts_(scratch.Add<Pair>(tiling.parts * tiling.columns)) {}

  void Run(KernelRun& run, float* mean, float* variance) const {
    run.Strips(tiling_, MomentParts{run.floats_in(0), tiling_.columns, run.at(parts_)});
    run.Strips(Tiling::Whole(tiling_.parts, tiling_.columns),
               FinishMoments{run.at(parts_), static_cast<double>(tiling_.rows), mean, variance});
  }

 private:
  Tiling tiling_;
  Temporary<Pair> parts_;
};

KernelOrError PrepareBatchMoments(const KernelSetup& setup) {
  Scratch scratch;
  const ColumnMoments moments(TilingOf(setup.inputs[0]), scratch);
  return MakeKernel(setup, scratch,
                    [=](KernelRun& run) { moments.Run(run, run.out(0), run.out(1)); });
}

KernelOrError PrepareBatchNorm(const KernelSetup& setup, std::string_view op) {
  const Tiling tiling = TilingOf(setup.inputs[0]);
  const size_t affine = setup.attrs.GetInt("affine_inputs");
  const bool is_fixed = setup.attrs.GetBool("fixed");
  const bool is_global = Includes(op, "global_batch_norm");
  const bool adds = Includes(op, "add");
  const bool rectifies = Includes(op, "relu");
  Scratch scratch;
  std::optional<ColumnMoments> moments;
  if (!is_fixed && !is_global) moments.emplace(tiling, scratch);
  return MakeKernel(setup, scratch, [=, eps = EpsOf(setup)](KernelRun& run) {
    if (moments) moments->Run(run, run.out(1), run.out(2));
    if (is_global) {
      run.Each(tiling.columns,
               MomentsOfSums{run.in<double>(1 + affine), run.out(1), run.out(2), tiling.columns});
    }
    const auto statistic = [&](size_t i) { return is_fixed ? run.in(affine + i) : run.out(i); };
    run.Strips(tiling,
               NormalizeChannels{run.floats_in(0),
                                 {statistic(1), statistic(2), eps},
                                 affine > 0 ? run.in(1) : nullptr,
                                 affine > 1 ? run.in(2) : nullptr,
                                 adds ? run.floats_in(run.inputs.size() - 1) : ConstFloatPtr(),
                                 rectifies,
                                 run.floats_out(0)});
  });
}

// Serves batch_norm_grad_sums too, which stops before the second pass.
KernelOrError PrepareBatchNormGradient(const KernelSetup& setup, std::string_view op) {
  const Formulas formulas(op);
  const size_t x_index = formulas.inputs();
  const size_t dx_index = formulas.outputs();
  const Tiling tiling = TilingOf(setup.inputs[x_index]);
  const bool only_sums = Includes(op, "batch_norm_grad_sums");
  const float share = setup.attrs.GetBool("fixed") ? 0 : 1 / static_cast<float>(tiling.rows);
  Scratch scratch;
  const ColumnSums sums(tiling.parts, 2, tiling.columns, scratch);
  // The gradients of the scale and the shift are needed even if they are not outputs.
  const std::array spares = {scratch.Add(tiling.columns), scratch.Add(tiling.columns)};
  return MakeKernel(setup, scratch, [=, eps = EpsOf(setup)](KernelRun& run) {
    const ChannelStatistics statistics = {run.in(x_index + 1), run.in(x_index + 2), eps};
    const auto gradient = [&](size_t i) {
      return dx_index + 1 + i < run.outputs.size() ? run.out(dx_index + 1 + i) : run.at(spares[i]);
    };
    formulas.WithSource(run, [&]<typename Source>(const Source& dy) {
      run.Strips(tiling, AffineGradientParts<Source>{dy, run.floats_in(x_index), statistics,
                                                     tiling.columns, sums.parts(run)});
      sums.Finish(run, {gradient(0), gradient(1)});
      if (only_sums) {
        return run.Each(tiling.columns,
                        WidenGradientSums{gradient(0), gradient(1), run.out<double>(dx_index),
                                          tiling.columns, static_cast<double>(tiling.rows)});
      }
      run.Strips(tiling, BatchNormGradient{dy.out, run.floats_in(x_index), statistics,
                                           run.in_if_any(x_index + 3), gradient(0), gradient(1),
                                           share, run.floats_out(dx_index)});
    });
  });
}

KernelOrError PrepareGlobalGradient(const KernelSetup& setup) {
  const Tiling tiling = TilingOf(setup.inputs[0]);
  Scratch scratch;
  const std::array means = {scratch.Add(tiling.columns), scratch.Add(tiling.columns)};
  return MakeKernel(setup, scratch, [=, eps = EpsOf(setup)](KernelRun& run) {
    float* scale = run.at(means[0]);
    float* shift = run.at(means[1]);
    run.Each(tiling.columns, AverageGradientSums{run.in<double>(4), scale, shift, tiling.columns});
    run.Strips(tiling, BatchNormGradient{run.floats_in(0),
                                         run.floats_in(1),
                                         {run.in(2), run.in(3), eps},
                                         run.in_if_any(5),
                                         scale,
                                         shift,
                                         /*share=*/1,
                                         run.floats_out(0)});
  });
}

KernelOrError PrepareSums(const KernelSetup& setup) {
  const int64_t channels = setup.inputs[0].elements();
  const auto rows = static_cast<double>(setup.attrs.GetInt("rows"));
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    run.Each(channels, SumStatistics{run.in(0), run.in(1), run.out<double>(0), channels, rows});
  });
}

KernelOrError PrepareUpdate(const KernelSetup& setup) {
  const int64_t channels = setup.inputs[1].elements();
  const double momentum = setup.attrs.GetFloat("momentum");
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    run.Each(channels,
             UpdateStatistics{run.in<double>(0), run.in(1), run.in(2), run.in<int64_t>(3),
                              run.out(0), run.out(1), run.out<int64_t>(2), channels, momentum});
  });
}

}  // namespace

void RegisterBatchNorm(Registry& registry) {
  const GpuKernels kernels;
  AddKernels(registry, kernels.batch_norms, PrepareBatchNorm);
  AddKernels(registry, kernels.batch_norm_gradients, PrepareBatchNormGradient);
  AddKernel(registry, "batch_moments", PrepareBatchMoments);
  AddKernel(registry, "global_batch_norm_grad", PrepareGlobalGradient);
  AddKernel(registry, "batch_norm_sums", PrepareSums);
  AddKernel(registry, "batch_norm_update", PrepareUpdate);
}

}  // namespace lockstep::cuda
