#include "backends/cpu/elementwise.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/gemm_bf16.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/recurrent.h"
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

// The threads form *crews*, each of which takes whole matrices of the batch. A crew has several
// threads only if there are few matrices.
struct BatchedMatmul {
  explicit BatchedMatmul(const KernelSetup& setup)
      : count(setup.outputs[0].shape[0]),
        rows(setup.outputs[0].shape[1]),
        columns(setup.outputs[0].shape[2]),
        depth(setup.inputs[0].elements() / (count * rows)),
        a{{}, setup.inputs[0].shape[2], setup.attrs.GetBool("transpose_a")},
        b{{}, setup.inputs[1].shape[2], setup.attrs.GetBool("transpose_b")} {
    const Work one = WorkOf({rows, columns, depth});
    const int64_t team = TeamSize(setup, {count * one.items, one.elements_per_item});
    crews = std::min(team, count);
    crew_size = team / crews;
  }

  // Returns a kernel that calls multiply(operands, crew, thread of the crew) for each matrix.
  template <typename MultiplyOne>
  std::unique_ptr<Kernel> AsKernel(const KernelSetup& setup, int64_t scratch_floats,
                                   const MultiplyOne& multiply) const {
    const auto body = [*this, multiply](const KernelArgs& args, Teammate own) {
      const int64_t crew = own.index / crew_size;
      const Range share = EvenShare(count, crews, crew);
      for (int64_t i = share.begin; i < share.end; ++i) {
        multiply(Bf16Gemm::Operands{.a = args.floats_in(0) + i * rows * depth,
                                    .b = args.floats_in(1) + i * depth * columns,
                                    .c = args.floats_out(0) + i * rows * columns},
                 crew, Teammate{own.index % crew_size, crew_size, own.scratch});
      }
    };
    return TeamKernel(setup, {crews * crew_size, scratch_floats, body});
  }

  int64_t count, rows, columns, depth;
  StoredMatrix a, b;
  int64_t crews = 0;
  int64_t crew_size = 0;
};

KernelOrError PrepareBatchedMatmul(const KernelSetup& setup) {
  BatchedMatmul m(setup);
  if (!setup.attrs.Has(Autocast::kRounds)) {
    const auto multiply = [m](const Bf16Gemm::Operands& at, int64_t, Teammate own) {
      const auto matrix = [](ConstFloatPtr data, const StoredMatrix& layout) {
        const Matrix stored = {data.f32(), layout.stride};
        return layout.is_transposed ? stored.Transposed() : stored;
      };
      const Product p = {m.rows,     m.columns, m.depth, matrix(at.a, m.a), matrix(at.b, m.b),
                         at.c.f32(), m.columns};
      Multiply(p.Part(own.team, own.index), own.scratch);
    };
    return m.AsKernel(setup, kGemmScratchFloats, multiply);
  }
  std::vector<Bf16Gemm> gemms;  // One for each crew.
  while (std::ssize(gemms) < m.crews) {
    LS_TRY_ASSIGN(Bf16Gemm gemm,
                  Bf16Gemm::Create(
                      {m.rows, m.columns, m.depth, m.a, m.b, setup.inputs[0].dtype == DType::kBF16,
                       /*has_bias=*/false, setup.outputs[0].dtype == DType::kBF16},
                      m.crew_size));
    gemms.push_back(std::move(gemm));
  }
  m.crew_size = gemms[0].team();
  return m.AsKernel(setup, gemms[0].scratch_floats(),
                    [gemms](const Bf16Gemm::Operands& at, int64_t crew, Teammate own) {
                      gemms[crew].Run(at, own);
                    });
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
  AddKernel(registry, "batched_matmul", PrepareBatchedMatmul, KernelTypes::kMixedAndRoundsInputs);
  RegisterRecurrent(registry);
}

}  // namespace lockstep::cpu
