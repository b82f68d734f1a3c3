#include "core/train/reducer.h"

#include <array>

#include "core/base/arithmetic.h"
#include "core/graph/autodiff.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Reducer>> Reducer::Create(const Registry& registry,
                                                         const RankContext& rank, Stream& stream,
                                                         std::span<const TensorSpec> buckets,
                                                         ReducerOptions options) {
  std::unique_ptr<Reducer> reducer(new Reducer(rank.communicator, stream));
  size_t bytes = 0;
  for (const TensorSpec& spec : buckets) bytes += AlignUp(spec.bytes());
  LS_TRY_ASSIGN(const Buffer arena, rank.communicator.Allocate(bytes));
  size_t offset = 0;
  for (const TensorSpec& spec : buckets) {
    LS_TRY_ASSIGN(Region sum, Region::Over(rank.device, arena.Slice(offset, spec.bytes())));
    reducer->buckets_.push_back({.spec = spec, .sum = std::move(sum)});
    offset += AlignUp(spec.bytes());
  }
  if (options.accumulates) LS_TRY(reducer->PrepareAccumulation(registry, rank.device));
  if (options.overlaps) reducer->thread_ = std::thread(&Reducer::ReduceInBackground, reducer.get());
  return reducer;
}

absl::Status Reducer::PrepareAccumulation(const Registry& registry, Device& device) {
  LS_TRY_ASSIGN(const SumOps* ops, registry.Find<SumOps>(SumOps::kName));
  size_t workspace_bytes = 0;
  for (Bucket& bucket : buckets_) {
    LS_TRY_ASSIGN(bucket.addend, Region::OnDevice(device, bucket.spec.bytes()));
    LS_TRY(Zero(stream_, bucket.addend));  // The gaps between tensors are never written.
    Graph graph(registry);
    LS_TRY_ASSIGN(const ValueId sum,
                  graph.Apply(ops->add, {graph.Input(bucket.spec, Location{0}),
                                         graph.Input(bucket.spec, Location{1})}));
    graph.Store(sum, {0});
    LS_TRY_ASSIGN(bucket.add, Program::Compile(graph, device));
    workspace_bytes = std::max(workspace_bytes, bucket.add.workspace_bytes());
  }
  LS_TRY_ASSIGN(workspace_, device.Allocate(workspace_bytes));
  return absl::OkStatus();
}

Reducer::~Reducer() {
  const absl::Status abandoned = absl::CancelledError("the step was abandoned");
  if (in_round_) communicator_.Abort(abandoned);
  {
    const std::lock_guard lock(mutex_);
    status_.Update(abandoned);
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

absl::Status Reducer::Begin(int64_t micro_batches) {
  CHECK(!in_round_);
  in_round_ = true;
  micro_batches_ = micro_batches;
  if (micro_batches > 0) return absl::OkStatus();
  for (Bucket& bucket : buckets_) {
    LS_TRY(Zero(stream_, bucket.sum));
    MarkReady(bucket);
  }
  return absl::OkStatus();
}

Region& Reducer::Target(int bucket, int64_t micro_batch) {
  return micro_batch == 0 ? buckets_[bucket].sum : buckets_[bucket].addend;
}

absl::Status Reducer::Written(int bucket, int64_t micro_batch) {
  Bucket& written = buckets_[bucket];
  if (micro_batch > 0) {
    LS_TRY(written.add.Run(stream_, workspace_, std::array{&written.sum, &written.addend}));
  }
  if (micro_batch + 1 == micro_batches_) MarkReady(written);
  return absl::OkStatus();
}

absl::Status Reducer::Finish() {
  std::unique_lock lock(mutex_);
  for (const Bucket& bucket : buckets_) CHECK(bucket.ready) << "a bucket was never written";
  if (thread_.joinable()) {
    changed_.wait(lock, [&] { return reduced_ == num_buckets() || !status_.ok(); });
    LS_TRY(status_);
  } else {
    for (Bucket& bucket : buckets_) LS_TRY(Reduce(bucket));
  }
  for (Bucket& bucket : buckets_) bucket.ready = false;
  reduced_ = 0;
  in_round_ = false;
  return absl::OkStatus();
}

void Reducer::MarkReady(Bucket& bucket) {
  {
    const std::lock_guard lock(mutex_);
    bucket.ready = true;
  }
  changed_.notify_all();
}

absl::Status Reducer::Reduce(Bucket& bucket) {
  LS_TRY(bucket.sum.AwaitIdle());
  return communicator_.AllReduce(bucket.sum.data(), bucket.spec.elements(), bucket.spec.dtype);
}

void Reducer::ReduceInBackground() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] {
      return !status_.ok() || (reduced_ < num_buckets() && buckets_[reduced_].ready);
    });
    if (!status_.ok()) return;
    Bucket& bucket = buckets_[reduced_];
    lock.unlock();
    const absl::Status status = Reduce(bucket);
    lock.lock();
    status_.Update(status);
    ++reduced_;
    changed_.notify_all();
  }
}

}  // namespace lockstep
