#include "core/train/auditor.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/graph/autodiff.h"
#include "core/reduce/ballot.h"
#include "core/reduce/checked_communicator.h"

namespace lockstep {
namespace {

// Rounding can flip a ReLU whose input is near zero, which changes a gradient by more than any
// useful tolerance. So a difference that is not exact counts only if it shows in this many
// micro-batches in a row.
constexpr int kInexactAttempts = 3;

// How far apart two healthy ranks' gradients may always be, as a share of their norm. Ranks that
// are alike differ only in the order of some sums. Others differ in every activation.
double AuditTolerance(Precision precision, bool are_alike) {
  if (precision == Precision::kFp32) return are_alike ? 1e-3 : 2e-2;
  return are_alike ? 2e-2 : 0.1;
}

// Some models magnify rounding far beyond that: in bf16, two healthy gradients of a fresh ResNet-50
// have little in common. So they may also be this many times Auditor::MeasureNoise apart.
constexpr double kNoiseMargin = 2;
// No noise excuses a gradient that has vanished or exploded.
constexpr double kMostNormRatio = 10;

template <typename Digest>
bool AllEqual(std::span<const Digest> digests, uint64_t Digest::* field) {
  return std::ranges::count(digests, digests.front().*field, field) == std::ssize(digests);
}

template <typename T>
uint64_t HashOfValue(const T& value) {
  return HashBytes({reinterpret_cast<const char*>(&value), sizeof(T)});
}

// Is empty if the inputs are whole numbers.
std::span<float> FloatInputs(const Model& model, int64_t samples, char* block) {
  if (model.input_rule.dtype != DType::kF32) return {};
  const BatchLayout layout = BatchLayoutOf(model);
  return {reinterpret_cast<float*>(block + layout.InputOffset(0)),
          (layout.InputOffset(samples) - layout.InputOffset(0)) / sizeof(float)};
}

// Changes the inputs by about as much as the rounding of one product does. A few get a change that
// no rounding can undo.
void Nudge(std::span<float> inputs, Precision precision) {
  const float factor = 1 + (precision == Precision::kFp32 ? 0x1p-18F : 0x1p-7F);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (Derive(0, i) % 16 == 0) inputs[i] *= factor;
  }
}

// Fills a batch with samples that need no file. Whole numbers and targets are 0, which is always
// in range.
void MakeUpSamples(const Model& model, int64_t samples, uint64_t seed, char* block) {
  std::fill_n(block, BatchLayoutOf(model).Bytes(samples), 0);
  const std::span<float> inputs = FloatInputs(model, samples, block);
  for (size_t i = 0; i < inputs.size(); ++i)
    inputs[i] = static_cast<float>(Derive(seed, i) % 256) / 255;
}

absl::Status AuditFault(std::span<const int> outvoted, bool has_majority) {
  const std::string who = NameRanks(outvoted);
  return AsFault(
      fault::kBadCompute,
      absl::DataLossError(
          has_majority
              ? absl::StrCat(who,
                             " computed another gradient than the other ranks, from the same "
                             "weights and samples")
              : absl::StrCat(who,
                             " computed different gradients from the same weights and "
                             "samples, and no majority tells whose device is faulty")),
      outvoted);
}

}  // namespace

Auditor::Auditor(const JobPlan& plan, Replica& replica, const RankContext& rank, const Share& first)
    : plan_(plan),
      replica_(replica),
      stream_(replica.stream()),
      rank_(rank),
      source_{*plan.data(Mode::kTraining), BatchLayoutOf(plan.model()),
              plan.sampler(Mode::kTraining), first},
      samples_(first.MicroBatch(source_.sampler.largest_batch(), 0).size()) {}

