// All of a text's new tokens but the last go through the model in *chunks*, whose programs only
// extend the caches. The last goes alone, so the head is computed for no other.
//
// A chunk is padded to one of a few lengths. The padding's keys and values land after the text's,
// where no real position sees them, and the next chunk overwrites them.

#include "core/infer/generator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

namespace lockstep {
namespace {

constexpr int64_t kLongestChunk = 128;
constexpr int64_t kChunkStep = 16;
constexpr int64_t kLeastCapacity = 256;

constexpr int kScoresPort = kBatchPort + 1;
constexpr int kFirstCachePort = kFrozenPort + 1;

// A chunk's ids and positions, after a DrawPosition that stays zero.
constexpr size_t kFirstId = BatchLayout::kInputsOffset / sizeof(int32_t);
constexpr size_t kFirstPosition = kFirstId + kLongestChunk;
using ChunkWords = std::array<int32_t, kFirstPosition + kLongestChunk>;

int64_t PowerOfTwoFrom(int64_t least) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(least));
}

int64_t PaddedLength(int64_t length) {
  return std::min(PowerOfTwoFrom(length), DivideRoundingUp(length, kChunkStep) * kChunkStep);
}

// Has the host's processor hand the kernels to its threads in the way that suits short ones.
void MarkAsBrief(Graph& graph) {
  for (Node& node : graph.TakeLiveNodes()) {
    node.attrs.Set("is_brief", true);
    graph.Append(std::move(node));
  }
}

absl::Status NotALanguageModel() {
  return Invalid(
      "this command needs a language model, which takes ids [N, L] and gives scores [N, L, ids]; "
      "for other models use predict");
}

}  // namespace

absl::Status Generator::CheckTakesIds(const ModelSpec& spec) {
  const bool takes_ids = spec.config.Has("vocab_size") ||
                         std::ranges::count(spec.layers, "embedding", &LayerSpec::type) > 0;
  return takes_ids ? absl::OkStatus() : NotALanguageModel();
}

absl::StatusOr<std::unique_ptr<Generator>> Generator::Create(const Registry& registry,
                                                             const Job& job,
                                                             const Options& options) {
  LS_TRY_ASSIGN(const GenerationPass* pass, registry.Find<GenerationPass>(GenerationPass::kName));
  LS_TRY_ASSIGN(
      std::shared_ptr<LoadedModel> loaded,
      LoadedModel::Create(registry, job, {options.device, options.threads, {1}, pass->widens}));
  const Model& model = loaded->model();
  const Shape& output = model.layers.back().output;
  if (model.input_rule.dtype != DType::kI32 || output.size() != 2 || output[0] != 1)
    return NotALanguageModel();

  std::unique_ptr<Generator> self(new Generator(loaded, *pass));
  self->max_positions_ =
      model.max_positions.value_or(std::numeric_limits<int32_t>::max() - kChunkStep);
  const absl::StatusOr<Model> longer =
      loaded->Build({1, std::min<int64_t>(2, self->max_positions_)});
  self->caching_ = longer.ok() ? pass->check(model, *longer) : longer.status();
  self->scores_.resize(output[1]);
  LS_TRY_ASSIGN(self->batch_, Region::OnDevice(loaded->device(), sizeof(ChunkWords)));
  LS_TRY_ASSIGN(self->output_, Region::OnDevice(loaded->device(), output[1] * sizeof(float)));
  return self;
}

size_t Generator::cache_bytes() const {
  size_t bytes = 0;
  for (const Region& cache : caches_) bytes += cache.size();
  return bytes;
}

// The capacity is part of the programs' shapes. Each cache grows when the next one is prepared.
void Generator::Reserve(int64_t positions) {
  if (positions + kChunkStep <= capacity_) return;
  capacity_ = std::min(PowerOfTwoFrom(std::max(positions + kChunkStep, kLeastCapacity)),
                       max_positions_ + kChunkStep);
  loaded_->Drain();
  programs_.clear();
}

absl::Status Generator::GrowCache(size_t index, size_t bytes) {
  caches_.resize(std::max(caches_.size(), index + 1));
  Region& cache = caches_[index];
  if (cache.size() >= bytes) return absl::OkStatus();
  LS_TRY_ASSIGN(Region larger,
                At("the key-value cache", Region::OnDevice(loaded_->device(), bytes)));
  if (cache.size() > 0) LS_TRY(Copy(loaded_->stream(), larger, cache, cache.size()));
  LS_TRY(loaded_->stream().Synchronize());
  cache = std::move(larger);
  return absl::OkStatus();
}

