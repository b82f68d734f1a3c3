#include "core/train/gathered_weights.h"

#include <algorithm>
#include <numeric>

#include "core/base/fault.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/graph/autodiff.h"

namespace lockstep {
namespace {

// The rows of checksums.
constexpr int kAsFilled = 0;
constexpr int kAsUsed = 1;

// Gives the variable's elements that lie in a slice of the arrays.
Range ElementsIn(const Model& model, const StateLayout& layout, int variable, Range slice) {
  constexpr auto kSize = static_cast<int64_t>(sizeof(float));
  const int64_t start = layout.InArray(variable).begin;
  return Range{0, model.variables[variable].spec.elements()}.Within(
      {(slice.begin - start) / kSize, (slice.end - start) / kSize});
}

Location CopyOfElement(const StateLayout& layout, int variable, int64_t element) {
  const auto& [place, dtype] = layout.GatheredCopy(variable);
  return {place.port, place.offset + element * SizeOf(dtype)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<GatheredWeights>> GatheredWeights::Create(
    const Model& model, Replica& replica, const RankContext& rank, bool trains, bool overlaps) {
  std::unique_ptr<GatheredWeights> weights(new GatheredWeights(replica, rank.communicator));
  const std::span<const size_t> sizes = replica.layout().gathered_bytes();
  const size_t bytes = std::reduce(sizes.begin(), sizes.end());
  LS_TRY_ASSIGN(const Buffer memory,
                trains ? rank.communicator.Allocate(bytes) : rank.device.Allocate(bytes));
  weights->buckets_.resize(sizes.size());
  size_t offset = 0;
  for (int bucket = 0; bucket < std::ssize(sizes); offset += sizes[bucket++]) {
    Region& region = weights->buckets_[bucket].region;
    LS_TRY_ASSIGN(region, Region::Over(rank.device, memory.Slice(offset, sizes[bucket])));
    if (!trains && sizes[bucket] > 0)
      LS_TRY(Zero(replica.stream(), region));  // The gaps are never written.
    weights->PlanBucket(model, bucket);
  }
  weights->AddPorts(weights->ports_);
  weights->ports_[kShardsPort] = &weights->set_.region();
  size_t workspace_bytes = 0;
  for (int array = 0; array <= replica.layout().result_array(); ++array) {
    LS_TRY(weights->PrepareFilling(model, rank, array));
    workspace_bytes = std::max(workspace_bytes, weights->fillings_.back().casts.workspace_bytes());
  }
  LS_TRY_ASSIGN(weights->workspace_, rank.device.Allocate(workspace_bytes));
  LS_TRY_ASSIGN(
      weights->checksums_,
      Region::Pinned(rank.device, (2 * weights->own_count_ + sizes.size()) * sizeof(uint64_t)));
  std::ranges::fill(std::span(weights->checksums_.data(), weights->checksums_.size()), 0);
  weights->findings_.resize(2 * rank.communicator.size() + 1);
  weights->gathers_.emplace(
      static_cast<int>(sizes.size()), overlaps,
      [self = weights.get()](int task) { return self->Gather(self->BucketOfTask(task)); });
  return weights;
}

GatheredWeights::~GatheredWeights() {
  if (is_gathering_) communicator_.Abort(absl::CancelledError("the step was abandoned"));
  gathers_.reset();
  stream_.Synchronize().IgnoreError();  // Queued work may still use the copies.
}

// Gives the bytes of the bucket's copies that come from the shard.
Range GatheredWeights::BytesOf(const Model& model, int bucket, int shard) const {
  const Range slice = set_.map().SliceInArray(bucket, shard);
  std::optional<Range> bytes;
  for (const int variable : layout_.trained()) {
    const Range elements = ElementsIn(model, layout_, variable, slice);
    if (elements.size() == 0) continue;
    const auto offset_of = [&](int64_t element) {
      return static_cast<int64_t>(CopyOfElement(layout_, variable, element).offset);
    };
    bytes = Range{bytes ? bytes->begin : offset_of(elements.begin), offset_of(elements.end)};
  }
  return bytes.value_or(Range());
}

void GatheredWeights::PlanBucket(const Model& model, int bucket) {
  Bucket& planned = buckets_[bucket];
  const ShardOwners& owners = replica_.shards()->owners();
  std::vector<size_t> sent(communicator_.size());
  for (int shard = 0; shard < std::ssize(owners); ++shard) {
    const Range bytes = BytesOf(model, bucket, shard);
    if (bytes.size() == 0) continue;
    const int sender = owners[shard].front();
    if (sent[sender] == planned.passes.size()) planned.passes.emplace_back(communicator_.size());
    planned.passes[sent[sender]++][sender] = bytes;
    if (std::ranges::count(set_.shards(), shard) > 0) planned.own.push_back(bytes);
  }
  own_count_ += planned.own.size();
}

absl::Status GatheredWeights::PrepareFilling(const Model& model, const RankContext& rank,
                                             int array) {
  const Registry& registry = model.graph.registry();
  LS_TRY_ASSIGN(const SumOps* ops, registry.Find<SumOps>(SumOps::kName));
  Filling& filling = fillings_.emplace_back();
  Graph graph(registry);
  for (const int variable : layout_.trained()) {
    const size_t start = layout_.ArrayOffset(array) + layout_.InArray(variable).begin;
    for (const ShardMap::Extent& part :
         set_.map().Cut(start, model.variables[variable].spec.bytes())) {
      if (std::ranges::count(set_.shards(), part.shard) == 0) continue;
      const Location target = CopyOfElement(
          layout_, variable, static_cast<int64_t>((part.in_arena - start) / sizeof(float)));
      if (layout_.GatheredCopy(variable).dtype == DType::kF32) {
        filling.copies.push_back({target, set_.DataOf(part.shard) + part.in_shard, part.bytes});
        continue;
      }
      const ValueId exact =
          graph.Input({DType::kF32, {static_cast<int64_t>(part.bytes / sizeof(float))}},
                      Location{kShardsPort, set_.OffsetOf(part.shard) + part.in_shard});
      LS_TRY_ASSIGN(const ValueId rounded, graph.Apply(ops->cast, {exact}));
      graph.Store(rounded, target);
    }
  }
  LS_TRY_ASSIGN(filling.casts, Program::Compile(graph, rank.device, rank.timeline));
  return absl::OkStatus();
}

BucketSlices GatheredWeights::GradientSlices() const {
  constexpr auto kSize = static_cast<int64_t>(sizeof(float));
  const ShardOwners& owners = replica_.shards()->owners();
  BucketSlices all;
  for (int bucket = 1; bucket < std::ssize(buckets_); ++bucket) {
    std::vector<TwinnedSlice>& slices = all[bucket];
    for (int rank = 0; rank < communicator_.size(); ++rank) slices.push_back({{}, rank});
    for (int shard = 0; shard < std::ssize(owners); ++shard) {
      const Range bytes = set_.map().SliceInBucket(bucket, shard);
      slices[owners[shard].front()] = {{bytes.begin / kSize, bytes.end / kSize},
                                       owners[shard].back()};
    }
  }
  return all;
}

void GatheredWeights::AddPorts(std::vector<Region*>& ports) {
  ports.resize(layout_.GatheredPort(0));
  for (Bucket& bucket : buckets_) ports.push_back(&bucket.region);
}

absl::Status GatheredWeights::Begin(Mode mode) {
  const RunPosition& position = replica_.position();
  const std::pair wanted(mode == Mode::kTraining ? 0 : layout_.result_array(),
                         position.steps - position.skipped);
  if (std::exchange(gathered_, wanted) == wanted) return absl::OkStatus();
  is_gathering_ = true;
  LS_TRY(Fill(fillings_[wanted.first]));
  LS_TRY(QueueChecksums(kAsFilled));
  for (int task = 0; task < std::ssize(buckets_); ++task) gathers_->Release(task);
  return gathers_->has_thread() ? absl::OkStatus() : Finish();
}

absl::Status GatheredWeights::Fill(Filling& filling) {
  LS_TRY(filling.casts.Run(stream_, workspace_, ports_));
  for (const auto& [target, source, bytes] : filling.copies) {
    const std::array regions = {&set_.region(), ports_[target.port]};
    for (Region* region : regions) LS_TRY(region->BeginUse(stream_));
    LS_TRY(stream_.Copy(ports_[target.port]->data() + target.offset, source, bytes));
    for (Region* region : regions) LS_TRY(region->EndUse(stream_));
  }
  return absl::OkStatus();
}

// It goes in the order of the gathers, so that the first need not wait for the others' checksums.
absl::Status GatheredWeights::QueueChecksums(int row) {
  uint64_t* own = checksums_.buffer().as<uint64_t>() + row * own_count_;
  uint64_t* whole = checksums_.buffer().as<uint64_t>() + 2 * own_count_;
  LS_TRY(checksums_.BeginUse(stream_));
  for (int task = 0; task < std::ssize(buckets_); ++task) {
    Bucket& bucket = buckets_[BucketOfTask(task)];
    if (bucket.passes.empty()) continue;
    LS_TRY(bucket.region.BeginUse(stream_));
    for (const Range& bytes : bucket.own)
      LS_TRY(stream_.Checksum(bucket.region.data() + bytes.begin, bytes.size(), own++));
    if (row == kAsUsed)
      LS_TRY(stream_.Checksum(bucket.region.data(), bucket.region.size(), whole++));
    LS_TRY(bucket.region.EndUse(stream_));
  }
  return checksums_.EndUse(stream_);
}

absl::Status GatheredWeights::Gather(int bucket) {
  Region& region = buckets_[bucket].region;
  LS_TRY(region.AwaitIdle());
  if (communicator_.size() == 1) return absl::OkStatus();
  for (const std::vector<Range>& slices : buckets_[bucket].passes)
    LS_TRY(communicator_.AllGatherSlices(region.data(), slices));
  return absl::OkStatus();
}

absl::Status GatheredWeights::Await(int port) {
  const int bucket = port - layout_.GatheredPort(0);
  if (!is_gathering_ || bucket < 0) return absl::OkStatus();
  return gathers_->AwaitFirst(static_cast<int>(buckets_.size()) - bucket);
}

absl::Status GatheredWeights::Finish() {
  if (!is_gathering_) return absl::OkStatus();
  LS_TRY(gathers_->Finish());
  is_gathering_ = false;
  return absl::OkStatus();
}

// A copy that differs between the ranks spoils nothing that lasts, so the step can be made again.
// If all have the same, and an owner had put something else there, the shard's owners differ. All
// ranks give that fault, so that the one whose memory is damaged looks there.
absl::Status GatheredWeights::Check() {
  LS_TRY(QueueChecksums(kAsUsed));
  LS_TRY(checksums_.AwaitIdle());
  const std::string_view all(checksums_.data(), checksums_.size());
  const size_t row_bytes = own_count_ * sizeof(uint64_t);
  const int self = communicator_.rank();
  const int size = communicator_.size();
  std::ranges::fill(findings_, 0);
  const std::span<uint64_t> hashes = std::span(findings_).first(size);
  const std::span<uint64_t> objections = std::span(findings_).subspan(size, size);
  hashes[self] = HashBytes(all.substr(2 * row_bytes));
  objections[self] = all.substr(0, row_bytes) == all.substr(row_bytes, row_bytes) ? 0 : 1;
  LS_TRY(checked_.SumExactly(findings_, "the checksums of the gathered weights"));
  if (std::ranges::count(hashes, hashes[self]) < size) {
    const std::vector<std::optional<uint64_t>> copies(hashes.begin(), hashes.end());
    const std::vector<int> ranks = FaultRanksOf(CheckCopiesAgree(copies));
    return AsFault(
        fault::kBadReduction,
        absl::DataLossError("the gathered weights came out wrong on " + NameRanks(ranks)), ranks);
  }
  const auto objector = std::ranges::find(objections, 1);
  if (objector == objections.end()) return absl::OkStatus();
  const int rank = static_cast<int>(objector - objections.begin());
  return AsFault(fault::kReplicaMismatch,
                 absl::DataLossError(
                     absl::StrCat("the gathered weights differ from the shards of rank ", rank)),
                 std::array{rank});
}

}  // namespace lockstep
