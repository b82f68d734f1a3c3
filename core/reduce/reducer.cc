#include "core/reduce/reducer.h"

#include <array>
#include <bit>

#include "core/base/arithmetic.h"
#include "core/graph/autodiff.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Reducer>> Reducer::Create(const Registry& registry,
                                                         const RankContext& rank, Stream& stream,
                                                         std::span<const TensorSpec> buckets,
                                                         std::span<const BucketTensor> tensors,
                                                         const ReducerOptions& options) {
  std::unique_ptr<Reducer> reducer(new Reducer(rank.communicator, stream));
  for (const int64_t size : options.batch_sizes) {
    CHECK_LE(reducer->plans_.try_emplace(size, options.share, size).first->second.slots(),
             options.slots);
  }
  if (options.share.reproducible && options.share.ranks > 1) {
    LS_TRY_ASSIGN(reducer->tree_, TreeExchange::Create(registry, rank, buckets, options.share,
                                                       options.batch_sizes));
  }
  LS_TRY(reducer->AllocateSlots(rank.device, buckets, options.slots));
  if (options.slots > 1) LS_TRY(reducer->PrepareMerging(registry, rank));
  SumCheckOptions check = {options.verifies, 1, options.share.ranks - 1, options.slices};
  if (reducer->tree_) {
    check.most_parts = reducer->tree_->most_parts();
    check.depth = std::bit_width<uint64_t>(
        DivideRoundingUp(*options.batch_sizes.rbegin(), options.share.micro_batch_size) - 1);
  }
  LS_TRY_ASSIGN(reducer->check_, SumCheck::Create(registry, rank, stream, buckets, tensors, check));
  reducer->slices_ = options.slices;
  reducer->reductions_.emplace(reducer->num_buckets(), options.overlaps,
                               [self = reducer.get()](int bucket) { return self->Reduce(bucket); });
  return reducer;
}

// Slots that are sent to other ranks are allocated by the communicator.
absl::Status Reducer::AllocateSlots(Device& device, std::span<const TensorSpec> buckets,
                                    int slots) {
  const auto bytes_of = [&](const TensorSpec& spec) {
    return TreeExchange::PaddedBytes(spec, tree_ ? communicator_.size() : 1);
  };
  size_t bytes = 0;
  for (const TensorSpec& spec : buckets) {
    buckets_.push_back({.spec = spec});
    bytes += bytes_of(spec);
  }
  for (int slot = 0; slot < slots; ++slot) {
    const bool is_sent = slot < (tree_ ? tree_->most_parts() : 1);
    LS_TRY_ASSIGN(const Buffer arena,
                  is_sent ? communicator_.Allocate(bytes) : device.Allocate(bytes));
    size_t offset = 0;
    for (Bucket& bucket : buckets_) {
      LS_TRY_ASSIGN(Region region,
                    Region::Over(device, arena.Slice(offset, bytes_of(bucket.spec))));
      LS_TRY(Zero(stream_, region));  // The gaps between tensors are never written.
      offset += region.size();
      bucket.slots.push_back(std::move(region));
    }
  }
  return absl::OkStatus();
}

absl::Status Reducer::PrepareMerging(const Registry& registry, const RankContext& rank) {
  LS_TRY_ASSIGN(const SumOps* ops, registry.Find<SumOps>(SumOps::kName));
  size_t workspace_bytes = 0;
  for (Bucket& bucket : buckets_) {
    Graph graph(registry);
    LS_TRY_ASSIGN(const ValueId sum,
                  graph.Apply(ops->add, {graph.Input(bucket.spec, Location{0}),
                                         graph.Input(bucket.spec, Location{1})}));
    graph.Store(sum, {0});
    LS_TRY_ASSIGN(bucket.add, Program::Compile(graph, rank.device, rank.timeline));
    workspace_bytes = std::max(workspace_bytes, bucket.add.workspace_bytes());
  }
  LS_TRY_ASSIGN(workspace_, rank.device.Allocate(workspace_bytes));
  return absl::OkStatus();
}

Reducer::~Reducer() {
  if (in_reduction_) communicator_.Abort(absl::CancelledError("the step was abandoned"));
  reductions_.reset();
  stream_.Synchronize().IgnoreError();  // Queued work may still use the slots.
}

absl::Status Reducer::Begin(int64_t batch_size) {
  CHECK(!in_reduction_);
  in_reduction_ = true;
  batch_size_ = batch_size;
  if (plans_.at(batch_size).micro_batches() > 0) return absl::OkStatus();
  for (int bucket = 0; bucket < num_buckets(); ++bucket) {
    LS_TRY(Zero(stream_, sum(bucket)));
    reductions_->Release(bucket);
  }
  return absl::OkStatus();
}

Region& Reducer::Target(int bucket, int64_t micro_batch) {
  return buckets_[bucket].slots[plans_.at(batch_size_).MoveOf(micro_batch).slot];
}

absl::Status Reducer::Written(int bucket, int64_t micro_batch) {
  const SumPlan& plan = plans_.at(batch_size_);
  const SumPlan::Move move = plan.MoveOf(micro_batch);
  Bucket& written = buckets_[bucket];
  for (int top = move.slot; top > move.slot - move.merges; --top) {
    LS_TRY(written.add.Run(stream_, workspace_,
                           std::array{&written.slots[top - 1], &written.slots[top]}));
  }
  if (micro_batch + 1 < plan.micro_batches()) return absl::OkStatus();
  for (int part = 0; part < std::ssize(plan.parts()); ++part)
    LS_TRY(check_->NoteOwn(bucket, part, written.slots[part]));
  reductions_->Release(bucket);
  return absl::OkStatus();
}

absl::StatusOr<SumVerdict> Reducer::Finish(Region* head) {
  // Without a thread, each sum is thus projected while it is still in the cache.
  for (int bucket = 0; bucket < num_buckets(); ++bucket) {
    LS_TRY(reductions_->AwaitFirst(bucket + 1));
    LS_TRY(check_->NoteResult(bucket, sum(bucket)));
  }
  LS_TRY(reductions_->Finish());
  in_reduction_ = false;
  if (head != nullptr) LS_TRY(Copy(stream_, *head, sum(0), head->size()));
  return check_->Judge(static_cast<int>(plans_.at(batch_size_).parts().size()));
}

absl::Status Reducer::Reduce(int bucket) {
  const TensorSpec& spec = buckets_[bucket].spec;
  if (communicator_.size() == 1) return absl::OkStatus();
  if (tree_) return tree_->Reduce(spec, batch_size_, buckets_[bucket].slots);
  LS_TRY(sum(bucket).AwaitIdle());
  if (const auto found = slices_.find(bucket); found != slices_.end())
    return communicator_.ReduceScatter(sum(bucket).data(), spec.elements(), spec.dtype,
                                       found->second);
  return communicator_.AllReduce(sum(bucket).data(), spec.elements(), spec.dtype);
}

}  // namespace lockstep
