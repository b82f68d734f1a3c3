// The kernel runs each chunk as a Program, so it has no code of any one device.
//
// Rows whose target is ignored are skipped where the host can read the targets without waiting, as
// on the CPU. The other rows are then gathered, and padded to the next size that has a program.

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>

#include "core/base/arithmetic.h"
#include "core/graph/program.h"
#include "core/model/loss_totals.h"
#include "ops/head_chunk.h"

namespace lockstep {
namespace {

// Gathered rows are padded by at most about this share of a chunk.
constexpr int64_t kSizesOfChunk = 8;

class ChunkedHeadKernel : public Kernel {
 public:
  ChunkedHeadKernel(const KernelSetup& setup, int64_t chunk, bool adds)
      : outputs_(setup.outputs),
        adds_(adds),
        has_bias_(setup.attrs.GetBool("has_bias")),
        skips_(setup.device.info().runs_inline && setup.device.info().has_host_memory),
        ignored_(static_cast<int32_t>(setup.attrs.GetInt("ignore_index"))),
        rows_(setup.inputs[HeadInput::kFeatures].shape[0]),
        chunk_(chunk),
        feature_bytes_(setup.inputs[HeadInput::kFeatures].bytes() / rows_),
        gradient_bytes_(outputs_[HeadOutput::kFeaturesGradient].bytes() / rows_) {
    if (!skips_) return;
    kept_.reserve(rows_);
    targets_at_ = AlignUp(chunk_ * feature_bytes_);
    gradient_at_ = targets_at_ + AlignUp(chunk_ * sizeof(int32_t));
    workspace_at_ = gradient_at_ + AlignUp(chunk_ * gradient_bytes_);
  }

  absl::Status Prepare(const KernelSetup& setup, const HeadChunker& chunker) {
    programs_.try_emplace({Adds(/*is_first=*/true), (rows_ - 1) % chunk_ + 1});
    if (rows_ > chunk_) programs_.try_emplace({Adds(/*is_first=*/false), chunk_});
    const int64_t step = DivideRoundingUp(chunk_, kSizesOfChunk * 32) * 32;
    for (int64_t rows = step; skips_ && rows < chunk_ + step; rows += step)
      programs_.try_emplace({Adds(/*is_first=*/true), std::min(rows, chunk_)});
    for (auto& [key, program] : programs_) {
      LS_TRY_ASSIGN(const Graph graph, chunker.BuildChunk(key.second, key.first));
      LS_TRY_ASSIGN(program, Program::Compile(graph, setup.device));
      workspace_bytes_ = std::max(workspace_bytes_, program.workspace_bytes());
    }
    LS_TRY_ASSIGN(samples_, setup.device.AllocatePinned(sizeof(double)));
    *samples_.as<double>() = static_cast<double>(setup.inputs[HeadInput::kTargets].shape[0]);
    return absl::OkStatus();
  }

  size_t scratch_bytes() const override { return workspace_at_ + workspace_bytes_; }

  std::vector<std::string> fallbacks() const override {
    return programs_.rbegin()->second.fallbacks();
  }

  absl::Status Run(const KernelArgs& args) override {
    kept_.clear();
    for (int64_t row = 0; skips_ && row < rows_; ++row) {
      if (args.in<int32_t>(HeadInput::kTargets)[row] != ignored_) kept_.push_back(row);
    }
    const int64_t rows = skips_ ? std::ssize(kept_) : rows_;
    LS_TRY(StartSums(args, rows));
    // The last chunk runs first, so that only the first to run can be short.
    for (int64_t end = rows; end > 0;) {
      const Range chunk = {(end - 1) / chunk_ * chunk_, end};
      LS_TRY(RunChunk(args, chunk, Adds(/*is_first=*/end == rows)));
      end = chunk.begin;
    }
    static_assert(offsetof(LossTotals, samples) == 0);
    return args.stream.Copy(args.outputs[HeadOutput::kTotals], samples_.data(), sizeof(double));
  }

 private:
  static char* Advance(void* start, size_t bytes) { return static_cast<char*>(start) + bytes; }

  bool Adds(bool is_first) const {
    return outputs_[HeadOutput::kWeightGradient].elements() > 0 && (adds_ || !is_first);
  }

