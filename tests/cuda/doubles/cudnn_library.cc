// A double of backends/cuda/ops/cudnn_library.cc, in float64 loops. Like cuDNN, it draws dropout
// masks of its own, and its convolutions differ in their last bit unless they must not.

#include "backends/cuda/ops/cudnn_library.h"

#include <cudnn.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "tests/cuda/doubles/machine.h"
#include "tests/cuda/doubles/numbers.h"
#include "tests/cuda/doubles/range.h"

namespace lockstep::doubles {
namespace {

using cuda::Cudnn;
using cuda::CudnnAttention;
using cuda::CudnnConvolution;
using Addresses = std::vector<const void*>;

constexpr int64_t kWorkspaceBytes = 4096;

void Write(const void* data, int64_t i, bool bf16, double x) {
  Store(const_cast<void*>(data), i, bf16, static_cast<float>(x));
}

class AttentionLoops {
 public:
  using enum CudnnAttention::Operand;

  AttentionLoops(const CudnnAttention& a, Addresses at) : a_(a), at_(std::move(at)) {}

  std::vector<Range> Operands() const {
    std::vector<Range> ranges;
    for (const auto operand : {kQ, kK, kV, kY, kDy, kDq, kDk, kDv}) {
      if (!a_.is_gradient && operand >= kDy) continue;
      const int64_t last = RowAt(operand, a_.samples - 1, a_.heads - 1, a_.length - 1);
      ranges.push_back({at_[operand], static_cast<size_t>(2 * (last + a_.head_dim))});
    }
    const size_t positions = a_.samples * a_.length;
    ranges.push_back({at_[kStatistics], 4 * positions * a_.heads});
    if (a_.dropout > 0) ranges.insert(ranges.end(), {{at_[kSeed], 8}, {at_[kOffset], 8}});
    if (a_.segmented) {
      ranges.insert(ranges.end(),
                    {{at_[kSegmentFirsts], 4 * positions}, {at_[kSegmentLasts], 4 * positions}});
    }
    return ranges;
  }

  void Run() {
    const int64_t group = a_.heads / a_.kv_heads;
    for (sample_ = 0; sample_ < a_.samples; ++sample_) {
      for (int64_t first = 0; first < a_.heads; first += group) {
        std::vector<Row> dk(a_.length, Row(a_.head_dim)), dv = dk;
        for (head_ = first; head_ < first + group; ++head_) {
          for (int64_t query = 0; query < a_.length; ++query)
            a_.is_gradient ? Differentiate(query, dk, dv) : Attend(query);
        }
        head_ = first;
        for (int64_t key = 0; a_.is_gradient && key < a_.length; ++key) {
          WriteRow(kDk, key, dk[key]);
          WriteRow(kDv, key, dv[key]);
        }
      }
    }
  }

 private:
  using Row = std::vector<double>;

  // `head` is a query head, also for keys and values.
  int64_t RowAt(CudnnAttention::Operand operand, int64_t sample, int64_t head, int64_t at) const {
    const int64_t position = sample * a_.length + at;
    if (operand == kY || operand == kDy) return (position * a_.heads + head) * a_.head_dim;
    if (operand == kQ || operand == kDq) return position * a_.q_stride + head * a_.head_dim;
    return position * a_.kv_stride + head / (a_.heads / a_.kv_heads) * a_.head_dim;
  }
  Row ReadRow(CudnnAttention::Operand operand, int64_t at) const {
    Row row(a_.head_dim);
    const int64_t first = RowAt(operand, sample_, head_, at);
    for (int64_t i = 0; i < a_.head_dim; ++i) row[i] = Load(at_[operand], first + i, true);
    return row;
  }
  void WriteRow(CudnnAttention::Operand operand, int64_t at, const Row& row) const {
    const int64_t first = RowAt(operand, sample_, head_, at);
    for (int64_t i = 0; i < a_.head_dim; ++i) Write(at_[operand], first + i, true, row[i]);
  }
  static double Dot(const Row& a, const Row& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }
  static void AddTo(Row& sum, double factor, const Row& row) {
    for (size_t i = 0; i < row.size(); ++i) sum[i] += factor * row[i];
  }
  int64_t QueryIndex(int64_t query) const {
    return (sample_ * a_.heads + head_) * a_.length + query;
  }

  std::vector<int64_t> KeysOf(int64_t query) const {
    std::vector<int64_t> keys;
    for (int64_t key = 0; key < (a_.causal ? query + 1 : a_.length); ++key) {
      const auto end = [&](CudnnAttention::Operand operand) {
        return static_cast<const int32_t*>(at_[operand])[sample_ * a_.length + key];
      };
      if (a_.segmented && (query < end(kSegmentFirsts) || query > end(kSegmentLasts))) continue;
      if (std::abs(query - key) < a_.window) keys.push_back(key);
    }
    return keys;
  }