absl::StatusOr<std::unique_ptr<Auditor>> Auditor::Create(const JobPlan& plan, Replica& replica,
                                                         const RankContext& rank, bool are_alike,
                                                         BatchRunner* runner,
                                                         GatheredWeights* weights) {
  // A group that makes no steps may be too small for its shares to fit in memory.
  const int size = rank.communicator.size();
  const int ranks = runner != nullptr ? size : std::max(size, plan.ranks());
  std::unique_ptr<Auditor> auditor(
      new Auditor(plan, replica, rank, plan.split(Mode::kTraining).ShareOf(0, ranks)));
  const int64_t samples = auditor->samples_;
  if (runner != nullptr) auditor->program_ = runner->FindProgram(samples);
  if (auditor->program_ == nullptr) {
    LS_TRY_ASSIGN(const Graph graph, plan.BuildGraph(samples, Mode::kTraining, ranks));
    LS_TRY_ASSIGN(auditor->own_program_, Program::Compile(graph, rank.device, rank.timeline));
    auditor->program_ = &auditor->own_program_;
  }
  const size_t bytes = auditor->source_.layout.Bytes(samples);
  LS_TRY_ASSIGN(auditor->pinned_batch_, Region::Pinned(rank.device, bytes));
  LS_TRY_ASSIGN(auditor->batch_, Region::OnDevice(rank.device, bytes));
  LS_TRY(auditor->PrepareBuckets(runner));
  auditor->weights_ = weights;
  if (weights != nullptr) weights->AddPorts(auditor->ports_);
  const TrainSpec& train = plan.job().train;
  auditor->are_alike_ = are_alike;
  if (!are_alike || !(train.reproducible || auditor->program_->repeats_bits())) {
    auditor->tolerance_ = AuditTolerance(train.precision, are_alike);
    LS_TRY(auditor->PrepareSketch());
  }
  return auditor;
}

absl::Status Auditor::PrepareBuckets(BatchRunner* runner) {
  const std::span<const TensorSpec> specs = plan_.layout().buckets();
  ports_.resize(kFirstBucketPort);
  ports_[kStatePort] = &replica_.variables().region();
  ports_[kFrozenPort] = &replica_.frozen();
  ports_[kBatchPort] = &batch_;
  ports_[kChecksumsPort] = &projections_;
  own_buckets_.resize(runner == nullptr ? specs.size() : 0);
  for (int bucket = 0; bucket < std::ssize(specs); ++bucket) {
    if (runner == nullptr) {
      LS_TRY_ASSIGN(own_buckets_[bucket], Region::OnDevice(rank_.device, specs[bucket].bytes()));
    }
    ports_.push_back(runner == nullptr ? &own_buckets_[bucket] : &runner->reducer().sum(bucket));
  }
  for (Region& bucket : own_buckets_) LS_TRY(Zero(stream_, bucket));  // No kernel writes the gaps.
  LS_TRY_ASSIGN(checksums_, Region::Pinned(rank_.device, specs.size() * sizeof(uint64_t)));
  return absl::OkStatus();
}

// Gives each piece of the gradient a row: its projection, and its squared norm.
absl::Status Auditor::PrepareSketch() {
  const Registry& registry = plan_.model().graph.registry();
  LS_TRY_ASSIGN(const SumOps* ops, registry.Find<SumOps>(SumOps::kName));
  const std::span<const TensorSpec> specs = plan_.layout().buckets();
  const int64_t piece = std::min(
      kPieceElements,
      DivideRoundingUp(static_cast<int64_t>(plan_.layout().trained_bytes() / sizeof(float)),
                       std::ssize(Digest().sketch)));
  Graph graph(registry);
  size_t bytes = 0;
  for (int bucket = 1; bucket < std::ssize(specs); ++bucket) {
    const int64_t elements = specs[bucket].elements();
    Ints bounds;
    for (int64_t begin = 0; begin < elements; begin += piece)
      bounds.insert(bounds.end(), {begin, std::min(begin + piece, elements)});
    const ValueId gradient = graph.Input(specs[bucket], Location{kFirstBucketPort + bucket});
    LS_TRY_ASSIGN(const ValueId rows,
                  graph.Apply(ops->project, {gradient},
                              {{"bounds", bounds}, {"signs", true}, {"squares", true}}));
    graph.Store(rows, {kChecksumsPort, bytes});
    bytes += graph.spec(rows).bytes();
  }
  LS_TRY_ASSIGN(project_, Program::Compile(graph, rank_.device));
  LS_TRY_ASSIGN(projections_, Region::OnDevice(rank_.device, bytes));
  return absl::OkStatus();
}

size_t Auditor::workspace_bytes() const {
  return std::max(program_->workspace_bytes(), project_.workspace_bytes());
}

