#include "backends/cpu/elementwise.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/gemm_bf16.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/streamed_product.h"

namespace lockstep::cpu {
namespace {

// A matmul, and the elementwise op `then` that is applied to its result if `then.run` is set. That
// op's second operand, if it has one, is the kernel's last input.
struct FusedMatmul {
  FusedMatmul(const KernelSetup& setup, ElementwiseLoop then)
      : then(then),
        rows(setup.outputs[0].shape[0]),
        columns(setup.outputs[0].shape[1]),
        depth(setup.inputs[0].elements() / rows),
        has_bias(std::ssize(setup.inputs) - (then.operands - 1) > 2) {}

  ConstFloatPtr SecondOperand(const KernelArgs& args) const {
    return then.operands > 1 ? args.floats_in(args.inputs.size() - 1) : ConstFloatPtr();
  }
  Work work() const { return WorkOf({rows, columns, depth}); }

  ElementwiseLoop then;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool has_bias;
};

KernelOrError PrepareFloat32Matmul(const KernelSetup& setup, const FusedMatmul& m) {
  if (IsStreamed(setup)) return PrepareStreamedMatmul(setup, m.has_bias, m.then);
  const auto matrix = [&](size_t input, const char* flag) {
    const Matrix stored = {nullptr, setup.inputs[input].shape[1]};
    return setup.attrs.GetBool(flag) ? stored.Transposed() : stored;
  };
  const Product shapes = {
      m.rows,  m.columns, m.depth, matrix(0, "transpose_a"), matrix(1, "transpose_b"),
      nullptr, m.columns};
  const auto multiply = [=](const KernelArgs& args, Teammate own) {
    Product p = shapes;
    p.a.data = args.in(0);
    p.b.data = args.in(1);
    p.c = args.out(0);
    if (m.has_bias) p.bias = args.in(2);
    const ConstFloatPtr second = m.SecondOperand(args);
    // Only an addition is ever stored over its second operand.
    p.adds = second.data() == p.c;
    if (m.then.run == nullptr || p.adds) return Multiply(p.Part(own.team, own.index), own.scratch);
    p.finishing_operand = second.f32();
    Multiply(p.Part(own.team, own.index), own.scratch, [&](float* run, int64_t count) {
      m.then.run(run, second ? second + (run - p.c) : run, run, count);
    });
  };
  return TeamKernel(setup, {TeamSize(setup, m.work()), kGemmScratchFloats, multiply});
}

KernelOrError PrepareBf16Matmul(const KernelSetup& setup, const FusedMatmul& m) {
  const auto matrix = [&](size_t input, const char* flag) {
    return StoredMatrix{{}, setup.inputs[input].shape[1], setup.attrs.GetBool(flag)};
  };
  LS_TRY_ASSIGN(const Bf16Gemm gemm,
                Bf16Gemm::Create({m.rows, m.columns, m.depth, matrix(0, "transpose_a"),
                                  matrix(1, "transpose_b"), setup.inputs[0].dtype == DType::kBF16,
                                  m.has_bias, setup.outputs[0].dtype == DType::kBF16, m.then},
                                 TeamSize(setup, m.work())));
  const auto multiply = [=](const KernelArgs& args, Teammate own) {
    gemm.Run({args.floats_in(0), args.floats_in(1), m.has_bias ? args.in(2) : nullptr,
              m.SecondOperand(args), args.floats_out(0)},
             own);
  };
  return TeamKernel(setup, {gemm.team(), gemm.scratch_floats(), multiply});
}

}  // namespace

void RegisterLinear(Registry& registry) {
  const auto add = [&](const std::string& op, ElementwiseLoop then) {
    const auto prepare = [=](const KernelSetup& setup) {
      const FusedMatmul matmul(setup, then);
      return setup.attrs.Has(Autocast::kRounds) ? PrepareBf16Matmul(setup, matmul)
                                                : PrepareFloat32Matmul(setup, matmul);
    };
    AddKernel(registry, op, prepare, KernelTypes::kMixedAndRoundsInputs);
  };
  add("matmul", {1, nullptr});
  for (const auto& [op, loop] : ElementwiseLoops()) add(FusedOp("matmul", op), loop);
}

}  // namespace lockstep::cpu
