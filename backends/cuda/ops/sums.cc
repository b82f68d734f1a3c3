#include "backends/cuda/ops/elementwise.h"
#include "core/device/region.h"

namespace lockstep::cuda {
namespace {

KernelOrError PrepareSumRows(const KernelSetup& setup, std::string_view op) {
  const Formulas formulas(op);
  const int64_t kept = setup.outputs.back().elements();
  // A joined op's input may have the shape of a batch of sequences, or of images.
  const int64_t columns = formulas.outputs() > 0 ? kept : setup.inputs[0].shape[1];
  const Tiling tiling = Tiling::Of(setup.inputs[0].elements() / columns, columns);
  Scratch scratch;
  const ColumnSums sums(tiling.parts, 1, columns, scratch);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    formulas.WithSource(run, [&]<typename Source>(const Source& source) {
      run.Strips(tiling, ColumnParts<Source>{source, columns, sums.parts(run)});
    });
    sums.Finish(run, {run.out(formulas.outputs())}, kept);
  });
}

template <typename T>
KernelOrError PrepareProject(const KernelSetup& setup) {
  const Ints& host_bounds = setup.attrs.GetInts("bounds");
  LS_TRY_ASSIGN(const auto stream, setup.device.NewStream("kernel setup"));
  LS_TRY_ASSIGN(Region uploaded,
                Region::OnDevice(setup.device, std::span(host_bounds).size_bytes()));
  LS_TRY(Upload(*stream, uploaded, host_bounds.data()));

  const int64_t pieces = setup.outputs[0].shape[0];
  int64_t longest = 0;
  for (int64_t i = 0; i < pieces; ++i)
    longest = std::max(longest, host_bounds[2 * i + 1] - host_bounds[2 * i]);
  const bool signs = setup.attrs.GetBool("signs");
  const bool squares = setup.attrs.GetBool("squares");
  Scratch scratch;
  const auto parts = scratch.Add<Pair>(pieces * kPartsPerPiece);
  return MakeKernel(setup, scratch, [=, bounds = uploaded.buffer()](KernelRun& run) {
    // The team size affects the last bits, so it must depend only on the shapes.
    run.Teams(pieces * kPartsPerPiece, longest / kPartsPerPiece,
              ProjectParts<T>{run.in<T>(0), bounds.as<int64_t>(), run.at(parts), signs, squares});
    run.Teams(pieces, kPartsPerPiece,
              SumParts<Pair>{run.at(parts), kPartsPerPiece, run.out<Pair>(0)});
  });
}

}  // namespace

void RegisterSums(Registry& registry) {
  AddKernels(registry, GpuKernels().column_sums, PrepareSumRows);
  AddKernel(registry, "project", [](const KernelSetup& setup) {
    return setup.inputs[0].dtype == DType::kF64 ? PrepareProject<double>(setup)
                                                : PrepareProject<float>(setup);
  });
}

}  // namespace lockstep::cuda
