// Layer norm and RMS norm, with what comes before and after them in a residual stream.

#include "backends/cuda/kernels/row_norm.h"

#include "backends/cuda/ops/elementwise.h"

namespace lockstep::cuda {
namespace {

RowNormShape ShapeOfRows(const TensorSpec& matrix, const Attrs& attrs) {
  const int64_t columns = matrix.shape[1];
  return {matrix.shape[0], columns, 0,
          static_cast<float>(attrs.Has("eps") ? attrs.GetFloat("eps") : 0),
          1 / static_cast<float>(columns)};
}

// A sample is made of whole rows, so no pack crosses from one sample's mask into the next.
DropoutMask MaskOfRows(const KernelSetup& setup, size_t output, const RowNormShape& shape) {
  const DropoutMask mask = MaskOf(setup.attrs, setup.outputs[output]);
  CHECK_EQ(mask.sample_elements % shape.columns, 0);
  return mask;
}

int64_t PacksInRow(const RowNormShape& shape) { return shape.columns / PackWidth(shape.columns); }

// `fill(body)` sets the operands of the body that suits the row.
template <template <bool> typename Body, typename Fill>
void LaunchRowNorm(KernelRun& run, const RowNormShape& shape, const DropoutMask& mask, Fill fill) {
  const auto launch = [&](auto body) {
    fill(body);
    run.PackTeams(shape.teams, shape.columns, body);
  };
  if (PacksInRow(shape) <= RowNormShape::kLargestTeam) return launch(Body<true>{shape, mask});
  launch(Body<false>{shape, mask});
}

KernelOrError PrepareRowNorm(const KernelSetup& setup, std::string_view op) {
  if (setup.attrs.Has("fixed") && setup.attrs.GetBool("fixed"))
    return absl::UnimplementedError("only a batch norm's statistics can be fixed");
  const bool drops = Includes(op, "dropout");
  const bool adds = Includes(op, "add");
  const bool centers = Includes(op, "layer_norm");
  const size_t scale_index = 1 + drops + adds;
  const size_t y_index = drops || adds ? 1 : 0;
  RowNormShape shape = ShapeOfRows(setup.outputs[y_index], setup.attrs);
  const DropoutMask mask = drops ? MaskOfRows(setup, 0, shape) : DropoutMask();
  // A team with several rows fetches ahead, but small matrices need all the teams they can have.
  shape.teams = std::min(shape.rows, std::max<int64_t>(shape.rows / 8, 1024));
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    LaunchRowNorm<RowNorm>(run, shape, mask, [&](auto& body) {
      if (drops) body.mask.position = run.in<DrawPosition>(1);
      body.x = run.floats_in(0);
      if (adds) body.addend = run.floats_in(scale_index - 1);
      body.scale = run.in_if_any(scale_index);
      body.shift = run.in_if_any(scale_index + 1);
      if (y_index > 0) body.sum = run.floats_out(0);
      body.y = run.floats_out(y_index);
      body.statistics = {centers ? run.out(y_index + 1) : nullptr, run.out(run.outputs.size() - 1)};
    });
  });
}

KernelOrError PrepareRowNormGradient(const KernelSetup& setup, std::string_view op) {
  const bool centers = Includes(op, "layer_norm_grad");
  const bool adds = Includes(op, "add");
  const bool drops = Includes(op, "dropout");
  const size_t affine = centers ? setup.attrs.GetInt("affine_inputs") : 0;
  // The outputs of the joined ops come in their order.
  const size_t scale_index = centers ? 4 : 3;
  const size_t addend_index = setup.inputs.size() - drops - adds;
  std::optional<size_t> branch_index, bias_index;
  size_t next = 1 + affine;
  for (const std::string& part : PartsOf(op)) {
    if (part == "dropout" || part == "cast") branch_index = next++;
    if (part == "sum_rows") bias_index = next++;
  }
  RowNormShape shape = ShapeOfRows(setup.outputs[0], setup.attrs);
  const DropoutMask mask = drops ? MaskOfRows(setup, *branch_index, shape) : DropoutMask();
  CHECK(!bias_index || setup.outputs[*bias_index].elements() == shape.columns);

  // Each team leaves its share of the sums, so there are only as many as the GPU runs at once.
  LS_TRY_ASSIGN(const int64_t multiprocessors,
                AttributeOf(DeviceOf(setup), cudaDevAttrMultiProcessorCount));
  const int64_t warps = DivideRoundingUp(PacksInRow(shape), kWarpSize);
  shape.teams = std::min(
      shape.rows,
      multiprocessors * std::max<int64_t>(RowNormShape::kLargestTeam / kWarpSize / warps, 1));
  Scratch scratch;
  const ColumnSums sums(shape.teams, affine + bias_index.has_value(), shape.columns, scratch);

  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    std::array<float*, 3> totals = {};
    LaunchRowNorm<RowNormGradient>(run, shape, mask, [&](auto& body) {
      if (drops) body.mask.position = run.in<DrawPosition>(run.inputs.size() - 1);
      body.dy = run.floats_in(0);
      body.x = run.floats_in(1);
      body.statistics = {centers ? run.in(2) : nullptr, run.in(scale_index - 1)};
      if (scale_index < addend_index) body.scale = run.in(scale_index);
      if (adds) body.addend = run.floats_in(addend_index);
      body.dx = run.floats_out(0);
      if (branch_index) body.branch = run.floats_out(*branch_index);
      for (size_t kind = 0; kind < affine + bias_index.has_value(); ++kind) {
        body.parts[kind < affine ? kind : size_t{body.kBias}] = sums.parts(run, kind);
        totals[kind] = run.out(kind < affine ? 1 + kind : *bias_index);
      }
      body.part_size = sums.part_size();
    });
    sums.Finish(run, totals);
  });
}

KernelOrError PrepareRmsWeightGradient(const KernelSetup& setup) {
  const Tiling tiling = TilingOf(setup.inputs[0]);
  Scratch scratch;
  const ColumnSums sums(tiling.parts, 1, tiling.columns, scratch);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    run.Strips(tiling, RmsWeightGradient{run.floats_in(0), run.floats_in(1), run.in(2),
                                         tiling.columns, sums.parts(run)});
    sums.Finish(run, {run.out(0)});
  });
}

}  // namespace

void RegisterRowNorms(Registry& registry) {
  const GpuKernels kernels;
  AddKernels(registry, kernels.row_norms, PrepareRowNorm);
  AddKernels(registry, kernels.row_norm_gradients, PrepareRowNormGradient);
  AddKernel(registry, "rms_norm_grad_weight", PrepareRmsWeightGradient);
}

}  // namespace lockstep::cuda
