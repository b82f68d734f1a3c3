#include "backends/nccl/communicator.h"

#include <algorithm>
#include <cstdlib>

#include "backends/nccl/session.h"
#include "core/base/resources.h"
#include "core/collective/device_communicator.h"
#include "core/collective/first_error.h"
#include "core/collective/host_staging.h"
#include "core/collective/link_tap.h"

namespace lockstep::nccl {
namespace {

ncclDataType_t TypeOf(DType dtype) {
  if (dtype == DType::kF64) return ncclFloat64;
  if (dtype == DType::kI32) return ncclInt32;
  return dtype == DType::kI64 ? ncclInt64 : ncclFloat32;
}

class NcclCommunicator : public DeviceCommunicator {
 public:
  NcclCommunicator(std::unique_ptr<Communicator> host, Rendezvous& rendezvous, cuda::Gpu& gpu,
                   LinkTap* tap)
      : DeviceCommunicator(std::move(host), gpu),
        rendezvous_(rendezvous),
        tap_(tap),
        session_(gpu, this->host(), [this] { return Interruption(); }) {}

  absl::Status Start() {
    LS_TRY_ASSIGN(stream_, device().NewStream("nccl"));
    return session_.Connect(rendezvous_);
  }

  // This only records the reason. NCCL requires that the thread which uses a communicator aborts
  // it, so Session does that at its next poll.
  void Abort(const absl::Status& reason) override {
    aborted_.Keep(reason, [] {}).IgnoreError();
    DeviceCommunicator::Abort(reason);
  }

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    LS_TRY(Agree(Signature::AllReduce(count, dtype)));
    const size_t bytes = count * SizeOf(dtype);
    for (int from = 0; from < size(); ++from) LS_TRY(Expect(from, data, bytes));
    return Run("all_reduce", bytes, [&](ncclComm_t comm) {
      return ncclAllReduce(data, data, count, TypeOf(dtype), ncclSum, comm, stream());
    });
  }

  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    LS_TRY(Agree(Signature::Broadcast(bytes, root)));
    LS_TRY(Expect(root, data, bytes));
    return Run("broadcast", bytes, [&](ncclComm_t comm) {
      return ncclBroadcast(data, data, bytes, ncclUint8, root, comm, stream());
    });
  }

  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    LS_TRY(Agree(Signature::AllGather(bytes)));
    for (int from = 0; from < size(); ++from)
      LS_TRY(Expect(from, static_cast<char*>(target) + from * bytes, bytes));
    return Run("all_gather", bytes * size(), [&](ncclComm_t comm) {
      return ncclAllGather(source, target, bytes, ncclUint8, comm, stream());
    });
  }

  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    LS_TRY_ASSIGN(const size_t longest, AgreeOnAllToAll(send_bytes, receive_bytes));
    char* part = static_cast<char*>(target);
    for (int from = 0; from < size(); part += receive_bytes[from++])
      LS_TRY(Expect(from, part, receive_bytes[from]));
    return Run("all_to_all", longest * size(), [&](ncclComm_t comm) {
      const char* out = static_cast<const char*>(source);
      char* in = static_cast<char*>(target);
      return InOneGroup([&](int peer) {
        return Swap(comm, peer, {std::exchange(out, out + send_bytes[peer]), send_bytes[peer]},
                    {std::exchange(in, in + receive_bytes[peer]), receive_bytes[peer]});
      });
    });
  }

  // ncclReduceScatter takes only equal slices. NCCL runs a group of reductions as one kernel too.
  absl::Status ReduceScatter(void* data, int64_t count, DType dtype,
                             std::span<const TwinnedSlice> slices) override {
    CHECK_EQ(std::ssize(slices), size());
    LS_TRY(Agree(Signature::ReduceScatter(count, dtype, slices)));
    const size_t bytes = count * SizeOf(dtype);
    const auto slice_of = [&](int r) {
      const Range& elements = slices[r].elements;
      return std::span(static_cast<char*>(data) + elements.begin * SizeOf(dtype),
                       elements.size() * SizeOf(dtype));
    };
    const std::span<char> own = slice_of(rank());
    for (int from = 0; from < size(); ++from) LS_TRY(Expect(from, own.data(), own.size()));
    LS_TRY(Run("reduce_scatter", bytes, [&](ncclComm_t comm) {
      return InOneGroup([&](int r) {
        char* const values = slice_of(r).data();
        const size_t elements = slices[r].elements.size();
        if (elements == 0) return ncclSuccess;
        return ncclReduce(values, values, elements, TypeOf(dtype), ncclSum, r, comm, stream());
      });
    }));
    const auto sent = [&](int from, int to) {
      return from != to && slices[from].twin == to ? slice_of(from) : std::span<char>();
    };
    for (int from = 0; from < size(); ++from)
      LS_TRY(Expect(from, sent(from, rank()).data(), sent(from, rank()).size()));
    return Run("reduce_scatter", bytes, [&](ncclComm_t comm) {
      return InOneGroup(
          [&](int peer) { return Swap(comm, peer, sent(rank(), peer), sent(peer, rank())); });
    });
  }

  absl::Status AllGatherSlices(void* data, std::span<const Range> slices) override {
    CHECK_EQ(std::ssize(slices), size());
    const Signature call = Signature::AllGatherSlices(slices);
    LS_TRY(Agree(call));
    char* const values = static_cast<char*>(data);
    for (int from = 0; from < size(); ++from)
      LS_TRY(Expect(from, values + slices[from].begin, slices[from].size()));
    return Run("all_gather", call.count, [&](ncclComm_t comm) {
      return InOneGroup([&](int r) {
        char* const slice = values + slices[r].begin;
        if (slices[r].size() == 0) return ncclSuccess;
        return ncclBroadcast(slice, slice, slices[r].size(), ncclUint8, r, comm, stream());
      });
    });
  }

 private:
  static bool GoesOn(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
  }

  // Makes the calls for each rank in turn, as one NCCL group.
  ncclResult_t InOneGroup(absl::FunctionRef<ncclResult_t(int rank)> calls) const {
    ncclResult_t result = ncclGroupStart();
    for (int r = 0; r < size() && GoesOn(result); ++r) result = calls(r);
    // End the NCCL group even after an error, or the thread would stay inside it.
    const ncclResult_t ended = ncclGroupEnd();
    return GoesOn(result) ? ended : result;
  }

  ncclResult_t Swap(ncclComm_t comm, int peer, std::span<const char> out,
                    std::span<char> in) const {
    const ncclResult_t sent =
        out.empty() ? ncclSuccess
                    : ncclSend(out.data(), out.size(), ncclUint8, peer, comm, stream());
    if (!GoesOn(sent) || in.empty()) return sent;
    return ncclRecv(in.data(), in.size(), ncclUint8, peer, comm, stream());
  }

  cudaStream_t stream() const { return cuda::Native(*stream_); }

  absl::Status Interruption() const {
    LS_TRY(aborted_.status());
    return rendezvous_.health();
  }

  absl::Status Expect(int from, void* target, size_t bytes) {
    return from == rank() || bytes == 0 ? absl::OkStatus()
                                        : Fail(tap_.Expect(*stream_, from, target, bytes));
  }

  absl::Status Run(std::string_view what, size_t bytes,
                   absl::FunctionRef<ncclResult_t(ncclComm_t)> enqueue) {
    if (bytes == 0) return absl::OkStatus();
    LS_TRY(Fail(session_.Run(what, bytes, stream(), enqueue)));
    return Fail(tap_.Deliver(*stream_));
  }

  Rendezvous& rendezvous_;
  DeviceTap tap_;
  FirstError aborted_;
  std::unique_ptr<Stream> stream_;
  Session session_;  // This comes last, since it uses the other members until it is destroyed.
};

