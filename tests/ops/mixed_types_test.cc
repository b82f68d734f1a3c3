// The ops between a transformer's products, with every mix of float32 and bf16 operands, against
// float64 loops. The operands are numbers that bf16 holds exactly.

#include <cmath>

#include "core/graph/autodiff.h"
#include "core/graph/lower.h"
#include "ops/layers/positions.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

Array Combine(Array a, const Array& b, const std::function<double(double, double)>& f) {
  std::ranges::transform(a.values, b.values, a.values.begin(), f);
  return a;
}

class MixedGraph {
 public:
  ValueId Float32(const Shape& shape) {
    return Given(DType::kF32, reference::Map(Array::Normal(shape, random), [](double x) {
                   return BFloat16::From(static_cast<float>(x)).ToFloat();
                 }));
  }
  ValueId Given(DType dtype, const Array& array) {
    const ValueId id = graph.Input({dtype, array.shape});
    values[id] = feed_[id] = array;
    return id;
  }
  // Returns an operand that is tried in both types.
  ValueId Either(const Shape& shape) {
    const ValueId input = Float32(shape);
    const ValueId id = Copy(input);
    values[id] = values[input];
    varied_.push_back(id);
    return id;
  }
  ValueId Apply(const char* op, const std::vector<ValueId>& inputs, const Attrs& attrs = {}) {
    return Must(graph.Apply(op, inputs, attrs));
  }

  void ExpectFloat32(ValueId id, const Array& expected) {
    results_.push_back(Copy(id));
    expected_.emplace_back(id, expected);
  }
  void ExpectEither(ValueId id, const Array& expected) {
    varied_.push_back(graph.value(id).storage);
    ExpectFloat32(id, expected);
  }

  void Check() {
    for (unsigned mix = 0; mix < 1U << varied_.size(); ++mix) {
      SCOPED_TRACE(absl::StrCat("mix ", mix));
      std::vector<DType> dtypes;
      for (const Value& value : graph.values()) dtypes.push_back(value.spec.dtype);
      for (size_t i = 0; i < varied_.size(); ++i)
        dtypes[varied_[i]] = (mix >> i & 1) != 0 ? DType::kBF16 : DType::kF32;
      graph.SetTypes(dtypes);
      ForEachCpuVariant([&](int threads) {
        const std::vector<Array> results = RunGraph(graph, feed_, results_, threads);
        for (size_t i = 0; i < results.size(); ++i) {
          const auto& [id, expected] = expected_[i];
          const double rounding = graph.spec(id).dtype == DType::kBF16 ? 0x1p-8 : 0;
          EXPECT_TRUE(Close(results[i], expected, rounding + 5e-5)) << "result " << i;
        }
      });
    }
  }

  // Returns the ops that the CPU runs.
  Strings CpuOps() const {
    Graph stored = graph;
    for (size_t i = 0; i < results_.size(); ++i) stored.Store(results_[i], {static_cast<int>(i)});
    stored = Lower(stored, "cpu");
    Strings ops;
    for (const int node : stored.LiveNodes()) ops.push_back(stored.nodes()[node].op);
    return ops;
  }

  std::mt19937_64 random = SeededRandom();
  Graph graph{Builtins()};
  std::map<ValueId, Array> values;

 private:
  // Inputs and results stay float32, and a node that writes a result is seldom fused.
  ValueId Copy(ValueId id) {
    return Apply("mul", {id, Given(DType::kF32, Array::Filled(graph.spec(id).shape, 1))});
  }

  std::map<ValueId, Array> feed_;
  std::vector<ValueId> varied_;
  std::vector<ValueId> results_;
  std::vector<std::pair<ValueId, Array>> expected_;
};

