#include "backends/mpi/communicator.h"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "backends/mpi/library.h"
#include "core/base/arithmetic.h"
#include "core/collective/first_error.h"
#include "core/collective/link_tap.h"
#include "core/collective/signature.h"

namespace lockstep::mpi {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMostBytesPerCall = 1 << 30;  // MPI counts in ints.
// The limits on each rank's share in a ring sum. Smaller sums use MPI_Iallreduce.
constexpr size_t kSmallestShareBytes = 8 << 10;
constexpr size_t kLargestShareBytes = 512 << 10;
// MPI moves data only while it is polled, so a wait spins until a peer is clearly late.
constexpr std::chrono::milliseconds kSpinningTime{20};
constexpr std::chrono::milliseconds kProbePeriod{5};

MPI_Datatype TypeOf(DType dtype) {
  if (dtype == DType::kF32) return MPI_FLOAT;
  if (dtype == DType::kF64) return MPI_DOUBLE;
  return dtype == DType::kI32 ? MPI_UINT32_T : MPI_UINT64_T;  // Unsigned sums wrap around.
}

class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator(std::unique_ptr<Communicator> monitor, Rendezvous& rendezvous, LinkTap* tap)
      : monitor_(std::move(monitor)),
        rendezvous_(rendezvous),
        tap_(tap),
        sent_(size()),
        expected_(size()),
        received_(size()) {}

  // A failed call may leave MPI requests running, unless it was refused before it began.
  ~MpiCommunicator() override {
    const absl::Status error = error_.status();
    if (!error.ok() && !absl::IsInvalidArgument(error) && !absl::IsFailedPrecondition(error))
      MarkPoisoned();
  }