absl::Status CheckOneRankToAGpu(Rendezvous& rendezvous, const Device& gpu) {
  LS_TRY_ASSIGN(auto places,
                rendezvous.Exchange("gpus", absl::StrCat(gpu.info().bus_id, " ", MachineId()),
                                    kSetupTimeout));
  std::ranges::sort(places);
  if (SharesGpus() || std::ranges::adjacent_find(places) == places.end()) return absl::OkStatus();
  return absl::UnimplementedError("NCCL needs a GPU for each rank");
}

}  // namespace

bool SharesGpus() {
  const char* value = std::getenv("LOCKSTEP_NCCL_SHARE_GPU");
  return value != nullptr && std::string_view(value) == "1";
}

absl::StatusOr<std::unique_ptr<Communicator>> Connect(std::unique_ptr<Communicator> host,
                                                      Rendezvous& rendezvous, cuda::Gpu& gpu,
                                                      LinkTap* tap) {
  // A group of one rank sends nothing, so it needs no NCCL.
  if (rendezvous.size() == 1) return StageThroughHost(std::move(host), gpu);
  LS_TRY(CheckOneRankToAGpu(rendezvous, gpu));
  auto communicator = std::make_unique<NcclCommunicator>(std::move(host), rendezvous, gpu, tap);
  LS_TRY(communicator->Start());
  return communicator;
}

}  // namespace lockstep::nccl
