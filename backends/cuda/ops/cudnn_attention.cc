#include "backends/cuda/ops/cudnn_attention.h"

#include <algorithm>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/cudnn_inputs.h"
#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/ops/cudnn_plans.h"

namespace lockstep::cuda {
namespace {

CudnnAttention ProblemOf(const Attention& a, bool is_gradient) {
  return {.is_gradient = is_gradient,
          .samples = a.samples,
          .length = a.length,
          .heads = a.heads,
          .kv_heads = a.kv_heads,
          .head_dim = a.head_dim,
          .q_stride = a.q_stride(),
          .kv_stride = a.kv_stride(),
          .causal = a.causal,
          .window = a.window,
          .segmented = a.segmented,
          .scale = a.scale,
          .dropout = static_cast<float>(a.drop_threshold * 0x1p-31)};
}

// cuDNN writes a kernel's first `count` outputs as bf16. Those that are float32 go through scratch.
class Bf16Outputs {
 public:
  Bf16Outputs(const Specs& specs, int count, Scratch& scratch) {
    for (int i = 0; i < count; ++i) {
      if (!IsBf16(specs[i]))
        copies_.push_back({i, specs[i].elements(), scratch.Add<BFloat16>(specs[i].elements())});
    }
  }

  std::array<void*, 3> Addresses(const KernelRun& run) const {
    std::array<void*, 3> addresses{};
    std::ranges::copy(run.outputs, addresses.begin());
    for (const Copy& copy : copies_) addresses.at(copy.output) = run.at(copy.values);
    return addresses;
  }
  void WidenCopies(KernelRun& run) const {
    for (const Copy& copy : copies_)
      run.Packs(copy.count, copy.count, Cast{run.at(copy.values), run.out(copy.output)});
  }

 private:
  struct Copy {
    int output;
    int64_t count;
    Temporary<BFloat16> values;
  };

  std::vector<Copy> copies_;
};

// One pass of attention in cuDNN, with what both passes do alike.
class CudnnPass {
 public:
  using enum CudnnAttention::Operand;
  using Addresses = std::array<const void*, kOperands>;

  static absl::StatusOr<CudnnPass> Prepare(const KernelSetup& setup, const Attention& a,
                                           bool is_gradient, Scratch& scratch) {
    if (!IsBf16(setup.inputs[0])) return absl::UnimplementedError("cuDNN's needs bf16 precision");
    // It keeps one statistic for each query, which is too little beside a huge bias.
    if (a.biased) return absl::UnimplementedError("cuDNN's is not used with a mask or a bias");
    // Its gradient adds with atomics, and its masks depend on the split.
    if (DeviceOf(setup).options().deterministic)
      return absl::UnimplementedError("reproducible mode rules out cuDNN's");
    if (a.length == 1) return absl::UnimplementedError("cuDNN's needs more than one position");
    LS_TRY_ASSIGN(CudnnPlans* const plans, CudnnPlans::Of(DeviceOf(setup)));
    LS_TRY_ASSIGN(Cudnn::Plan* const plan, plans->Find(ProblemOf(a, is_gradient)));
    if (a.drops) LS_TRY(plans->Find(ProblemOf(a, !is_gradient)).status());
    return CudnnPass(a, *plans, *plan, scratch);
  }

  // `at` has the addresses of the operands from kY to kDv that this pass uses.
  void Run(KernelRun& run, Addresses at) const {
    const auto [q, k, v] = a_.Locate<const BFloat16>(run.inputs.data());
    at[kQ] = q, at[kK] = k, at[kV] = v;
    if (a_.drops) {
      run.Each(1, SeedDropout{run.in<DrawPosition>(run.inputs.size() - 1), a_.layer, run.at(seed_),
                              run.at(offset_)});
      at[kSeed] = run.at(seed_), at[kOffset] = run.at(offset_);
    }
    if (a_.segmented) {
      run.Launch(LaunchFindSegments, a_, run.in<int32_t>(a_.SegmentsIndex(run.inputs.size())),
                 run.at(firsts_), run.at(lasts_));
      at[kSegmentFirsts] = run.at(firsts_), at[kSegmentLasts] = run.at(lasts_);
    }
    plans_->Run(*plan_, run, at, workspace_);
  }

 private:
  CudnnPass(const Attention& a, CudnnPlans& plans, Cudnn::Plan& plan, Scratch& scratch)
      : a_(a),
        plans_(&plans),
        plan_(&plan),
        workspace_(scratch.Add<char>(plan.workspace_bytes())),
        seed_(scratch.Add<uint64_t>(1)),
        offset_(scratch.Add<uint64_t>(1)),
        firsts_(scratch.Add<int32_t>(a.segmented ? a.samples * a.length : 0)),
        lasts_(scratch.Add<int32_t>(a.segmented ? a.samples * a.length : 0)) {}

  Attention a_;
  CudnnPlans* plans_;
  Cudnn::Plan* plan_;
  Temporary<char> workspace_;
  Temporary<uint64_t> seed_, offset_;
  Temporary<int32_t> firsts_, lasts_;
};

}  // namespace

KernelOrError PrepareCudnnAttention(const KernelSetup& setup, const Attention& a) {
  using enum CudnnAttention::Operand;
  Scratch scratch;
  LS_TRY_ASSIGN(const CudnnPass pass, CudnnPass::Prepare(setup, a, /*is_gradient=*/false, scratch));
  const Bf16Outputs outputs(setup.outputs, 1, scratch);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    CudnnPass::Addresses at{};
    at[kY] = outputs.Addresses(run)[0];
    at[kStatistics] = run.out(1);
    pass.Run(run, at);
    outputs.WidenCopies(run);
  });
}

KernelOrError PrepareCudnnAttentionGradient(const KernelSetup& setup, const Attention& a) {
  using enum CudnnAttention::Operand;
  Scratch scratch;
  LS_TRY_ASSIGN(const CudnnPass pass, CudnnPass::Prepare(setup, a, /*is_gradient=*/true, scratch));
  const Bf16Outputs outputs(setup.outputs, a.operands(), scratch);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    const auto [dq, dk, dv] = a.Locate<BFloat16>(outputs.Addresses(run).data());
    CudnnPass::Addresses at{};
    at[kDy] = run.in<BFloat16>(a.operands());
    at[kY] = run.in<BFloat16>(a.operands() + 1);
    at[kStatistics] = run.in(a.operands() + 2);
    at[kDq] = dq, at[kDk] = dk, at[kDv] = dv;
    pass.Run(run, at);
    outputs.WidenCopies(run);
  });
}

}  // namespace lockstep::cuda