  double DropoutFactor(int64_t query, int64_t key) const {
    if (a_.dropout == 0) return 1;
    uint64_t bits = *static_cast<const uint64_t*>(at_[kSeed]);
    for (const uint64_t part :
         {*static_cast<const int64_t*>(at_[kOffset]), QueryIndex(query), key, int64_t{0}}) {
      bits = (bits ^ bits >> 31 ^ part) * 0x9e3779b97f4a7c15;
    }
    return static_cast<double>(bits) * 0x1p-64 < a_.dropout ? 0 : 1 / (1.0 - a_.dropout);
  }

  void Attend(int64_t query) const {
    const Row q = ReadRow(kQ, query);
    const std::vector<int64_t> keys = KeysOf(query);
    Row scores(keys.size()), y(a_.head_dim);
    for (size_t i = 0; i < keys.size(); ++i) scores[i] = a_.scale * Dot(q, ReadRow(kK, keys[i]));
    const double peak = std::ranges::max(scores);
    double total = 0;
    for (const double score : scores) total += std::exp(score - peak);
    for (size_t i = 0; i < keys.size(); ++i) {
      AddTo(y, std::exp(scores[i] - peak) / total * DropoutFactor(query, keys[i]),
            ReadRow(kV, keys[i]));
    }
    WriteRow(kY, query, y);
    Write(at_[kStatistics], QueryIndex(query), false, peak + std::log(total));
  }

  void Differentiate(int64_t query, std::vector<Row>& dk, std::vector<Row>& dv) const {
    const Row q = ReadRow(kQ, query), dy = ReadRow(kDy, query);
    const double mean = Dot(dy, ReadRow(kY, query));
    const double statistic = Load(at_[kStatistics], QueryIndex(query), false);
    Row dq(a_.head_dim);
    for (const int64_t key : KeysOf(query)) {
      const Row k = ReadRow(kK, key);
      const double weight = std::exp(a_.scale * Dot(q, k) - statistic);
      const double factor = DropoutFactor(query, key);
      const double slope = a_.scale * weight * (factor * Dot(dy, ReadRow(kV, key)) - mean);
      AddTo(dq, slope, k);
      AddTo(dk[key], slope, q);
      AddTo(dv[key], weight * factor, dy);
    }
    WriteRow(kDq, query, dq);
  }

  CudnnAttention a_;
  Addresses at_;
  int64_t sample_ = 0, head_ = 0;
};

class ConvolutionLoops {
 public:
  using enum CudnnConvolution::Role;
  using Math = CudnnConvolution::Math;

  ConvolutionLoops(const CudnnConvolution& c, Addresses at) : c_(c), at_(std::move(at)) {}

  std::vector<Range> Operands() const {
    std::vector<Range> ranges;
    for (const auto role : {kInput, kFilters, kOutput})
      ranges.push_back({at_[role], Count(role) * (is_bf16() ? 2 : 4)});
    for (const auto role : {kInput, kFilters, kOutput}) {
      ranges[role].CheckOnDevice("a convolution's operand", 32);
      if (role != c_.result && ranges[role].Overlaps(ranges[c_.result]))
        Breach("a convolution's result overlaps an operand");
    }
    return ranges;
  }

  void Run() {
    for (const auto role : {kInput, kFilters, kOutput}) {
      values_[role].resize(Count(role));
      for (size_t i = 0; role != c_.result && i < Count(role); ++i) {
        values_[role][i] =
            Round(Load(at_[role], i, is_bf16()), c_.math == Math::kTf32 ? kTf32Bits : kFp32Bits);
      }
    }
    const auto [images, rows, columns, outputs] = c_.shapes[kOutput];
    const int64_t taps = c_.shapes[kFilters][1] * c_.shapes[kFilters][2];
    for (int64_t pixel = 0; pixel < images * rows * columns; ++pixel) {
      for (int64_t tap = 0; tap < taps; ++tap) AddTap(pixel, tap, taps);
    }
    const double last_bit =
        c_.deterministic ? 0 : std::ldexp(1, is_bf16() ? -kBf16Bits : -kFp32Bits);
    for (size_t i = 0; i < Count(c_.result); ++i)
      Write(at_[c_.result], i, is_bf16(),
            values_[c_.result][i] * (1 + (noise_() % 3 - 1.0) * last_bit));
  }