// The first attempt takes the first micro-batch of the last step, filled up if the batch was short.
// Later ones take the samples after it, and give each the target of the next: the gradient of
// samples that the model fits perfectly is nothing but rounding.
absl::Status Auditor::Load(int attempt) {
  const int64_t step = replica_.position().steps;
  GlobalBatch batch = source_.sampler.BatchAt(step);
  const int64_t last_start = source_.dataset.size() - samples_;
  const int64_t start =
      (std::min(batch.positions.begin, last_start) + attempt * samples_) % (last_start + 1);
  batch.positions = {start, start + samples_};
  LS_TRY(pinned_batch_.AwaitIdle());
  char* const block = pinned_batch_.data();
  LS_TRY(source_.Read(step, batch, {0, samples_}, block));
  if (attempt > 0) {
    char* const targets = block + source_.layout.TargetsOffset(samples_);
    char* const end = block + source_.layout.Bytes(samples_);
    std::rotate(targets, targets + (end - targets) / samples_, end);
  }
  return Copy(stream_, batch_, pinned_batch_, batch_.size());
}

// The exchange steps keep this rank's own values, so that one rank's error reaches no other.
absl::StatusOr<Auditor::Digest> Auditor::Compute(const Buffer& workspace) {
  LS_TRY(program_->Run(stream_, workspace, ports_));
  const std::span<const TensorSpec> specs = plan_.layout().buckets();
  LS_TRY(checksums_.BeginUse(stream_));
  for (size_t bucket = 0; bucket < specs.size(); ++bucket) {
    Region& sums = *ports_[kFirstBucketPort + bucket];
    LS_TRY(sums.BeginUse(stream_));
    LS_TRY(stream_.Checksum(sums.data(), specs[bucket].bytes(),
                            checksums_.buffer().as<uint64_t>() + bucket));
    LS_TRY(sums.EndUse(stream_));
  }
  LS_TRY(checksums_.EndUse(stream_));
  LS_TRY(checksums_.AwaitIdle());
  LS_TRY(replica_.Judge());
  Digest digest = {
      .state = HashOfValue(replica_.checksum().expected()),
      .result = HashBytes({checksums_.data(), checksums_.size()}),
      .is_present = 1,
      .masks = program_->draws_own_masks() ? HashBytes(rank_.device.info().processor) : 0,
      .fallbacks = HashBytes(absl::StrJoin(program_->fallbacks(), "\n"))};
  if (tolerance_) LS_TRY(AddSketch(workspace, digest));
  return digest;
}

absl::Status Auditor::AddSketch(const Buffer& workspace, Digest& digest) {
  LS_TRY(project_.Run(stream_, workspace, ports_));
  std::vector<std::array<double, 2>> rows(projections_.size() / (2 * sizeof(double)));
  LS_TRY(Download(stream_, rows.data(), projections_));
  double squares = 0;
  for (size_t row = 0; row < rows.size(); ++row) {
    digest.sketch[row % digest.sketch.size()] += rows[row][0];
    squares += rows[row][1];
  }
  digest.norm = std::sqrt(squares);
  return absl::OkStatus();
}

// This uses the communicator, so that audits go on while the coordinator is away.
absl::StatusOr<std::vector<Auditor::Digest>> Auditor::Gather(const Digest& own) {
  return CheckedCommunicator(rank_.communicator).Gather(own, "an audit's results");
}

// Gives it as a share of the larger norm.
double Auditor::Distance(const Digest& a, const Digest& b) const {
  if (a.result == b.result) return 0;
  if (!tolerance_ || std::isfinite(a.norm) != std::isfinite(b.norm)) return HUGE_VAL;
  if (!std::isfinite(a.norm)) return 0;
  if (std::max(a.norm, b.norm) > kMostNormRatio * std::min(a.norm, b.norm)) return HUGE_VAL;
  double squares = 0;
  for (size_t i = 0; i < a.sketch.size(); ++i) squares += std::pow(a.sketch[i] - b.sketch[i], 2);
  return squares == 0 ? 0 : std::sqrt(squares) / std::max(a.norm, b.norm);
}

