#include "backends/cpu/elementwise.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/kernels.h"

namespace lockstep::cpu {
namespace {

// If `then.run` is set, that elementwise op is applied to the product. Its second operand, if it
// has one, is the kernel's last input.
KernelOrError PrepareMatmul(const KernelSetup& setup, ElementwiseLoop then) {
  const auto matrix = [&](size_t input, const char* flag) {
    const Matrix stored = {nullptr, setup.inputs[input].shape[1]};
    return setup.attrs.GetBool(flag) ? stored.Transposed() : stored;
  };
  const int64_t rows = setup.outputs[0].shape[0];
  const int64_t columns = setup.outputs[0].shape[1];
  const int64_t depth = setup.inputs[0].elements() / rows;
  const Product shapes = {
      rows, columns, depth, matrix(0, "transpose_a"), matrix(1, "transpose_b"), nullptr, columns};
  const bool has_bias = std::ssize(setup.inputs) - (then.operands - 1) > 2;
  const auto multiply = [=](const KernelArgs& args, Teammate own) {
    Product p = shapes;
    p.a.data = args.in(0);
    p.b.data = args.in(1);
    p.c = args.out(0);
    if (has_bias) p.bias = args.in(2);
    if (then.run == nullptr) return Multiply(p.Part(own.team, own.index), own.scratch);
    const float* other = then.operands > 1 ? args.in(args.inputs.size() - 1) : p.c;
    if (then.operands > 1) p.finishing_operand = other;
    Multiply(p.Part(own.team, own.index), own.scratch,
             [&](float* run, int64_t count) { then.run(run, other + (run - p.c), run, count); });
  };
  return TeamKernel(setup, {TeamSize(setup, WorkOf(shapes)), kGemmScratchFloats, multiply});
}

}  // namespace

void RegisterLinear(Registry& registry) {
  const auto add = [&](const std::string& op, ElementwiseLoop then) {
    AddKernel(registry, op, [=](const KernelSetup& setup) { return PrepareMatmul(setup, then); });
  };
  add("matmul", {1, nullptr});
  for (const auto& [op, loop] : ElementwiseLoops()) add(FusedOp("matmul", op), loop);
}

}  // namespace lockstep::cpu
