#include "core/collective/host_staging.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/arithmetic.h"
#include "core/base/fault.h"
#include "core/collective/device_communicator.h"
#include "core/device/checksum.h"

namespace lockstep {
namespace {

constexpr size_t kChunkBytes = 1 << 20;
constexpr int kSlots = 3;  // One slot downloads, one is exchanged and one uploads.

// The copies of one chunk in one direction. They lie back to back in the pinned buffer.
class ChunkCopies {
 public:
  absl::Status Prepare(Device& device, size_t bytes, int most_copies) {
    LS_TRY_ASSIGN(pinned_, device.AllocatePinned(bytes));
    LS_TRY_ASSIGN(checksums_, device.AllocatePinned(most_copies * sizeof(uint64_t)));
    LS_TRY_ASSIGN(done_, device.NewEvent());
    sizes_.reserve(most_copies);
    return absl::OkStatus();
  }

  char* data() const { return pinned_.data(); }

  absl::Status Down(Stream& stream, const char* on_device, size_t bytes) {
    return Queue(stream, data() + used_, on_device, on_device, bytes);
  }
  absl::Status Up(Stream& stream, char* on_device, size_t bytes) {
    return Queue(stream, on_device, data() + used_, on_device, bytes);
  }

  // Waits for the copies, and returns whether the host's bytes match the device's checksums.
  absl::StatusOr<bool> Finish() {
    if (!sizes_.empty()) LS_TRY(done_->Synchronize());
    bool same = true;
    const char* next = data();
    for (size_t i = 0; i < sizes_.size(); next += sizes_[i++]) {
      same &= Checksum(next, sizes_[i]) == checksums_.as<uint64_t>()[i];
    }
    sizes_.clear();
    used_ = 0;
    return same;
  }

 private:
  absl::Status Queue(Stream& stream, char* target, const char* source, const char* on_device,
                     size_t bytes) {
    if (bytes == 0) return absl::OkStatus();
    LS_TRY(stream.Copy(target, source, bytes));
    LS_TRY(stream.Checksum(on_device, bytes, checksums_.as<uint64_t>() + sizes_.size()));
    sizes_.push_back(bytes);
    used_ += bytes;
    return stream.Record(*done_);
  }

  Buffer pinned_;
  Buffer checksums_;
  std::unique_ptr<Event> done_;
  std::vector<size_t> sizes_;
  size_t used_ = 0;
};

// The `index`th piece of `total` bytes, which is empty past their end.
struct Piece {
  Piece(size_t total, size_t piece_bytes, size_t index)
      : offset(std::min(index * piece_bytes, total)),
        bytes(std::min(piece_bytes, total - offset)) {}

  size_t offset;
  size_t bytes;
};

class HostStaging : public DeviceCommunicator {
 public:
  HostStaging(std::unique_ptr<Communicator> host, Device& device)
      : DeviceCommunicator(std::move(host), device),
        peer_bytes_(AlignUp(DivideRoundingUp(kChunkBytes, size()))),
        send_bytes_(size()),
        receive_bytes_(size()) {}

  ~HostStaging() override { Drain(); }

