#include "backends/cuda/ops/tiled_attention.h"

#include "backends/cuda/kernels/attention.h"

namespace lockstep::cuda {
namespace {

// The passes of an attention or of its gradient.
class AttentionPasses {
 public:
  static absl::StatusOr<AttentionPasses> Create(const KernelSetup& setup, const Attention& a,
                                                Scratch& scratch) {
    // The kernels count positions, blocks and the offsets within a tile in 32 bits.
    if (a.samples * a.heads * a.length >= 1 << 30 || a.q_stride() >= 1 << 22 ||
        a.length * a.bias_query_stride > INT32_MAX)
      return Invalid("attention over ", FormatShape(setup.inputs[0].shape), " is too large");
    const bool allows_tf32 = DeviceOf(setup).options().precision == Precision::kTf32;
    const Precision of_floats = allows_tf32 ? Precision::kTf32 : Precision::kFp32;
    return AttentionPasses(a, IsBf16(setup.inputs[0]) ? Precision::kBf16 : of_floats, scratch);
  }

  // Returns the arguments that all passes have, after queueing what they need.
  PassArgs Begin(KernelRun& run) const {
    PassArgs args = {.a = a_};
    if (a_.drops) args.position = run.in<DrawPosition>(run.inputs.size() - 1);
    if (a_.biased) args.bias = run.in(a_.BiasIndex(run.inputs.size()));
    if (a_.segmented) {
      args.segment_firsts = run.at(firsts_);
      args.segment_lasts = run.at(lasts_);
      run.Launch(LaunchFindSegments, a_, run.in<int32_t>(a_.SegmentsIndex(run.inputs.size())),
                 run.at(firsts_), run.at(lasts_));
    }
    return args;
  }

  void Run(KernelRun& run, Pass pass, const PassArgs& args) const {
    run.Launch(LaunchPass, pass, precision_, args);
  }

  // Finds q, k and v, or their gradients, where operand(i) is the op's ith input or output.
  template <typename Operand>
  auto Locate(Operand operand) const {
    using Rows = HeadRows<decltype(operand(0))>;
    const auto k = a_.packed ? operand(0) + a_.heads * a_.head_dim : operand(1);
    const auto v = a_.packed ? k + a_.kv_heads * a_.head_dim : operand(2);
    const auto kv_stride = static_cast<int>(a_.kv_stride());
    return std::array{Rows{operand(0), static_cast<int>(a_.q_stride())}, Rows{k, kv_stride},
                      Rows{v, kv_stride}};
  }

  template <typename Pointer>
  HeadRows<Pointer> LikeY(Pointer data) const {
    return {data, static_cast<int>(a_.y_stride())};
  }

 private:
  AttentionPasses(const Attention& a, Precision precision, Scratch& scratch)
      : a_(a),
        precision_(precision),
        firsts_(scratch.Add<int32_t>(a.segmented ? a.samples * a.length : 0)),
        lasts_(scratch.Add<int32_t>(a.segmented ? a.samples * a.length : 0)) {}

  Attention a_;
  Precision precision_;
  Temporary<int32_t> firsts_, lasts_;
};

}  // namespace

KernelOrError PrepareTiledAttention(const KernelSetup& setup, const Attention& a) {
  Scratch scratch;
  LS_TRY_ASSIGN(const auto passes, AttentionPasses::Create(setup, a, scratch));
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    const auto [q, k, v] = passes.Locate([&](int i) { return run.floats_in(i); });
    PassArgs args = passes.Begin(run);
    args.own = {q};
    args.streamed = {k, v};
    args.results = {passes.LikeY(run.floats_out(0))};
    args.statistics = run.out(1);
    passes.Run(run, Pass::kForward, args);
  });
}

KernelOrError PrepareTiledAttentionGradient(const KernelSetup& setup, const Attention& a) {
  Scratch scratch;
  LS_TRY_ASSIGN(const auto passes, AttentionPasses::Create(setup, a, scratch));
  const auto notes = scratch.Add<QueryNote>(a.samples * a.heads * a.length);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    const auto [q, k, v] = passes.Locate([&](int i) { return run.floats_in(i); });
    const auto [dq, dk, dv] = passes.Locate([&](int i) { return run.floats_out(i); });
    const auto dy = passes.LikeY(run.floats_in(a.operands()));
    run.Launch(LaunchNoteQueries, a, dy.data, run.floats_in(a.operands() + 1),
               run.in(a.operands() + 2), run.at(notes));
    PassArgs args = passes.Begin(run);
    args.notes = run.at(notes);
    args.biased_statistics = run.in(a.operands() + 2);
    args.own = {q, dy};
    args.streamed = {k, v};
    args.results = {dq};
    passes.Run(run, Pass::kQueryGradient, args);
    std::swap(args.own, args.streamed);
    args.results = {dk, dv};
    passes.Run(run, Pass::kKeyValueGradient, args);
  });
}

}  // namespace lockstep::cuda