 private:
  // The noise differs between GPUs and between a process's launches. It is the same in each process
  // that uses one GPU, so a test that runs again gets the same result.
  static std::minstd_rand NoiseOfNextLaunch() {
    static std::atomic<uint64_t> launches = 0;
    const char* given = std::getenv("LOCKSTEP_TEST_SEED");
    std::seed_seq seeds = std::initializer_list<uint64_t>{
        given != nullptr ? std::stoull(given) : 1, static_cast<uint64_t>(CurrentGpu()), launches++};
    return std::minstd_rand(seeds);
  }

  bool is_bf16() const { return c_.math == Math::kBf16; }
  size_t Count(CudnnConvolution::Role role) const {
    const auto [n, h, w, channels] = c_.shapes[role];
    return n * h * w * channels;
  }

  void AddTap(int64_t pixel, int64_t tap, int64_t taps) {
    const auto [images, rows, columns, channels] = c_.shapes[kInput];
    const auto [outputs, tap_rows, tap_columns, group_inputs] = c_.shapes[kFilters];
    const int64_t height = c_.shapes[kOutput][1], width = c_.shapes[kOutput][2];
    const auto under = [&](int axis, int64_t output, int64_t offset) {
      return output * c_.stride[axis] + offset * c_.dilation[axis] - c_.pad_begin[axis];
    };
    const int64_t row = under(0, pixel / width % height, tap / tap_columns);
    const int64_t column = under(1, pixel % width, tap % tap_columns);
    if (row < 0 || row >= rows || column < 0 || column >= columns) return;
    double* const input =
        &values_[kInput][((pixel / width / height * rows + row) * columns + column) * channels];
    for (int64_t output = 0; output < outputs; ++output) {
      double* const x = input + output / (outputs * group_inputs / channels) * group_inputs;
      double* const w = &values_[kFilters][(output * taps + tap) * group_inputs];
      double& y = values_[kOutput][pixel * outputs + output];
      for (int64_t i = 0; i < group_inputs; ++i) {
        if (c_.result == kInput) x[i] += w[i] * y;
        if (c_.result == kFilters) w[i] += x[i] * y;
        if (c_.result == kOutput) y += x[i] * w[i];
      }
    }
  }

  CudnnConvolution c_;
  Addresses at_;
  std::minstd_rand noise_ = NoiseOfNextLaunch();
  std::array<std::vector<double>, 3> values_;
};

template <typename Problem, typename Loops>
class LoopsPlan : public Cudnn::Plan {
 public:
  explicit LoopsPlan(const Problem& problem) : problem_(problem) {}

  std::string engine() const override { return "loops"; }
  int64_t workspace_bytes() const override { return kWorkspaceBytes; }

  absl::Status Run(cudaStream_t stream, std::span<const void* const> addresses,
                   void* workspace) override {
    if (gpu_ != CurrentGpu()) Breach("a cuDNN plan runs on a device that it was not built for");
    const Range scratch = {workspace, kWorkspaceBytes};
    scratch.CheckOnDevice("cuDNN's workspace", 16);
    Loops loops(problem_, {addresses.begin(), addresses.end()});
    for (const Range& operand : loops.Operands()) {
      operand.CheckOnDevice("an operand of cuDNN", 16);
      if (operand.Overlaps(scratch)) Breach("an operand of cuDNN overlaps the workspace");
    }
    Enqueue(stream, [=]() mutable {
      Scribble(workspace, kWorkspaceBytes);
      loops.Run();
      return true;
    });
    return absl::OkStatus();
  }

 private:
  Problem problem_;
  int gpu_ = CurrentGpu();
};

class CudnnDouble : public Cudnn {
 public:
  absl::StatusOr<std::unique_ptr<Plan>> MakePlan(const cuda::CudnnProblem& problem) override {
    if (Setting("no_plans") || NumberSetting("no_plans_on", -1) == CurrentGpu())
      return absl::UnimplementedError("cuDNN: no engine");
    if (const auto* c = std::get_if<CudnnConvolution>(&problem)) {
      if (c->pad_begin != c->pad_end) return absl::UnimplementedError("cuDNN: uneven padding");
      return std::make_unique<LoopsPlan<CudnnConvolution, ConvolutionLoops>>(*c);
    }
    const auto& a = std::get<CudnnAttention>(problem);
    if (a.head_dim % 8 != 0 || (a.is_gradient && a.head_dim > 128) || a.dropout == 1)
      return absl::UnimplementedError("cuDNN: unsupported head size or dropout rate");
    return std::make_unique<LoopsPlan<CudnnAttention, AttentionLoops>>(a);
  }
};

}  // namespace
}  // namespace lockstep::doubles

absl::StatusOr<std::unique_ptr<lockstep::cuda::Cudnn>> lockstep::cuda::Cudnn::Open() {
  return std::make_unique<doubles::CudnnDouble>();
}

extern "C" size_t cudnnGetVersion() { return CUDNN_VERSION; }