// Returns the gradients of x and of the scale. A layer norm `centers` its rows.
std::array<Array, 2> NormGradients(const Array& x, const Array& scale, const Array& dy,
                                   bool centers, double eps) {
  const int64_t width = x.shape[1];
  std::array gradients = {x, Array::Filled({width}, 0)};
  for (int64_t at = 0; at < std::ssize(x.values); at += width) {
    const auto mean_of = [&](const auto& term) {
      double sum = 0;
      for (int64_t i = 0; i < width; ++i) sum += term(i);
      return sum / static_cast<double>(width);
    };
    const double mean = centers ? mean_of([&](int64_t i) { return x.values[at + i]; }) : 0;
    const double spread =
        std::sqrt(eps + mean_of([&](int64_t i) { return std::pow(x.values[at + i] - mean, 2); }));
    const auto normal = [&](int64_t i) { return (x.values[at + i] - mean) / spread; };
    const auto scaled = [&](int64_t i) { return dy.values[at + i] * scale.values[i]; };
    const double offset = centers ? mean_of(scaled) : 0;
    const double slope = mean_of([&](int64_t i) { return scaled(i) * normal(i); });
    for (int64_t i = 0; i < width; ++i) {
      gradients[0].values[at + i] = (scaled(i) - offset - normal(i) * slope) / spread;
      gradients[1].values[i] += dy.values[at + i] * normal(i);
    }
  }
  return gradients;
}

void CheckNorm(const std::string& op, const Shape& shape, bool scales, bool adds) {
  SCOPED_TRACE(absl::StrCat(op, " of ", FormatShape(shape), adds ? " and a sum" : ""));
  constexpr double kEps = 0.01;
  const bool centers = op == "layer_norm";
  MixedGraph g;
  std::vector<ValueId> inputs = {g.Either(shape)};
  if (scales) inputs.push_back(g.Float32({shape[1]}));
  const ValueId dy = g.Either(shape);
  const ValueId addend = adds ? g.Either(shape) : dy;
  const ValueId y = g.Apply(op.c_str(), inputs,
                            {{"eps", kEps}, {"affine_inputs", scales ? 1 : 0}, {"fixed", false}});
  const auto gradients = Must(Differentiate(g.graph, y, dy, inputs));

  const std::vector operands = {g.values[inputs[0]],
                                scales ? g.values[inputs[1]] : Array::Filled({shape[1]}, 1)};
  const auto [dx, dscale] = NormGradients(operands[0], operands[1], g.values[dy], centers, kEps);
  if (scales) g.ExpectFloat32(*gradients[1], dscale);
  if (adds) {
    g.ExpectEither(g.Apply("add", {addend, *gradients[0]}),
                   Combine(dx, g.values[addend], std::plus<>()));
    EXPECT_THAT(g.CpuOps(), testing::Contains(op + "_grad+add"));
  } else {
    g.ExpectEither(*gradients[0], dx);
    g.ExpectEither(y,
                   (centers ? reference::LayerNorm : reference::RmsNorm)(operands, shape[1], kEps));
  }
  g.Check();
}

TEST(MixedTypes, NormsAndTheirGradients) {
  for (const char* op : {"layer_norm", "rms_norm"}) {
    CheckNorm(op, {67, 259}, /*scales=*/true, /*adds=*/false);
    CheckNorm(op, {5, 37}, /*scales=*/true, /*adds=*/true);
    CheckNorm(op, {3, 7}, /*scales=*/false, /*adds=*/true);
  }
}

TEST(MixedTypes, Rope) {
  for (const int64_t head_dim : {2, 38, 144}) {
    MixedGraph g;
    const ValueId x = g.Either({5, 29, 3 * head_dim});
    const ValueId rotations = g.Apply(
        "rotations", {}, {{"length", 29}, {"frequencies", RotaryFrequencies(head_dim, 50)}});
    g.ExpectEither(g.Apply("rope", {x, rotations}, {{"inverse", false}}),
                   reference::Rope(g.values[x], head_dim, 50));
    g.Check();
  }
}

TEST(MixedTypes, DropoutDrawsTheMaskOfFloat32) {
  const Attrs attrs = {{"p", 0.25}, {"layer", 2}};
  const Array position = {{3}, {5, 6, 7}};
  const Array ones = Array::Filled({9, 2003}, 1);
  Graph plain(Builtins());
  const std::vector in = {plain.Input({DType::kF32, ones.shape}), plain.Input({DType::kI64, {3}})};
  const ValueId masked = Must(plain.Apply("dropout", in, attrs));
  const Array mask = RunGraphOn(*OpenCpu(), plain, {{in[0], ones}, {in[1], position}}, {masked})[0];

  MixedGraph g;
  const ValueId x = g.Either(ones.shape);
  g.ExpectEither(g.Apply("dropout", {x, g.Given(DType::kI64, position)}, attrs),
                 Combine(g.values[x], mask, std::multiplies<>()));
  g.Check();
}

