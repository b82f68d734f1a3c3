// Chooses a convolution algorithm. The choice depends only on the shapes, never on timing, so it is
// the same on every rank and in every run.

#include "backends/cpu/convolution.h"

#include "backends/cpu/gemm.h"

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

KernelOrError PrepareConvolution(const KernelSetup& setup, Pass pass) {
  const bool is_forward = pass == Pass::kForward;
  const Shape& input = is_forward ? setup.inputs[0].shape : setup.attrs.GetInts("input_shape");
  LS_TRY_ASSIGN(const Window window, MakeWindow(input, setup.attrs));
  const Convolution c = {pass, window, (is_forward ? setup.outputs : setup.inputs)[0].shape[3],
                         setup.attrs.GetInt("groups"), setup.inputs.size() > 2};
  if (c.groups == 1 && SuitsWinograd(c)) return PrepareWinogradConvolution(setup, c);
  if (c.groups == 1 && SuitsPatches(c)) return PreparePatchConvolution(setup, c);
  return PrepareOneDnnConvolution(setup, c);
}

}  // namespace

void RegisterConvolution(Registry& registry) {
  const auto add = [&](const char* op, Pass pass) {
    AddKernel(registry, op,
              [=](const KernelSetup& setup) { return PrepareConvolution(setup, pass); });
  };
  add("conv2d", Pass::kForward);
  add("conv2d_grad_input", Pass::kInputGradient);
  add("conv2d_grad_filter", Pass::kFilterGradient);
}

}  // namespace lockstep::cpu