  // Sets all that no chunk will overwrite.
  absl::Status StartSums(const KernelArgs& args, int64_t rows) const {
    const auto zero = [&](int output) {
      const size_t bytes = outputs_[output].bytes();
      return bytes > 0 ? args.stream.Zero(args.outputs[output], bytes) : absl::OkStatus();
    };
    for (const int output : {HeadOutput::kTotals, HeadOutput::kBiasGradient, HeadOutput::kTallies})
      LS_TRY(zero(output));
    if (rows < rows_) LS_TRY(zero(HeadOutput::kFeaturesGradient));
    if (!adds_) return rows == 0 ? zero(HeadOutput::kWeightGradient) : absl::OkStatus();
    void* const sum = args.outputs[HeadOutput::kWeightGradient];
    if (sum == args.inputs.back()) return absl::OkStatus();
    return args.stream.Copy(sum, args.inputs.back(), outputs_[HeadOutput::kWeightGradient].bytes());
  }

  // `chunk` counts only the rows that are not skipped.
  absl::Status RunChunk(const KernelArgs& args, Range chunk, bool adds) {
    std::array<void*, PortOfOutput(HeadOutput::kCount)> ports{};
    std::copy_n(args.inputs.begin(), has_bias_ ? HeadInput::kCount : HeadInput::kBias,
                ports.begin());
    std::ranges::copy(args.outputs, ports.begin() + HeadInput::kCount);
    void*& features = ports[HeadInput::kFeatures];
    void*& targets = ports[HeadInput::kTargets];
    void*& gradient = ports[PortOfOutput(HeadOutput::kFeaturesGradient)];
    auto& [key, program] = *programs_.lower_bound({adds, chunk.size()});
    void* const workspace = Advance(args.scratch, workspace_at_);
    if (!skips_) {
      features = Advance(features, chunk.begin * feature_bytes_);
      targets = Advance(targets, chunk.begin * sizeof(int32_t));
      gradient = Advance(gradient, chunk.begin * gradient_bytes_);
      return program.RunAt(args.stream, workspace, ports);
    }
    const std::span<const int64_t> rows = std::span(kept_).subspan(chunk.begin, chunk.size());
    features = args.scratch;
    targets = Advance(args.scratch, targets_at_);
    gradient = Advance(args.scratch, gradient_at_);
    Gather(args, rows, key.second, static_cast<char*>(features), static_cast<int32_t*>(targets));
    LS_TRY(program.RunAt(args.stream, workspace, ports));
    for (size_t i = 0; i < rows.size(); ++i) {
      std::copy_n(Advance(gradient, i * gradient_bytes_), gradient_bytes_,
                  Advance(args.outputs[HeadOutput::kFeaturesGradient], rows[i] * gradient_bytes_));
    }
    return absl::OkStatus();
  }

  // Pads the rows to `padded` with zeros, whose targets are ignored.
  void Gather(const KernelArgs& args, std::span<const int64_t> rows, int64_t padded, char* features,
              int32_t* targets) const {
    for (const int64_t row : rows) {
      features = std::copy_n(Advance(args.inputs[HeadInput::kFeatures], row * feature_bytes_),
                             feature_bytes_, features);
      *targets++ = args.in<int32_t>(HeadInput::kTargets)[row];
    }
    std::fill_n(features, (padded - rows.size()) * feature_bytes_, 0);
    std::fill_n(targets, padded - rows.size(), ignored_);
  }

  Specs outputs_;
  bool adds_;
  bool has_bias_;
  bool skips_;
  int32_t ignored_;
  int64_t rows_;
  int64_t chunk_;  // The most rows in a chunk.
  // These two are the sizes of one row.
  size_t feature_bytes_;
  size_t gradient_bytes_;
  // Offsets into the scratch memory, which starts with the gathered features.
  size_t targets_at_ = 0;
  size_t gradient_at_ = 0;
  size_t workspace_at_ = 0;
  size_t workspace_bytes_ = 0;
  std::map<std::pair<bool, int64_t>, Program> programs_;  // By Adds, and by their rows.
  std::vector<int64_t> kept_;                             // The rows that are not skipped.
  Buffer samples_;  // LossTotals::samples, which the chunks cannot count.
};

}  // namespace

KernelOrError PrepareChunkedHead(const KernelSetup& setup, bool adds) {
  const HeadChunker chunker = {*setup.registry, setup.inputs, setup.outputs, setup.attrs};
  auto kernel = std::make_unique<ChunkedHeadKernel>(setup, chunker.ChunkRows(), adds);
  LS_TRY(kernel->Prepare(setup, chunker));
  return kernel;
}

}  // namespace lockstep