absl::Status Generator::Prepare(int64_t length) {
  LS_TRY_ASSIGN(Model model, loaded_->Build({1, length}));
  LS_TRY(pass_.check(loaded_->model(), model));
  LS_TRY_ASSIGN(const GenerationPass::Additions added, pass_.add_caches(model, capacity_));
  Graph& graph = model.graph;
  for (const ValueId input : {added.positions, added.start})
    graph.Bind(input, {kBatchPort, kFirstPosition * sizeof(int32_t)});
  for (size_t i = 0; i < added.caches.size(); ++i) {
    const auto [before, after] = added.caches[i];
    const Location place = {kFirstCachePort + static_cast<int>(i)};
    graph.Bind(before, place);
    graph.Store(after, place);
    LS_TRY(GrowCache(i, graph.spec(before).bytes()));
  }
  if (length == 1) graph.Store(model.output, {kScoresPort});
  if (loaded_->device().info().runs_inline) MarkAsBrief(graph);
  LS_TRY_ASSIGN(Program program, loaded_->Compile(model));
  if (program.workspace_bytes() > workspace_.size()) {
    LS_TRY(loaded_->stream().Synchronize());
    LS_TRY_ASSIGN(workspace_, loaded_->device().Allocate(program.workspace_bytes()));
  }
  programs_[length] = std::move(program);
  return absl::OkStatus();
}

absl::Status Generator::Extend(std::span<const int32_t> chunk) {
  const int64_t length = std::min(PaddedLength(std::ssize(chunk)), max_positions_);
  if (!programs_.contains(length)) LS_TRY(Prepare(length));
  ChunkWords words = {};
  for (int64_t i = 0; i < length; ++i) {
    // The padding repeats the last token and its position, since a table may have no later one.
    const size_t real = std::min<size_t>(i, chunk.size() - 1);
    words[kFirstId + i] = chunk[real];
    words[kFirstPosition + i] = static_cast<int32_t>(held_.size() + real);
  }
  LS_TRY(Upload(loaded_->stream(), batch_, words.data()));
  std::vector<Region*> ports(kFirstCachePort);
  ports[kFrozenPort] = &loaded_->weights();
  ports[kBatchPort] = &batch_;
  ports[kScoresPort] = &output_;
  for (Region& cache : caches_) ports.push_back(&cache);
  LS_TRY(programs_[length].Run(loaded_->stream(), workspace_, ports));
  held_.insert(held_.end(), chunk.begin(), chunk.end());
  computed_ += std::ssize(chunk);
  return absl::OkStatus();
}

absl::StatusOr<std::span<const float>> Generator::Next(std::span<const int32_t> text,
                                                       absl::FunctionRef<bool()> gives_up) {
  CHECK(!text.empty());
  if (std::ssize(text) > max_positions_) {
    return Invalid("the text has ", text.size(), " tokens, and the model takes ", max_positions_);
  }
  if (!caching_.ok()) {
    LS_TRY_ASSIGN(const Predictor::Output all, predictor_.Run({1, std::ssize(text)}, text.data()));
    computed_ += std::ssize(text);
    std::ranges::copy(std::span(all.values).last(scores_.size()), scores_.begin());
    return scores_;
  }
  const std::span<const int32_t> before_last = text.first(text.size() - 1);
  held_.erase(std::ranges::mismatch(held_, before_last).in1, held_.end());
  LS_TRY(loaded_->CheckIds(text.subspan(held_.size())));
  Reserve(std::ssize(text));
  while (held_.size() < before_last.size()) {
    if (gives_up()) return absl::CancelledError();
    const std::span<const int32_t> rest = before_last.subspan(held_.size());
    LS_TRY(Extend(rest.first(std::min(std::ssize(rest), kLongestChunk))));
  }
  LS_TRY(Extend(text.last(1)));
  LS_TRY(Download(loaded_->stream(), scores_.data(), output_));
  LS_TRY(CheckOutputIsFinite(scores_));
  return scores_;
}

}  // namespace lockstep
