// A GPU's fused and joined kernels, and each way in which its kernels cut up their work, against
// the CPU's separate ones.

#include "ops/gpu_kernels.h"

#include <cmath>
#include <set>

#include "core/graph/autodiff.h"
#include "core/graph/lower.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace lockstep::test {
namespace {

class GpuKernel : public testing::Test {
 protected:
  void SetUp() override {
    if (DeviceUnderTest() != "cuda") GTEST_SKIP() << "the CPU is the reference";
  }

  void Start(Precision precision) {
    graph_ = Graph(Builtins(), {.precision = precision});
    feed_.clear();
    operands_.clear();
  }
  ValueId Constant(Array array, DType dtype = DType::kF32) {
    const ValueId id = graph_.Input({dtype, array.shape});
    feed_[id] = std::move(array);
    return id;
  }
  ValueId Operand(const Shape& shape, double mean = 0) {
    return operands_.emplace_back(Constant(
        reference::Map(Array::Normal(shape, random_), [&](double v) { return mean + v; })));
  }
  ValueId Apply(const std::string& op, const std::vector<ValueId>& in, const Attrs& attrs = {}) {
    return Must(graph_.Apply(op, in, attrs));
  }
  ValueId Linear(ValueId x, int64_t features, bool has_bias = false) {
    std::vector in = {x, Operand({graph_.spec(x).shape[1], features})};
    if (has_bias) in.push_back(Operand({features}));
    return Apply("matmul", in, {{"transpose_a", false}, {"transpose_b", false}});
  }

  // Compares `y` and the gradients of all operands, and notes the ops that gave them.
  void Compare(ValueId y) {
    const double tolerance = graph_.options().precision == Precision::kBf16 ? 2e-2 : 2e-5;
    std::vector results = {y};
    const ValueId dy = Constant(Array::Normal(graph_.spec(y).shape, random_));
    graph_.BeginBackward();
    for (const auto& gradient : Must(Differentiate(graph_, y, dy, operands_)))
      results.push_back(gradient.value());
    const std::vector<Array> expected = RunGraphOn(*OpenCpu(), graph_, feed_, results);
    const std::vector<Array> actual = RunGraph(graph_, feed_, results);
    for (size_t i = 0; i < results.size(); ++i)
      EXPECT_LT(RelativeError(actual[i], expected[i]), tolerance) << "result " << i;

    for (size_t i = 0; i < results.size(); ++i) graph_.Store(results[i], {static_cast<int>(i)});
    const Graph lowered = Lower(graph_, "cuda");
    for (const int index : lowered.LiveNodes()) ran_.insert(lowered.nodes()[index].op);
  }

  struct Block {
    bool centers, drops, adds, has_bias, continues;
  };

  // The end of one residual branch, and the start of the next.
  void CompareBlock(const Block& block, int64_t rows, int64_t width) {
    ValueId x = Linear(Operand({rows, 8}), width, block.has_bias);
    if (block.drops) {
      x = Apply("dropout",
                {graph_.View(x, {3, rows / 3, width}), Constant({{3}, {7, 11, 13}}, DType::kI64)},
                {{"p", 0.3}, {"layer", 4}});
      x = graph_.View(x, {rows, width});
    }
    // A stream that is ready only after a product keeps that product from taking the addition.
    if (block.adds)
      x = Apply("add", {x, block.drops ? Operand({rows, width})
                                       : Apply("tanh", {Operand({rows, width})})});
    ValueId y = block.centers ? Apply("layer_norm", {x, Operand({width}), Operand({width})},
                                      {{"eps", 1e-5}, {"affine_inputs", 2}, {"fixed", false}})
                              : Apply("rms_norm", {x, Operand({width})}, {{"eps", 1e-5}});
    y = Linear(y, 8);
    Compare(block.continues ? Apply("mul", {y, Linear(Apply("tanh", {x}), 8)}) : y);
  }

  void CompareBatchNorm(int64_t rows, int64_t channels, bool is_global, bool adds, int relus) {
    std::vector in = {Operand({rows, channels}, 3), Operand({channels}), Operand({channels})};
    const ValueId addend = adds ? Operand({rows, channels}) : -1;
    if (is_global) {
      in.push_back(Apply("batch_norm_sums", Must(graph_.AddNode("batch_moments", {in[0]})),
                         {{"rows", rows}}));
    }
    ValueId y = Apply(is_global ? "global_batch_norm" : "batch_norm", in,
                      {{"eps", 1e-5}, {"affine_inputs", 2}, {"fixed", false}});
    if (adds) y = Apply("add", {y, addend});
    if (relus > 0) y = Apply("relu", {y});
    // A second reader makes the gradient a sum.
    Compare(relus > 1 ? Apply("mul", {Apply("tanh", {y}), Apply("sigmoid", {y})})
                      : Apply("tanh", {y}));
  }

  std::mt19937_64 random_ = SeededRandom();
  Graph graph_{Builtins()};
  std::map<ValueId, Array> feed_;
  std::vector<ValueId> operands_;
  std::set<std::string> ran_;
};

TEST_F(GpuKernel, RowNormsWithTheirNeighbours) {
  for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
    for (int bits = 0; bits < 32; ++bits) {
      SCOPED_TRACE(bits);
      const auto bit = [&](int i) { return (bits >> i) % 2 == 1; };
      Start(precision);
      CompareBlock({bit(0), bit(1), bit(2), bit(3), bit(4)}, 9, 40);
    }
  }
  EXPECT_THAT(ran_, testing::IsSupersetOf(GpuKernels().row_norms));
  EXPECT_THAT(ran_, testing::IsSupersetOf(GpuKernels().row_norm_gradients));
}