  absl::Status Prepare() {
    LS_TRY_ASSIGN(down_, device().NewStream("staging down"));
    LS_TRY_ASSIGN(up_, device().NewStream("staging up"));
    for (Slot& slot : slots_) {
      for (ChunkCopies* copies : {&slot.down, &slot.up})
        LS_TRY(copies->Prepare(device(), peer_bytes_ * size(), size()));
    }
    return absl::OkStatus();
  }

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    LS_TRY(Agree(Signature::AllReduce(count, dtype)));
    if (size() == 1) return absl::OkStatus();
    return InPlace(static_cast<char*>(data), count * SizeOf(dtype), /*sends=*/true,
                   /*receives=*/true, [&](char* chunk, size_t bytes) {
                     return host().AllReduce(chunk, static_cast<int64_t>(bytes / SizeOf(dtype)),
                                             dtype);
                   });
  }

  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    LS_TRY(Agree(Signature::Broadcast(bytes, root)));
    return InPlace(static_cast<char*>(data), bytes, rank() == root, rank() != root,
                   [&](char* chunk, size_t size) { return host().Broadcast(chunk, size, root); });
  }

  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    LS_TRY(Agree(Signature::AllGather(bytes)));
    const auto down = [&](size_t index, ChunkCopies& copies) {
      const Piece piece(bytes, peer_bytes_, index);
      return copies.Down(*down_, static_cast<const char*>(source) + piece.offset, piece.bytes);
    };
    return Pipeline(bytes, peer_bytes_, down, [&](size_t index, Slot& slot) {
      const Piece piece(bytes, peer_bytes_, index);
      LS_TRY(host().AllGather(slot.down.data(), slot.up.data(), piece.bytes));
      for (int r = 0; r < size(); ++r) {
        LS_TRY(
            slot.up.Up(*up_, static_cast<char*>(target) + r * bytes + piece.offset, piece.bytes));
      }
      return absl::OkStatus();
    });
  }

  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    LS_TRY_ASSIGN(const size_t longest, AgreeOnAllToAll(send_bytes, receive_bytes));
    const auto down = [&](size_t index, ChunkCopies& copies) {
      const char* part = static_cast<const char*>(source);
      for (const size_t bytes : send_bytes) {
        const Piece piece(bytes, peer_bytes_, index);
        LS_TRY(copies.Down(*down_, std::exchange(part, part + bytes) + piece.offset, piece.bytes));
      }
      return absl::OkStatus();
    };
    return Pipeline(longest, peer_bytes_, down, [&](size_t index, Slot& slot) {
      for (int r = 0; r < size(); ++r) {
        send_bytes_[r] = Piece(send_bytes[r], peer_bytes_, index).bytes;
        receive_bytes_[r] = Piece(receive_bytes[r], peer_bytes_, index).bytes;
      }
      LS_TRY(host().AllToAll(slot.down.data(), send_bytes_, slot.up.data(), receive_bytes_));
      char* part = static_cast<char*>(target);
      for (const size_t bytes : receive_bytes) {
        const Piece piece(bytes, peer_bytes_, index);
        LS_TRY(slot.up.Up(*up_, std::exchange(part, part + bytes) + piece.offset, piece.bytes));
      }
      return absl::OkStatus();
    });
  }

 private:
  struct Slot {
    ChunkCopies down;
    ChunkCopies up;
  };

  void Drain() {
    for (Stream* stream : {down_.get(), up_.get()}) {
      if (stream != nullptr) stream->Synchronize().IgnoreError();
    }
  }

  absl::Status InPlace(char* data, size_t bytes, bool sends, bool receives,
                       absl::FunctionRef<absl::Status(char* chunk, size_t bytes)> exchange) {
    const auto down = [&](size_t index, ChunkCopies& copies) {
      const Piece piece(bytes, kChunkBytes, index);
      return copies.Down(*down_, data + piece.offset, sends ? piece.bytes : 0);
    };
    return Pipeline(bytes, kChunkBytes, down, [&](size_t index, Slot& slot) {
      const Piece piece(bytes, kChunkBytes, index);
      LS_TRY(exchange(slot.down.data(), piece.bytes));
      // Both buffers are idle, and the swap puts the result in the upload buffer.
      std::swap(slot.down, slot.up);
      return slot.up.Up(*up_, data + piece.offset, receives ? piece.bytes : 0);
    });
  }

  using Download = absl::FunctionRef<absl::Status(size_t index, ChunkCopies&)>;
  using ExchangeAndUpload = absl::FunctionRef<absl::Status(size_t index, Slot&)>;

  absl::Status Pipeline(size_t total, size_t piece_bytes, Download down,
                        ExchangeAndUpload exchange) {
    absl::Status status = RunChunks(DivideRoundingUp(total, piece_bytes), down, exchange);
    if (!status.ok()) Drain();  // The caller may free its buffers next.
    return Fail(status);
  }

  absl::Status RunChunks(size_t chunks, Download down, ExchangeAndUpload exchange) {
    if (chunks > 0) LS_TRY(down(0, slots_[0].down));
    for (size_t index = 0; index < chunks; ++index) {
      if (index + 1 < chunks) LS_TRY(down(index + 1, slots_[(index + 1) % kSlots].down));
      Slot& slot = slots_[index % kSlots];
      LS_TRY(Finish(slot.up, "to"));
      LS_TRY(Finish(slot.down, "from"));
      LS_TRY(exchange(index, slot));
    }
    for (Slot& slot : slots_) LS_TRY(Finish(slot.up, "to"));
    return absl::OkStatus();
  }

  absl::Status Finish(ChunkCopies& copies, std::string_view direction) {
    LS_TRY_ASSIGN(const bool same, copies.Finish());
    if (same) return absl::OkStatus();
    return AsFault(
        fault::kBadLink,
        absl::DataLossError(absl::StrCat("a copy ", direction, " the device of rank ", rank(), " (",
                                         device().info().Label(), ") does not match its checksum")),
        std::array{rank()});
  }

  const size_t peer_bytes_;  // One rank's part of a chunk.
  std::unique_ptr<Stream> down_;
  std::unique_ptr<Stream> up_;
  std::array<Slot, kSlots> slots_;
  // These are indexed by rank.
  std::vector<size_t> send_bytes_;
  std::vector<size_t> receive_bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> StageThroughHost(std::unique_ptr<Communicator> host,
                                                               Device& device) {
  auto staging = std::make_unique<HostStaging>(std::move(host), device);
  LS_TRY(staging->Prepare());
  return staging;
}

}  // namespace lockstep