TEST(MixedTypes, EmbeddingAndItsGradient) {
  constexpr int64_t kRows = 131;
  constexpr int64_t kWidth = 133;
  constexpr int64_t kPadding = 4;
  MixedGraph g;
  const ValueId ids = g.Given(DType::kI32, Array::Below({401}, kRows, g.random));
  const ValueId table = g.Either({kRows, kWidth});
  const ValueId dy = g.Either({401, kWidth});
  const ValueId addend = g.Float32({kRows, kWidth});
  const Attrs attrs = {{"num_embeddings", kRows}, {"padding_idx", kPadding}};
  Array sums = Array::Filled({kRows, kWidth}, 0);
  for (int64_t i = 0; i < 401 * kWidth; ++i) {
    const auto id = static_cast<int64_t>(g.values[ids].values[i / kWidth]);
    if (id != kPadding) sums.at({id, i % kWidth}) += g.values[dy].values[i];
  }
  g.ExpectFloat32(g.Apply("embedding", {ids, table}, attrs),
                  reference::Embedding(std::vector{g.values[ids], g.values[table]}));
  g.ExpectFloat32(g.Apply("embedding_grad", {ids, dy}, attrs), sums);
  g.ExpectFloat32(g.Apply("add", {addend, g.Apply("embedding_grad", {ids, dy}, attrs)}),
                  Combine(sums, g.values[addend], std::plus<>()));
  EXPECT_THAT(g.CpuOps(), testing::Contains("embedding_grad+add"));
  g.Check();
}

TEST(MixedTypes, PositionsAndSumsOfRows) {
  constexpr int64_t kSample = 101 * 67;
  MixedGraph g;
  const ValueId x = g.Either({3, 101, 67});
  const ValueId table = g.Float32({250, 67});
  Array y = g.values[x];
  Array by_position = Array::Filled({250, 67}, 0);
  Array by_column = Array::Filled({67}, 0);
  for (int64_t i = 0; i < 3 * kSample; ++i) {
    by_position.values[i % kSample] += y.values[i];
    by_column.values[i % 67] += y.values[i];
    y.values[i] += g.values[table].values[i % kSample];
  }
  g.ExpectEither(g.Apply("add_positions", {x, table}), y);
  g.ExpectFloat32(g.Apply("add_positions_grad", {x}, {{"rows", 250}}), by_position);
  g.ExpectFloat32(g.Apply("sum_rows", {g.graph.View(x, {303, 67})}), by_column);
  g.Check();
}

TEST(MixedTypes, AGateKeepsNoActivationForItsGradient) {
  const std::map<std::string, double (*)(double)> activations = {
      {"silu", [](double x) { return x / (1 + std::exp(-x)); }},
      {"gelu", [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }},
      {"gelu_tanh", [](double x) {
         return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
       }}};
  for (const auto& [name, f] : activations) {
    SCOPED_TRACE(name);
    const Shape shape = {name == "silu" ? 131 : 5, 133};
    MixedGraph g;
    const ValueId gate = g.Either(shape);
    const ValueId active = g.Apply(name.c_str(), {gate});
    const ValueId up = g.Either(shape);
    const ValueId dy = g.Either(shape);
    const ValueId y = g.Apply("mul", {active, up});
    const auto gradients = Must(Differentiate(g.graph, y, dy, std::vector{gate, up}));

    const auto times = [&](const Array& a, ValueId b) {
      return Combine(a, g.values[b], std::multiplies<>());
    };
    const Array slopes = reference::Map(
        g.values[gate], [f = f](double x) { return (f(x + 1e-5) - f(x - 1e-5)) / 2e-5; });
    g.ExpectEither(y, times(reference::Map(g.values[gate], f), up));
    g.ExpectEither(*gradients[0], times(times(slopes, up), dy));
    g.ExpectFloat32(*gradients[1], times(reference::Map(g.values[gate], f), dy));
    const Strings ops = g.CpuOps();
    EXPECT_EQ(std::ranges::count(ops, name), 0);
    EXPECT_EQ(std::ranges::count(ops, name + "+mul"), 2);
    EXPECT_EQ(std::ranges::count(ops, "mul+" + name + "_grad"), 1);
    g.Check();
  }
}

}  // namespace
}  // namespace lockstep::test
