#ifndef LOCKSTEP_CORE_COLLECTIVE_DEVICE_COMMUNICATOR_H_
#define LOCKSTEP_CORE_COLLECTIVE_DEVICE_COMMUNICATOR_H_

#include <memory>
#include <vector>

#include "core/collective/communicator.h"
#include "core/collective/signature.h"

namespace lockstep {

// The base class of communicators that move device memory and also own a host communicator. The
// ranks compare each call over the host communicator before any data moves. A rank therefore sleeps
// while it waits for a slow peer, and notices a dead one at once.
class DeviceCommunicator : public Communicator {
 public:
  int rank() const final { return host_->rank(); }
  int size() const final { return host_->size(); }
  absl::Status ProbePeers() const final { return host_->ProbePeers(); }
  void Abort(const absl::Status& reason) override { host_->Abort(reason); }

  absl::StatusOr<Buffer> Allocate(size_t bytes) final;
  absl::Status AllReduceHost(void* data, int64_t count, DType dtype) final;

 protected:
  DeviceCommunicator(std::unique_ptr<Communicator> host, Device& device);

  Communicator& host() const { return *host_; }
  Device& device() const { return device_; }

  // Each collective begins with one of these, which check that all ranks make the same call.
  // AgreeOnAllToAll returns the size of the longest part that any rank sends.
  absl::Status Agree(const Signature& call);
  absl::StatusOr<size_t> AgreeOnAllToAll(std::span<const size_t> send_bytes,
                                         std::span<const size_t> receive_bytes);

  // Aborts the communicator if `error` is not OK, and returns `error`.
  absl::Status Fail(const absl::Status& error);

 private:
  struct Header {
    Signature call;
    size_t longest = 0;  // The longest part that the sender has in an all_to_all.
    uint64_t checksum = 0;

    uint64_t ChecksumFor(uint64_t call_number) const;
  };

  absl::Status CompareHeaders();

  const std::unique_ptr<Communicator> host_;
  Device& device_;
  uint64_t calls_ = 0;
  // These are indexed by rank.
  std::vector<Header> sent_;
  std::vector<Signature> expected_;
  std::vector<Header> received_;
  const std::vector<size_t> header_bytes_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_DEVICE_COMMUNICATOR_H_