  int rank() const final { return monitor_->rank(); }
  int size() const final { return monitor_->size(); }
  absl::Status ProbePeers() const override { return monitor_->ProbePeers(); }
  void Abort(const absl::Status& reason) override { Fail(reason).IgnoreError(); }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    LS_TRY(Agree(Signature::Allocate(bytes)));
    absl::StatusOr<Buffer> buffer = AllocatePages(bytes);
    LS_TRY(Fail(buffer.status()));
    return buffer;
  }

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    LS_TRY(Agree(Signature::AllReduce(count, dtype)));
    const size_t bytes = count * SizeOf(dtype);
    if (bytes < kSmallestShareBytes * size()) {
      LS_TRY(Begin(MPI_Iallreduce(MPI_IN_PLACE, data, static_cast<int>(count), TypeOf(dtype),
                                  MPI_SUM, MPI_COMM_WORLD, NextRequest())));
      LS_TRY(AwaitAll());
    } else {
      const auto block = static_cast<int64_t>(kLargestShareBytes * size() / SizeOf(dtype));
      for (int64_t first = 0; first < count; first += block) {
        const auto share_of = [&](int r) {
          return EvenShare(std::min(block, count - first), size(), r);
        };
        LS_TRY(SumInRing(static_cast<char*>(data) + first * SizeOf(dtype), dtype, share_of,
                         2 * (size() - 1)));
      }
    }
    for (int peer = 0; peer < size(); ++peer) Tap(peer, static_cast<char*>(data), bytes);
    return absl::OkStatus();
  }

  absl::Status ReduceScatter(void* data, int64_t count, DType dtype,
                             std::span<const TwinnedSlice> slices) override {
    CHECK_EQ(std::ssize(slices), size());
    LS_TRY(Agree(Signature::ReduceScatter(count, dtype, slices)));
    char* const values = static_cast<char*>(data);
    const size_t width = SizeOf(dtype);
    int64_t longest = 0;
    for (const TwinnedSlice& slice : slices) longest = std::max(longest, slice.elements.size());
    const auto step = static_cast<int64_t>(kLargestShareBytes / width);
    for (int64_t first = 0; first < longest; first += step) {
      const auto share_of = [&](int r) { return slices[r].elements.Window(first, step); };
      LS_TRY(SumInRing(values, dtype, share_of, size() - 1));
    }
    const auto& [own, twin] = slices[rank()];
    for (int r = 0; r < size(); ++r) {
      const Range& theirs = slices[r].elements;
      LS_TRY(Swap(r, values + own.begin * width, twin == r ? own.size() * width : 0,
                  values + theirs.begin * width,
                  slices[r].twin == rank() ? theirs.size() * width : 0));
    }
    LS_TRY(AwaitAll());
    for (int peer = 0; peer < size(); ++peer) Tap(peer, values, count * width);
    return absl::OkStatus();
  }

  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    LS_TRY(Agree(Signature::Broadcast(bytes, root)));
    LS_TRY(InPieces(data, bytes, [&](char* piece, int piece_bytes) {
      return Begin(MPI_Ibcast(piece, piece_bytes, MPI_BYTE, root, MPI_COMM_WORLD, NextRequest()));
    }));
    LS_TRY(AwaitAll());
    Tap(root, static_cast<char*>(data), bytes);
    return absl::OkStatus();
  }

  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    LS_TRY(Agree(Signature::AllGather(bytes)));
    char* const parts = static_cast<char*>(target);
    if (bytes > 0) std::memmove(parts + rank() * bytes, source, bytes);
    if (bytes <= kMostBytesPerCall / size()) {
      LS_TRY(Begin(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, parts, static_cast<int>(bytes),
                                  MPI_BYTE, MPI_COMM_WORLD, NextRequest())));
    } else {
      for (int peer = 0; peer < size(); ++peer)
        LS_TRY(Swap(peer, source, bytes, parts + peer * bytes, bytes));
    }
    LS_TRY(AwaitAll());
    for (int peer = 0; peer < size(); ++peer) Tap(peer, parts + peer * bytes, bytes);
    return absl::OkStatus();
  }

  absl::Status AllGatherSlices(void* data, std::span<const Range> slices) override {
    CHECK_EQ(std::ssize(slices), size());
    LS_TRY(Agree(Signature::AllGatherSlices(slices)));
    char* const values = static_cast<char*>(data);
    for (int r = 0; r < size(); ++r) {
      LS_TRY(Swap(r, values + slices[rank()].begin, slices[rank()].size(), values + slices[r].begin,
                  slices[r].size()));
    }
    LS_TRY(AwaitAll());
    for (int r = 0; r < size(); ++r) Tap(r, values + slices[r].begin, slices[r].size());
    return absl::OkStatus();
  }

  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    CHECK(std::ssize(send_bytes) == size() && std::ssize(receive_bytes) == size());
    for (int r = 0; r < size(); ++r) {
      sent_[r] = Signature::AllToAll(send_bytes[r]);
      expected_[r] = Signature::AllToAll(receive_bytes[r]);
    }
    LS_TRY(CompareSignatures());
    const char* out = static_cast<const char*>(source);
    char* in = static_cast<char*>(target);
    for (int r = 0; r < size(); out += send_bytes[r], in += receive_bytes[r], ++r) {
      if (r == rank()) std::copy_n(out, send_bytes[r], in);
      LS_TRY(Swap(r, out, send_bytes[r], in, receive_bytes[r]));
    }
    LS_TRY(AwaitAll());
    in = static_cast<char*>(target);
    for (int r = 0; r < size(); in += receive_bytes[r++]) Tap(r, in, receive_bytes[r]);
    return absl::OkStatus();
  }

 private:
  absl::Status Fail(const absl::Status& error) {
    return error_.Keep(error, [&] { monitor_->Abort(error); });
  }

  MPI_Request* NextRequest() { return &requests_.emplace_back(); }
  absl::Status Begin(int code) { return Fail(Check(code, "collective")); }

  template <typename Start>
  static absl::Status InPieces(const void* data, size_t bytes, Start start) {
    for (size_t first = 0; first < bytes; first += kMostBytesPerCall) {
      LS_TRY(start(static_cast<char*>(const_cast<void*>(data)) + first,
                   static_cast<int>(std::min(kMostBytesPerCall, bytes - first))));
    }
    return absl::OkStatus();
  }

  absl::Status Swap(int peer, const void* out, size_t out_bytes, void* in, size_t in_bytes) {
    if (peer == rank()) return absl::OkStatus();
    LS_TRY(InPieces(in, in_bytes, [&](char* piece, int bytes) {
      return Begin(MPI_Irecv(piece, bytes, MPI_BYTE, peer, 0, MPI_COMM_WORLD, NextRequest()));
    }));
    return InPieces(out, out_bytes, [&](char* piece, int bytes) {
      return Begin(MPI_Isend(piece, bytes, MPI_BYTE, peer, 0, MPI_COMM_WORLD, NextRequest()));
    });
  }

  // Sums in a ring of non-blocking sends. Open MPI's own fast sums block, and so could not be
  // aborted. MPI_Iallreduce is several times slower than they are on large data.
  //
  // After size() - 1 hops each rank has the sum of its own share, and after twice as many of all.
  absl::Status SumInRing(char* data, DType dtype, absl::FunctionRef<Range(int rank)> share_of,
                         int hops) {
    const auto width = static_cast<int64_t>(SizeOf(dtype));
    const auto share = [&](int back) {
      return share_of((rank() + 2 * size() - 1 - back) % size());
    };
    inbox_.resize(kLargestShareBytes);
    for (int hop = 0; hop < hops; ++hop) {
      const Range out = share(hop);
      const Range in = share(hop + 1);
      const bool is_summed = hop < size() - 1;
      char* const own = data + in.begin * width;
      LS_TRY(Swap((rank() + size() - 1) % size(), nullptr, 0, is_summed ? inbox_.data() : own,
                  in.size() * width));
      LS_TRY(Swap((rank() + 1) % size(), data + out.begin * width, out.size() * width, nullptr, 0));
      LS_TRY(AwaitAll());
      if (is_summed)
        LS_TRY(Begin(MPI_Reduce_local(inbox_.data(), own, static_cast<int>(in.size()),
                                      TypeOf(dtype), MPI_SUM)));
    }
    return absl::OkStatus();
  }

  absl::Status AwaitAll() {
    const Clock::time_point start = Clock::now();
    Clock::time_point next_probe = start + kProbePeriod;
    absl::Status loss;
    Clock::time_point grace_end;
    while (true) {
      int is_done = 0;
      LS_TRY(Begin(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &is_done,
                               MPI_STATUSES_IGNORE)));
      if (is_done != 0) break;
      const Clock::time_point now = Clock::now();
      if (now > start + kSpinningTime) absl::SleepFor(absl::Microseconds(20));
      if (now < next_probe) continue;
      next_probe = now + kProbePeriod;
      // A peer that has finished its last call may leave while its data is still on the way.
      if (loss.ok()) {
        loss = monitor_->ProbePeers();
        grace_end = now + std::chrono::seconds(1);
      }
      LS_TRY(Fail(now > grace_end ? loss : rendezvous_.health()));
    }
    requests_.clear();
    return absl::OkStatus();
  }

  absl::Status Agree(const Signature& call) {
    LS_TRY(Fail(CheckCall(call, size())));
    std::ranges::fill(sent_, call);
    std::ranges::fill(expected_, call);
    return CompareSignatures();
  }

  // Without this check, MPI would answer mismatched calls with wrong data or a hang.
  absl::Status CompareSignatures() {
    LS_TRY(error_.status());
    LS_TRY(Begin(MPI_Ialltoall(sent_.data(), sizeof(Signature), MPI_BYTE, received_.data(),
                               sizeof(Signature), MPI_BYTE, MPI_COMM_WORLD, NextRequest())));
    LS_TRY(AwaitAll());
    for (int r = 0; r < size(); ++r)
      LS_TRY(Fail(CheckSameCall(rank(), expected_[r], r, received_[r])));
    return absl::OkStatus();
  }

  void Tap(int from, char* data, size_t bytes) {
    if (from != rank()) TapArrival(tap_, from, data, bytes);
  }

  const std::unique_ptr<Communicator> monitor_;
  Rendezvous& rendezvous_;
  LinkTap* const tap_;
  std::vector<MPI_Request> requests_;
  std::vector<char> inbox_;
  std::vector<Signature> sent_;  // These three are indexed by rank.
  std::vector<Signature> expected_;
  std::vector<Signature> received_;
  FirstError error_;
};

bool IsOwnPlace(const char* variable, int value) {
  const char* text = std::getenv(variable);
  return text != nullptr && text == absl::StrCat(value);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> Connect(std::unique_ptr<Communicator> monitor,
                                                      Rendezvous& rendezvous, LinkTap* tap) {
  const bool fits = !IsPoisoned() && IsOwnPlace("OMPI_COMM_WORLD_RANK", rendezvous.rank()) &&
                    IsOwnPlace("OMPI_COMM_WORLD_SIZE", rendezvous.size());
  LS_TRY_ASSIGN(const auto answers, rendezvous.Exchange("mpi", fits ? "fits" : "", kSetupTimeout));
  if (std::ranges::count(answers, "") > 0) {
    MarkPoisoned();
    return absl::UnimplementedError(
        "MPI needs one rank in each of mpirun's processes, and cannot go on after a failure");
  }
  LS_TRY(InitializeOnce());
  return std::make_unique<MpiCommunicator>(std::move(monitor), rendezvous, tap);
}

}  // namespace lockstep::mpi