// Rows of single and of wide packs, which a team does or does not hold; and teams of several rows.
TEST_F(GpuKernel, RowNormsOfEverySize) {
  for (const auto& [rows, width] : {std::pair{1101, 19}, {1101, 264}, {15, 515}, {15, 4104}}) {
    for (const bool centers : {false, true}) {
      SCOPED_TRACE(absl::StrCat(rows, " x ", width, centers ? ", centered" : ""));
      Start(centers ? Precision::kFp32 : Precision::kBf16);
      CompareBlock({centers, true, true, true, true}, rows, width);
    }
  }
}

// The bias's gradient then sums other columns than the norm's own gradients do.
TEST_F(GpuKernel, RowNormsOfShorterAndLongerRowsThanTheLayerBefore) {
  for (const Shape& rows : {Shape{24, 8}, Shape{2, 96}}) {
    Start(Precision::kFp32);
    const ValueId x = graph_.View(Linear(Operand({6, 8}), 32, /*has_bias=*/true), rows);
    Compare(Linear(Apply("rms_norm", {x, Operand({rows[1]})}, {{"eps", 1e-5}}), 8));
  }
}

// The gradients of the products' inputs and outputs are bf16 too, as in a ResNet.
TEST_F(GpuKernel, BatchNormBetweenProductsInBf16) {
  Start(Precision::kBf16);
  const ValueId skipped = Linear(Operand({300, 8}), 24);
  // The shifts keep each channel far to one side of zero, where rounding flips no ReLU.
  const ValueId shift = Operand({24});
  for (double& value : feed_[shift].values) value = std::copysign(40, value);
  const ValueId y = Apply("batch_norm", {Linear(Operand({300, 8}), 24), Operand({24}), shift},
                          {{"eps", 1e-5}, {"affine_inputs", 2}, {"fixed", false}});
  Compare(Linear(Apply("relu", {Apply("add", {y, skipped})}), 8));
  EXPECT_THAT(ran_, testing::IsSupersetOf({"batch_norm+add+relu", "relu_grad&batch_norm_grad"}));
}

TEST_F(GpuKernel, BatchNormsWithTheirNeighbours) {
  for (const bool is_global : {false, true}) {
    for (const bool adds : {false, true}) {
      for (const int relus : {0, 1, 2}) {
        Start(Precision::kFp32);
        CompareBatchNorm(37, 24, is_global, adds, relus);
      }
    }
  }
  EXPECT_THAT(ran_, testing::IsSupersetOf(GpuKernels().batch_norms));
  EXPECT_THAT(ran_, testing::IsSupersetOf(GpuKernels().batch_norm_gradients));
}

// There is no ReLU here: among so many elements, the two devices could disagree on one's sign.
TEST_F(GpuKernel, BatchNormsOfSeveralTiles) {
  for (const auto& [rows, channels] : {std::pair{4100, 8}, {300, 264}, {300, 37}, {5000, 1}}) {
    SCOPED_TRACE(absl::StrCat(rows, " x ", channels));
    Start(Precision::kFp32);
    CompareBatchNorm(rows, channels, /*is_global=*/false, /*adds=*/true, /*relus=*/0);
  }
}

TEST_F(GpuKernel, ActivationsWithBiasesAndGates) {
  for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
    for (const std::string op : {"relu", "gelu", "gelu_tanh", "silu"}) {
      for (const bool is_gated : {false, true}) {
        if (op == "relu" && precision == Precision::kBf16) continue;  // Rounding flips its signs.
        SCOPED_TRACE(op);
        Start(precision);
        const ValueId x = Operand({op == "relu" ? 9 : 150, 8});
        const ValueId up = is_gated ? Linear(x, 264) : -1;
        const ValueId y = Apply(op, {Linear(x, 264, /*has_bias=*/!is_gated)});
        Compare(Linear(is_gated ? Apply("mul", {y, up}) : y, 8, /*has_bias=*/true));
      }
    }
  }
  Start(Precision::kFp32);
  const std::vector terms = {Apply("tanh", {Operand({5, 8})}), Apply("tanh", {Operand({5, 8})})};
  const ValueId sum = Apply("relu", {Apply("add", terms)});
  Compare(Apply("mul", {Apply("tanh", {sum}), Apply("tanh", {sum})}));
  EXPECT_THAT(ran_, testing::IsSupersetOf(GpuKernels().column_sums));
  EXPECT_THAT(ran_, testing::IsSupersetOf(GpuKernels().products));
  EXPECT_THAT(ran_, testing::IsSupersetOf(GpuKernels().elementwise_pairs));
}

// One id fills several blocks, some occur a few times, and some never.
TEST_F(GpuKernel, AnEmbeddingsGradientSortsItsIds) {
  for (const auto& [count, width] : {std::pair{1, 8}, {64, 3}, {4099, 16}}) {
    Start(Precision::kFp32);
    Array ids = Array::Below({count}, 2000, random_);
    for (double& id : ids.values) id = id < 1000 ? id : 7;
    Compare(Apply("embedding", {Constant(ids, DType::kI32), Operand({1000, width})},
                  {{"num_embeddings", 1000}}));
  }
}

// The doubles stop the process if a product of this size reaches cuBLASLt unaligned.
TEST_F(GpuKernel, ALargeProductAlignsItsOddRows) {
  Start(Precision::kBf16);
  const ValueId addend = Operand({517, 521});
  Compare(Linear(Apply("add", {Linear(Operand({517, 515}), 521, /*has_bias=*/true), addend}), 8));
}

}  // namespace
}  // namespace lockstep::test
