// cuDNN recognizes attention by the pattern of its graph. These graphs therefore have the
// operations that NVIDIA's front end emits, in its order, down to the multiplications by one.

#include "backends/cuda/ops/cudnn_attention.h"

#include <algorithm>
#include <iostream>
#include <limits>

#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/ops/cudnn_graph_builder.h"
#include "backends/cuda/ops/cudnn_plan.h"

namespace lockstep::cuda {
namespace {

constexpr cudnnDataType_t kNarrow = CUDNN_DATA_BFLOAT16;
constexpr float kOne = 1;

// These ids index a plan's addresses. With a causal mask, the value for masked scores comes last.
enum Id { kQ, kK, kV, kY, kStatistics, kScale, kForwardIds };
enum GradientId { kDy = kForwardIds, kDq, kDk, kDv, kMeans, kDqSums, kUnit, kGradientIds };

// cuDNN is not used with dropout, since it would draw other masks than every other device. Nor is
// it used in deterministic mode, since its gradient either adds with atomics or keeps an [L, L]
// tensor.
bool Suits(const KernelSetup& setup, const Attention& a) {
  return !DeviceOf(setup).options().deterministic && !a.drops && a.length > 1 &&
         a.head_dim % 8 == 0 && a.head_dim <= 128 && !a.windowed() && !a.segmented;
}

// Tensors are [samples, heads, positions, features].
class AttentionGraph : public CudnnGraphBuilder {
 public:
  explicit AttentionGraph(const Attention& a)
      : a_(a),
        by_pair_{a.samples, a.heads, a.length, a.length},
        by_query_{a.samples, a.heads, a.length, 1},
        q_(Heads(kQ, a.heads, a.q_stride())),
        keys_(Heads(kK, a.kv_heads, a.kv_stride(), /*transposed=*/true)),
        y_(Heads(kY, a.heads, a.y_stride())),
        statistics_(Stored(kStatistics, by_query_, CUDNN_DATA_FLOAT)),
        scale_(Scalar(kScale)) {}

  void AddForward() {
    const GraphTensor scores = Scores(kForwardIds);
    const GraphTensor peaks = Reduce(CUDNN_REDUCE_TENSOR_MAX, scores, Virtual(by_query_));
    const GraphTensor powers =
        Apply(CUDNN_POINTWISE_EXP, {Apply(CUDNN_POINTWISE_SUB, {scores, peaks})});
    const GraphTensor totals = Reduce(CUDNN_REDUCE_TENSOR_ADD, powers, Virtual(by_query_));
    Apply(CUDNN_POINTWISE_ADD, {peaks, Apply(CUDNN_POINTWISE_LOG, {totals})}, statistics_);
    const GraphTensor weights =
        Apply(CUDNN_POINTWISE_DIV, {powers, totals}, Virtual(by_pair_, kNarrow));
    Product(weights, Heads(kV, a_.kv_heads, a_.kv_stride()), y_);
  }

  void AddGradient() {
    const GraphTensor one = Scalar(kUnit);
    const GraphTensor dy = Heads(kDy, a_.heads, a_.y_stride());
    const GraphTensor terms = Apply(CUDNN_POINTWISE_MUL, {dy, y_});
    const GraphTensor dots = Reduce(CUDNN_REDUCE_TENSOR_ADD, terms, Virtual(by_query_));
    const GraphTensor means =
        Apply(CUDNN_POINTWISE_MUL, {dots, one}, Stored(kMeans, by_query_, CUDNN_DATA_FLOAT));

    const GraphTensor logs = Apply(CUDNN_POINTWISE_SUB, {Scores(kGradientIds), statistics_});
    const GraphTensor weights = Apply(CUDNN_POINTWISE_EXP, {logs});
    SumOverQueries(weights, dy, kDv);

    const GraphTensor values = Heads(kV, a_.kv_heads, a_.kv_stride(), /*transposed=*/true);
    GraphTensor slopes = Product(dy, values, Virtual(by_pair_));
    slopes = Apply(CUDNN_POINTWISE_MUL, {slopes, one});
    slopes = Apply(CUDNN_POINTWISE_SUB, {slopes, means});
    slopes = Apply(CUDNN_POINTWISE_MUL, {slopes, weights});
    slopes = Apply(CUDNN_POINTWISE_MUL, {slopes, scale_});
    SumOverQueries(slopes, q_, kDk);

    const GraphTensor dq = Product(slopes, Transposed(keys_, CUDNN_DATA_FLOAT),
                                   Stored(kDqSums, q_.sizes, CUDNN_DATA_FLOAT));
    Apply(CUDNN_POINTWISE_IDENTITY, {dq}, Heads(kDq, a_.heads, a_.q_stride()));
  }

 private:
  GraphTensor Heads(int64_t id, int64_t heads, int64_t stride, bool transposed = false) const {
    Shape sizes = {a_.samples, heads, a_.length, a_.head_dim};
    Shape strides = {a_.length * stride, a_.head_dim, stride, 1};
    if (transposed) {
      std::swap(sizes[2], sizes[3]);
      std::swap(strides[2], strides[3]);
    }
    return Stored(id, sizes, kNarrow, strides);
  }

