#include "core/collective/traced_communicator.h"

#include <chrono>
#include <numeric>

namespace lockstep {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

class TracedCommunicator : public Communicator {
 public:
  TracedCommunicator(std::unique_ptr<Communicator> inner, std::shared_ptr<CollectiveTrace> trace,
                     Timeline* timeline)
      : inner_(std::move(inner)), trace_(std::move(trace)), timeline_(timeline) {
    trace_->calls = 0;
  }

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  bool HasPathFrom(int peer) const override { return inner_->HasPathFrom(peer); }
  absl::Status ProbePeers() const override { return inner_->ProbePeers(); }
  void Abort(const absl::Status& reason) override { inner_->Abort(reason); }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    const Call call(*this, Signature::Allocate(bytes));
    return inner_->Allocate(bytes);
  }
  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    const Call call(*this, Signature::AllReduce(count, dtype));
    return inner_->AllReduce(data, count, dtype);
  }
  absl::Status AllReduceHost(void* data, int64_t count, DType dtype) override {
    const Call call(*this, Signature::AllReduce(count, dtype));
    return inner_->AllReduceHost(data, count, dtype);
  }
  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    const Call call(*this, Signature::Broadcast(bytes, root));
    return inner_->Broadcast(data, bytes, root);
  }
  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    const Call call(*this, Signature::AllGather(bytes));
    return inner_->AllGather(source, target, bytes);
  }
  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    const size_t bytes = std::reduce(send_bytes.begin(), send_bytes.end());
    const Call call(*this, Signature::AllToAll(bytes));
    return inner_->AllToAll(source, send_bytes, target, receive_bytes);
  }
  absl::Status ReduceScatter(void* data, int64_t count, DType dtype,
                             std::span<const TwinnedSlice> slices) override {
    const Call call(*this, Signature::ReduceScatter(count, dtype, slices));
    return inner_->ReduceScatter(data, count, dtype, slices);
  }
  absl::Status AllGatherSlices(void* data, std::span<const Range> slices) override {
    const Call call(*this, Signature::AllGatherSlices(slices));
    return inner_->AllGatherSlices(data, slices);
  }

 private:
  class Call {
   public:
    Call(TracedCommunicator& owner, const Signature& signature)
        : trace_(*owner.trace_), timed_(owner.timeline_, owner.LabelOf(signature)) {
      trace_.SetLast(signature);
      trace_.calls.fetch_add(1, kRelaxed);
      trace_.is_inside.store(true, kRelaxed);
    }
    ~Call() {
      trace_.is_inside.store(false, kRelaxed);
      trace_.nanoseconds_inside.fetch_add(
          std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_).count(), kRelaxed);
    }

   private:
    CollectiveTrace& trace_;
    const Timeline::Scope timed_;
    const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };

  int LabelOf(const Signature& call) const {
    return timeline_ != nullptr ? timeline_->Name({Timeline::Kind::kCollective, Describe(call)})
                                : 0;
  }

  std::unique_ptr<Communicator> inner_;
  std::shared_ptr<CollectiveTrace> trace_;
  Timeline* timeline_;
};

}  // namespace

void CollectiveTrace::SetLast(const Signature& call) {
  kind_.store(call.kind, kRelaxed);
  dtype_.store(call.dtype, kRelaxed);
  root_.store(call.root, kRelaxed);
  count_.store(call.count, kRelaxed);
}

Signature CollectiveTrace::last() const {
  return {.kind = kind_, .dtype = dtype_, .root = root_, .count = count_};
}

std::unique_ptr<Communicator> Trace(std::unique_ptr<Communicator> inner,
                                    std::shared_ptr<CollectiveTrace> trace, Timeline* timeline) {
  return std::make_unique<TracedCommunicator>(std::move(inner), std::move(trace), timeline);
}

}  // namespace lockstep
