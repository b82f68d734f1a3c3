#ifndef LOCKSTEP_TESTS_SIM_FORWARDING_COMMUNICATOR_H_
#define LOCKSTEP_TESTS_SIM_FORWARDING_COMMUNICATOR_H_

#include <memory>

#include "core/collective/communicator.h"

namespace lockstep::test {

// Passes every call on, for subclasses to change a few. The calls on slices keep their defaults,
// which use the others.
class ForwardingCommunicator : public Communicator {
 public:
  explicit ForwardingCommunicator(std::shared_ptr<Communicator> inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void Abort(const absl::Status& reason) override { inner_->Abort(reason); }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return inner_->Allocate(bytes); }
  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    return inner_->AllReduce(data, count, dtype);
  }
  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    return inner_->Broadcast(data, bytes, root);
  }
  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    return inner_->AllGather(source, target, bytes);
  }
  absl::Status AllToAll(const void* source, std::span<const size_t> sent, void* target,
                        std::span<const size_t> received) override {
    return inner_->AllToAll(source, sent, target, received);
  }

 private:
  std::shared_ptr<Communicator> inner_;
};

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SIM_FORWARDING_COMMUNICATOR_H_