  GraphTensor Scores(int64_t masked_id) {
    const GraphTensor scores =
        Apply(CUDNN_POINTWISE_MUL, {Product(q_, keys_, Virtual(by_pair_)), scale_});
    return a_.causal ? LowerTriangle(scores, Scalar(masked_id)) : scores;
  }

  // Adds the operations for the gradient of the keys or of the values.
  void SumOverQueries(const GraphTensor& by_pair, const GraphTensor& by_query, int64_t id) {
    const GraphTensor result = Heads(id, a_.kv_heads, a_.kv_stride());
    const GraphTensor each_head = Product(Transposed(by_pair, kNarrow), by_query,
                                          a_.group() == 1 ? result : Virtual(q_.sizes, kNarrow));
    if (a_.group() > 1) Reduce(CUDNN_REDUCE_TENSOR_ADD, each_head, result);
  }

  const Attention a_;
  const Shape by_pair_;
  const Shape by_query_;
  const GraphTensor q_, keys_, y_, statistics_, scale_;
};

// Any error from cuDNN, except a lack of memory, makes the caller fall back to our own kernel.
absl::StatusOr<std::optional<CudnnPlan>> FindPlan(const KernelSetup& setup,
                                                  const AttentionGraph& graph, Scratch& scratch) {
  auto plan = CudnnPlan::Find(DeviceOf(setup), graph.operations(), scratch, TensorCores::kAllowed);
  if (plan.ok() ? plan->has_value() : absl::IsResourceExhausted(plan.status())) return plan;
  std::cerr << absl::StrCat(
      "cuDNN has no plan for attention over ", FormatShape(setup.inputs[0].shape),
      ", so our own slower kernel stands in. ", plan.status().message(), "\n");
  return std::nullopt;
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
      run.Each(copy.count, Cast{run.at(copy.values), run.out(copy.output)});
  }

 private:
  struct Copy {
    int output;
    int64_t count;
    Temporary<BFloat16> values;
  };

  std::vector<Copy> copies_;
};

// Sets the last address to the value for masked scores, which depends on cuDNN's version.
void RunPlan(const CudnnPlan& plan, const Attention& a, KernelRun& run,
             std::span<const void*> addresses) {
  static const float kMasked = cudnnGetVersion() < 91000 ? std::numeric_limits<float>::lowest()
                                                         : -std::numeric_limits<float>::infinity();
  addresses.back() = &kMasked;
  plan.Run(run, addresses.first(addresses.size() - (a.causal ? 0 : 1)));
}

}  // namespace

KernelOrError PrepareCudnnAttention(const KernelSetup& setup, const Attention& a) {
  if (!Suits(setup, a)) return nullptr;
  AttentionGraph graph(a);
  graph.AddForward();
  Scratch scratch;
  LS_TRY_ASSIGN(const std::optional<CudnnPlan> plan, FindPlan(setup, graph, scratch));
  if (!plan) return nullptr;
  const Bf16Outputs outputs(setup.outputs, 1, scratch);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    const auto [q, k, v] = a.Locate<const BFloat16>(run.inputs.data());
    std::array<const void*, kForwardIds + 1> addresses = {
        q, k, v, outputs.Addresses(run)[0], run.out(1), &a.scale};
    RunPlan(*plan, a, run, addresses);
    outputs.WidenCopies(run);
  });
}

KernelOrError PrepareCudnnAttentionGradient(const KernelSetup& setup, const Attention& a) {
  if (!Suits(setup, a)) return nullptr;
  AttentionGraph graph(a);
  graph.AddGradient();
  Scratch scratch;
  LS_TRY_ASSIGN(const std::optional<CudnnPlan> plan, FindPlan(setup, graph, scratch));
  if (!plan) return nullptr;
  const int dy = a.operands();
  const Bf16Outputs outputs(setup.outputs, a.operands(), scratch);
  const int64_t queries = a.samples * a.heads * a.length;
  const auto means = scratch.Add(queries);
  const auto dq_sums = scratch.Add(queries * a.head_dim);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    // Before version 9.6, cuDNN adds to this buffer without clearing it.
    run.Try([&] { return run.stream.Zero(run.at(dq_sums), queries * a.head_dim * sizeof(float)); });
    const auto [q, k, v] = a.Locate<const BFloat16>(run.inputs.data());
    const auto [dq, dk, dv] = a.Locate<BFloat16>(outputs.Addresses(run).data());
    std::array<const void*, kGradientIds + 1> addresses = {q,
                                                           k,
                                                           v,
                                                           run.in<BFloat16>(dy + 1),
                                                           run.in(dy + 2),
                                                           &a.scale,
                                                           run.in<BFloat16>(dy),
                                                           dq,
                                                           dk,
                                                           dv,
                                                           run.at(means),
                                                           run.at(dq_sums),
                                                           &kOne};
    RunPlan(*plan, a, run, addresses);
    outputs.WidenCopies(run);
  });
}

}  // namespace lockstep::cuda
