#include "backends/cpu/onednn.h"

namespace lockstep::cpu {
namespace {

Desc MatrixDesc(const Shape& stored, bool transposed) {
  return transposed ? F32Desc({stored[1], stored[0]}, Tag::ba) : F32Desc(stored, Tag::ab);
}

void BuildMatmul(OneDnnKernel& kernel, const KernelSetup& setup) {
  const Desc a = MatrixDesc(setup.inputs[0].shape, setup.attrs.GetBool("transpose_a"));
  const Desc b = MatrixDesc(setup.inputs[1].shape, setup.attrs.GetBool("transpose_b"));
  const Desc c = F32Desc(setup.outputs[0].shape, Tag::ab);
  OneDnnKernel::Arguments arguments = {{DNNL_ARG_SRC, Operand::Input(0, a)},
                                       {DNNL_ARG_WEIGHTS, Operand::Input(1, b)},
                                       {DNNL_ARG_DST, Operand::Output(0, c)}};
  Desc bias;
  if (setup.inputs.size() > 2) {
    bias = F32Desc({1, setup.inputs[2].shape[0]}, Tag::ab);
    arguments.emplace_back(DNNL_ARG_BIAS, Operand::Input(2, bias));
  }
  kernel.Append(dnnl::matmul::primitive_desc(kernel.engine(), a, b, bias, c, kernel.attr()),
                arguments);
}

}  // namespace

void RegisterLinear(Registry& registry) { AddOneDnnKernel(registry, "matmul", BuildMatmul); }

}  // namespace lockstep::cpu
