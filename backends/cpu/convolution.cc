// Chooses a convolution algorithm. The choice depends only on the shapes, never on timing, so it is
// the same on every rank and in every run.

#include "backends/cpu/convolution.h"

#include "backends/cpu/gemm.h"
#include "backends/cpu/tile_product.h"

namespace lockstep::cpu {
namespace {

using Pass = Convolution::Pass;

// The transforms must be small beside the products, and the transformed filters fit in the cache.
bool SuitsWinograd(const Convolution& c) {
  for (const WindowAxis& axis : {c.window.rows, c.window.columns}) {
    if (axis.kernel != 3 || axis.stride != 1 || axis.dilation != 1 || axis.output < 4) return false;
  }
  const auto [fewer, more] = std::minmax(c.window.channels, c.out_channels);
  return fewer >= kWidestVector && fewer * more <= 128 * 128 && c.pixels() >= 2 * more;
}

// oneDNN leaves lanes idle when there are few input channels. It also reorders the filters at each
// run, which costs too much when there are few pixels.
bool SuitsPatches(const Convolution& c) {
  for (const WindowAxis& axis : {c.window.rows, c.window.columns}) {
    // The patch kernels copy the padding, so they do not suit very wide padding.
    if (axis.pad_begin + axis.pad_end > axis.input + 2) return false;
  }
  if (c.pass == Pass::kInputGradient) return c.pixels() <= 2 * c.out_channels;
  const int64_t few_channels = c.out_channels >= kWidestVector ? kWidestVector : 4;
  return c.window.channels < few_channels || c.pixels() <= 8 * c.out_channels;
}

// oneDNN is several times as slow at this, unless the filters are 3 x 3.
bool IsDepthwiseFilterGradient(const Convolution& c) {
  return c.pass == Pass::kFilterGradient && c.groups > 1 && c.groups == c.window.channels &&
         c.groups == c.out_channels;
}

KernelOrError PrepareFloat32Convolution(const KernelSetup& setup, const Convolution& c) {
  if (IsDepthwiseFilterGradient(c)) return PrepareDepthwiseFilterGradient(setup, c);
  if (c.groups == 1 && SuitsWinograd(c)) return PrepareWinogradConvolution(setup, c);
  if (c.groups == 1 && SuitsPatches(c)) return PreparePatchConvolution(setup, c);
  return PrepareOneDnnConvolution(setup, c, DType::kF32);
}

KernelOrError PrepareStagedConvolution(const KernelSetup& setup, const Convolution& c) {
  const auto stage = [&](const Staging& staging, KernelOrError kernel) -> KernelOrError {
    LS_TRY(kernel.status());
    return Staged(setup, staging, *std::move(kernel));
  };
  if (!setup.attrs.Has(Autocast::kRounds))
    return stage({.epilogue = c.epilogue}, PrepareFloat32Convolution(setup, c));
  if (IsDepthwiseFilterGradient(c))
    return stage({.rounded = {0, 1}}, PrepareDepthwiseFilterGradient(setup, c));
  // Without bf16 instructions, these are fastest in float32, on operands that were rounded first.
  if (!HasBf16Instructions() && (c.groups > 1 || SuitsWinograd(c))) {
    return stage({{0, 1}, DType::kF32, /*writes_float32=*/true, c.epilogue},
                 PrepareFloat32Convolution(setup, c));
  }
  const bool sums_filters = c.pass == Pass::kFilterGradient;
  Staging images = {.rounded = {0}};
  if (sums_filters) images.rounded.push_back(1);
  if (c.groups > 1) {
    images.epilogue = c.epilogue;
    return stage(images, PrepareOneDnnConvolution(setup, c, DType::kBF16));
  }
  return stage(images, sums_filters ? PrepareTiledFilterGradient(setup, c)
                                    : PrepareTiledConvolution(setup, c));
}

KernelOrError PrepareConvolution(const KernelSetup& setup, Pass pass, const Epilogue& epilogue) {
  const bool is_forward = pass == Pass::kForward;
  const Shape& input = is_forward ? setup.inputs[0].shape : setup.attrs.GetInts("input_shape");
  LS_TRY_ASSIGN(const Window window, MakeWindow(input, setup.attrs));
  return PrepareStagedConvolution(
      setup,
      {pass, window, (is_forward ? setup.outputs : setup.inputs)[0].shape[3],
       setup.attrs.GetInt("groups"), setup.inputs.size() - epilogue.operands() > 2, epilogue});
}

KernelOrError PrepareZeros(const KernelSetup& setup) {
  return ParallelKernel(setup, {setup.outputs[0].elements()},
                        [](const KernelArgs& args, Range own) {
                          std::fill_n(args.out(0) + own.begin, own.size(), 0.0F);
                        });
}

}  // namespace

void RegisterConvolution(Registry& registry) {
  const auto loops = ElementwiseLoops();
  const auto add = [&](std::string op, Pass pass, const Strings& then) {
    Epilogue epilogue;
    for (const std::string& next : then) {
      op = FusedOp(op, next);
      epilogue.loops.push_back(loops.at(next));
    }
    AddKernel(
        registry, op,
        [=](const KernelSetup& setup) { return PrepareConvolution(setup, pass, epilogue); },
        KernelTypes::kMixedAndRoundsInputs);
  };
  for (const Strings& then : {Strings{}, {"relu"}, {"add"}, Strings{"add", "relu"}})
    add("conv2d", Pass::kForward, then);
  for (const Strings& then : {Strings{}, {"relu_grad"}, {"add"}, Strings{"add", "relu_grad"}})
    add("conv2d_grad_input", Pass::kInputGradient, then);
  add("conv2d_grad_filter", Pass::kFilterGradient, {});
  AddKernel(registry, "zeros", PrepareZeros);
}

}  // namespace lockstep::cpu