// Gives how far rounding alone moves this gradient. Each rank computes it again, and ranks that are
// not alike first nudge the inputs. Where ranks may have drawn different dropout masks, each also
// draws new ones. The least change counts, so a faulty rank cannot excuse itself.
absl::StatusOr<double> Auditor::MeasureNoise(const Buffer& workspace,
                                             std::span<const Digest> digests) {
  LS_TRY(pinned_batch_.AwaitIdle());
  if (!are_alike_ || !AllEqual(digests, &Digest::fallbacks))
    Nudge(FloatInputs(plan_.model(), samples_, pinned_batch_.data()), plan_.job().train.precision);
  if (!AllEqual(digests, &Digest::masks)) ++pinned_batch_.buffer().as<DrawPosition>()->seed;
  LS_TRY(Copy(stream_, batch_, pinned_batch_, batch_.size()));
  LS_TRY_ASSIGN(const Digest own, Compute(workspace));
  LS_TRY_ASSIGN(const std::vector<Digest> again, Gather(own));
  double least = HUGE_VAL;
  for (size_t rank = 0; rank < digests.size(); ++rank)
    least = std::min(least, Distance(digests[rank], again[rank]));
  return std::isfinite(least) ? least : 0;
}

// Gives the ranks that agree with no more than half of the group.
std::vector<int> Auditor::FindOutvoted(std::span<const Digest> digests, double noise) const {
  double limit = std::max(tolerance_.value_or(0), kNoiseMargin * noise);
  if (!AllEqual(digests, &Digest::fallbacks))
    limit = std::max(limit, AuditTolerance(plan_.job().train.precision, /*are_alike=*/false));
  std::vector<int> outvoted;
  for (int rank = 0; rank < std::ssize(digests); ++rank) {
    const int64_t supporters = std::ranges::count_if(
        digests, [&](const Digest& other) { return Distance(digests[rank], other) <= limit; });
    if (2 * supporters <= std::ssize(digests)) outvoted.push_back(rank);
  }
  return outvoted;
}

absl::Status Auditor::Run(const Buffer& workspace) {
  if (weights_ != nullptr) {
    LS_TRY(weights_->Begin(Mode::kTraining));
    LS_TRY(weights_->Finish());
  }
  std::vector<int> suspects;
  for (int attempt = 0; attempt < (tolerance_ ? kInexactAttempts : 1); ++attempt) {
    Digest own = {};
    if (Load(attempt).ok()) {
      LS_TRY_ASSIGN(own, Compute(workspace));
    }
    LS_TRY_ASSIGN(std::vector<Digest> digests, Gather(own));
    // Data that has changed must neither keep a good state from being saved nor let a bad one pass.
    if (std::ranges::count(digests, 0, &Digest::is_present) > 0) {
      LS_TRY(pinned_batch_.AwaitIdle());
      MakeUpSamples(plan_.model(), samples_, attempt, pinned_batch_.data());
      LS_TRY(Copy(stream_, batch_, pinned_batch_, batch_.size()));
      LS_TRY_ASSIGN(own, Compute(workspace));
      LS_TRY_ASSIGN(digests, Gather(own));
    }
    std::vector<std::optional<uint64_t>> states;
    states.reserve(digests.size());
    for (const Digest& digest : digests) states.emplace_back(digest.state);
    LS_TRY(CheckCopiesAgree(states));

    std::vector<int> outvoted = FindOutvoted(digests, /*noise=*/0);
    if (tolerance_ && !outvoted.empty()) {
      LS_TRY_ASSIGN(const double noise, MeasureNoise(workspace, digests));
      outvoted = FindOutvoted(digests, noise);
    }
    if (attempt > 0)
      std::erase_if(outvoted,
                    [&](int rank) { return !std::ranges::binary_search(suspects, rank); });
    if (outvoted.empty()) return absl::OkStatus();
    suspects = std::move(outvoted);
  }
  // A flipped bit in the weights must not be blamed on the device's arithmetic. A rank that finds
  // one never comes to the ballot.
  LS_TRY(replica_.Verify());
  if (weights_ != nullptr) LS_TRY(weights_->Check());
  LS_TRY(Ballot(rank_.communicator).Hold({}).status());
  return AuditFault(suspects, std::ssize(suspects) < rank_.communicator.size());
}

}  // namespace lockstep
