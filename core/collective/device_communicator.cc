#include "core/collective/device_communicator.h"

#include <algorithm>

#include "core/device/checksum.h"

namespace lockstep {

DeviceCommunicator::DeviceCommunicator(std::unique_ptr<Communicator> host, Device& device)
    : host_(std::move(host)),
      device_(device),
      sent_(size()),
      expected_(size()),
      received_(size()),
      header_bytes_(size(), sizeof(Header)) {}

absl::StatusOr<Buffer> DeviceCommunicator::Allocate(size_t bytes) {
  LS_TRY(Agree(Signature::Allocate(bytes)));
  const auto zeroed = [&]() -> absl::StatusOr<Buffer> {
    LS_TRY_ASSIGN(Buffer buffer, device_.Allocate(bytes));
    LS_TRY_ASSIGN(const auto stream, device_.NewStream("zeroing"));
    LS_TRY(stream->Zero(buffer.data(), bytes));
    LS_TRY(stream->Synchronize());
    return buffer;
  };
  absl::StatusOr<Buffer> buffer = zeroed();
  LS_TRY(Fail(buffer.status()));
  return buffer;
}

absl::Status DeviceCommunicator::AllReduceHost(void* data, int64_t count, DType dtype) {
  return host_->AllReduce(data, count, dtype);
}

absl::Status DeviceCommunicator::Agree(const Signature& call) {
  LS_TRY(Fail(CheckCall(call, size())));
  std::ranges::fill(sent_, Header{call});
  std::ranges::fill(expected_, call);
  return CompareHeaders();
}

absl::StatusOr<size_t> DeviceCommunicator::AgreeOnAllToAll(std::span<const size_t> send_bytes,
                                                           std::span<const size_t> receive_bytes) {
  CHECK(std::ssize(send_bytes) == size() && std::ssize(receive_bytes) == size());
  const size_t own_longest = std::ranges::max(send_bytes);
  for (int r = 0; r < size(); ++r) {
    sent_[r] = {Signature::AllToAll(send_bytes[r]), own_longest};
    expected_[r] = Signature::AllToAll(receive_bytes[r]);
  }
  LS_TRY(CompareHeaders());
  return std::ranges::max(received_, {}, &Header::longest).longest;
}

absl::Status DeviceCommunicator::Fail(const absl::Status& error) {
  if (!error.ok()) Abort(error);
  return error;
}

uint64_t DeviceCommunicator::Header::ChecksumFor(uint64_t call_number) const {
  return Checksum(this, offsetof(Header, checksum)) + call_number;
}

absl::Status DeviceCommunicator::CompareHeaders() {
  ++calls_;
  for (Header& header : sent_) header.checksum = header.ChecksumFor(calls_);
  LS_TRY(host_->AllToAll(sent_.data(), header_bytes_, received_.data(), header_bytes_));
  for (int r = 0; r < size(); ++r) {
    if (received_[r].checksum != received_[r].ChecksumFor(calls_))
      return Fail(ChecksumMismatch(r, rank()));
  }
  for (int r = 0; r < size(); ++r)
    LS_TRY(Fail(CheckSameCall(rank(), expected_[r], r, received_[r].call)));
  return absl::OkStatus();
}

}  // namespace lockstep
