#include "core/state/merged_weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <mutex>

#include "core/state/adapters.h"

namespace lockstep {
namespace {

using Lanes = float __attribute__((vector_size(32)));
constexpr int64_t kLanes = sizeof(Lanes) / sizeof(float);
// A panel is as many columns as AVX2's registers can hold the sums of.
constexpr int64_t kPanelVectors = 8;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

// An adapter as the product of two factors, in the layout of the weight that it changes.
struct LowRankChange {
  int64_t rank;
  int64_t columns;
  float scaling;
  std::vector<float> left;   // [rows, rank]
  std::vector<float> right;  // [panels, rank, kPanelWidth], with zeros after the last column.
};

// Calls `put` with the row, the column and the value of each element.
template <typename Put>
absl::Status ForEachElement(const TensorSource& matrix, Put put) {
  const int64_t width = matrix.spec.shape[1];
  return ForEachPiece(Converted(matrix, DType::kF32), [&](Range elements, std::string_view bytes) {
    for (int64_t i = elements.begin; i < elements.end; ++i) {
      float value = 0;
      std::memcpy(&value, bytes.data() + (i - elements.begin) * sizeof(float), sizeof(float));
      put(i / width, i % width, value);
    }
    return absl::OkStatus();
  });
}

// The change is B A, or its transpose for a weight that is [in, out].
absl::StatusOr<LowRankChange> ReadChange(const TensorSource& a, const TensorSource& b,
                                         double scaling, bool is_transposed) {
  const int64_t rank = a.spec.shape[0];
  const int64_t in = a.spec.shape[1];
  const int64_t out = b.spec.shape[0];
  LowRankChange change = {rank, is_transposed ? out : in, static_cast<float>(scaling)};
  change.left.resize((is_transposed ? in : out) * rank);
  change.right.resize(DivideRoundingUp(change.columns, kPanelWidth) * rank * kPanelWidth);
  const auto element = [&](bool is_left, int64_t feature, int64_t k) -> float& {
    if (is_left) return change.left[feature * rank + k];
    return change.right[(feature / kPanelWidth * rank + k) * kPanelWidth + feature % kPanelWidth];
  };
  LS_TRY(
      ForEachElement(a, [&](int64_t k, int64_t i, float x) { element(is_transposed, i, k) = x; }));
  LS_TRY(
      ForEachElement(b, [&](int64_t i, int64_t k, float x) { element(!is_transposed, i, k) = x; }));
  return change;
}

// Adds the change to `values`, which are those `elements` of the weight. A panel stays in the cache
// while all the rows pass it. Every processor adds in the same order, and so gives the same bits.
[[gnu::always_inline]] inline void AddChange(const LowRankChange& change, Range elements,
                                             float* values) {
  const auto& [rank, columns, scaling, left, right] = change;
  for (int64_t column = 0; column < columns; column += kPanelWidth) {
    const float* panel = &right[column * rank];
    for (int64_t row = elements.begin / columns; row * columns < elements.end; ++row) {
      const int64_t start = row * columns + column;
      const int64_t first = std::max(start, elements.begin);
      const int64_t end = std::min({start + kPanelWidth, (row + 1) * columns, elements.end});
      if (first >= end) continue;
      std::array<Lanes, kPanelVectors> sums = {};
      for (int64_t k = 0; k < rank; ++k) {
#pragma GCC unroll 8
        for (int64_t v = 0; v < kPanelVectors; ++v) {
          Lanes factors;
          std::memcpy(&factors, panel + k * kPanelWidth + v * kLanes, sizeof(factors));
          sums[v] += left[row * rank + k] * factors;
        }
      }
      std::array<float, kPanelWidth> added;
#pragma GCC unroll 8
      for (int64_t v = 0; v < kPanelVectors; ++v) {
        const Lanes scaled = sums[v] * scaling;
        std::memcpy(&added[v * kLanes], &scaled, sizeof(scaled));
      }
      float* target = values + (first - elements.begin);
      if (end - first == kPanelWidth) {  // The compiler vectorizes a loop of a known length.
        for (int64_t i = 0; i < kPanelWidth; ++i) target[i] += added[i];
      } else {
        for (int64_t i = 0; i < end - first; ++i) target[i] += added[first - start + i];
      }
    }
  }
}

[[gnu::target("avx2")]] void AddChangeWithAvx2(const LowRankChange& change, Range elements,
                                               float* values) {
  AddChange(change, elements, values);
}

// The merged sources of a model share this.
struct LastChange {
  std::mutex mutex;
  std::string module;
  LowRankChange change;
};

TensorSource MergedSource(const std::string& module, const TensorSource& base,
                          std::function<absl::StatusOr<LowRankChange>()> read_change,
                          std::shared_ptr<LastChange> last) {
  const TensorSource wide = Converted(base, DType::kF32);
  return {wide.spec,
          [module, wide, read_change = std::move(read_change), last = std::move(last)](
              Range elements, std::string& buffer) -> absl::StatusOr<std::string_view> {
            LS_TRY_ASSIGN(const std::string_view bytes, wide.read(elements, buffer));
            if (bytes.data() != buffer.c_str()) buffer = bytes;
            const std::lock_guard lock(last->mutex);
            if (last->module != module) {
              LS_TRY_ASSIGN(last->change, read_change());
              last->module = module;
            }
            auto* values = reinterpret_cast<float*>(buffer.data());
            if (__builtin_cpu_supports("avx2")) {
              AddChangeWithAvx2(last->change, elements, values);
            } else {
              AddChange(last->change, elements, values);
            }
            if (AreAllFinite(buffer, DType::kF32)) return buffer;
            return Invalid("merging the adapter of '", module, "' overflows float32");
          }};
}

}  // namespace

TensorSources MergeAdapters(const Model& model, double scaling, TensorSources weights) {
  const auto is_adapted = [&](const std::string& name) {
    return std::ranges::count(model.adapted, name.substr(0, name.rfind('.'))) > 0;
  };
  for (const auto& [alias, name] : model.aliases) {
    if (is_adapted(alias) || is_adapted(name)) weights[alias] = weights.at(name);
  }
  const auto last = std::make_shared<LastChange>();
  for (const std::string& module : model.adapted) {
    const auto take = [&](std::string_view suffix) {
      return std::move(weights.extract(absl::StrCat(module, suffix)).mapped());
    };
    const auto read_change = [a = take(LoraSpec::kA), b = take(LoraSpec::kB), scaling,
                              is_transposed = IsFanInFanOut(model, module)] {
      return ReadChange(a, b, scaling, is_transposed);
    };
    TensorSource& weight = weights.at(module + ".weight");
    weight = MergedSource(module, weight, read_change, last);
  }
  return weights;
}

}  // namespace lockstep
