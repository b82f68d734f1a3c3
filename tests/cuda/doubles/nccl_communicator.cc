#include "tests/cuda/doubles/nccl_communicator.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace lockstep::doubles::nccl {
namespace {

constexpr int kPollsInProgress = 2;
constexpr int kPollsBeforeError = 3;
constexpr auto kPeerCheckInterval = std::chrono::milliseconds(5);

std::mutex last_error_mutex;
auto& last_error = *new std::string;

}  // namespace

ncclResult_t Warn(ncclResult_t error, std::string why) {
  const std::lock_guard lock(last_error_mutex);
  last_error = std::move(why);
  return error;
}

std::string LastError() {
  const std::lock_guard lock(last_error_mutex);
  return last_error;
}

bool IsOn(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::strtol(value, nullptr, 0) != 0;
}

bool UsesP2p() {
  static const bool uses = !IsOn("NCCL_P2P_DISABLE");
  return uses;
}

ncclResult_t Communicator::Gather(Request request, cudaStream_t stream) {
  if (const ncclResult_t error = ExpectReady(); error != ncclSuccess) return error;
  if (request.peer < 0 || request.peer >= size_ || SizeOf(request.type) == 0) {
    return Warn(ncclInvalidArgument, "a rank or a type is out of range");
  }
  if (CurrentGpu() != gpu_) Breach("an NCCL communicator is used while another device is current");
  std::shared_ptr<Queue> queue = QueueOf(stream);
  if (!gathered_.empty() && queue != queue_) Breach("the double takes one stream in a group");
  queue_ = std::move(queue);

  const size_t bytes = request.Bytes();
  const bool gathers = request.kind == Kind::kAllGather;
  const bool only_receives =
      request.kind == Kind::kRecv || (request.kind == Kind::kBroadcast && request.peer != rank_);
  request.source.bytes = only_receives ? 0 : bytes;
  const bool only_sends =
      request.kind == Kind::kSend || (request.kind == Kind::kReduce && request.peer != rank_);
  request.target.bytes = only_sends ? 0 : bytes * (gathers ? size_ : 1);
  const bool in_place =
      request.source.Address() == request.target.Address() + (gathers ? rank_ * bytes : 0);
  if (request.source.Overlaps(request.target) && !in_place)
    Breach("NCCL's buffers overlap, and not in place");
  if (std::ranges::any_of(gathered_, [&](const Request& other) {
        return Clash(request, other) || Clash(other, request);
      })) {
    Breach("one call in an NCCL group writes what another uses");
  }
  request.CheckBuffers();
  gathered_.push_back(request);
  return ncclSuccess;
}

ncclResult_t Communicator::Finalize() {
  if (!gathered_.empty() && state_ == State::kReady) Breach("ncclCommFinalize is in a group");
  return Begin(State::kFinalizing);
}

ncclResult_t Communicator::Poll() {
  if (error_ != ncclSuccess) return error_;
  if (InProgress() && ++polls_ > kPollsInProgress) Proceed();
  if (rank_ == 1 && launches_ > NumberSetting("nccl_error_after", INT64_MAX) &&
      ++polls_since_fault_ > kPollsBeforeError) {
    Fail(ncclSystemError, "the network failed");
  }
  CheckPeers();
  if (error_ != ncclSuccess) return error_;
  return InProgress() ? ncclInProgress : ncclSuccess;
}

ncclResult_t Communicator::Destroy() {
  if (state_ != State::kFinalized) Breach("ncclCommDestroy comes without a finished finalize");
  return Abort();
}

ncclResult_t Communicator::Abort() {
  is_aborted_ = true;
  world_.Leave();
  return ncclSuccess;
}

ncclResult_t Communicator::ExpectReady() const {
  if (error_ == ncclSuccess && state_ != State::kReady)
    Breach("an NCCL communicator is used while it is in progress, or finalized");
  return error_;
}

ncclResult_t Communicator::Begin(State state) {
  if (const ncclResult_t error = ExpectReady(); error != ncclSuccess) return error;
  state_ = state;
  polls_ = 0;
  return ncclInProgress;
}

void Communicator::Fail(ncclResult_t error, std::string why) {
  if (error_ == ncclSuccess) error_ = Warn(error, std::move(why));
}

// A rank may receive from itself into the very buffer that it sends.
bool Communicator::Clash(const Request& writer, const Request& other) const {
  const bool to_itself = writer.kind == Kind::kRecv && other.kind == Kind::kSend &&
                         writer.peer == rank_ && other.peer == rank_ &&
                         writer.target.data == other.source.data;
  return writer.target.Overlaps(other.target) ||
         (writer.target.Overlaps(other.source) && !to_itself);
}

void Communicator::Proceed() {
  if (state_ == State::kJoining) {
    if (!world_.IsComplete() || (UsesP2p() && Setting("nccl_hang_init"))) return;
    if (world_.HasDuplicateGpu()) Fail(ncclInvalidUsage, "Duplicate GPU detected");
    state_ = State::kReady;
  } else if (state_ == State::kLaunching) {
    Launch();
    state_ = State::kReady;
  } else if (const DeviceAccess access; Advance(last_)) {
    state_ = State::kFinalized;
  }
}

// A peer that has done its part of every operation may go.
void Communicator::CheckPeers() {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_peer_check_) return;
  next_peer_check_ = now + kPeerCheckInterval;
  for (int peer = 0; peer < size_; ++peer) {
    const auto is_needed = [&] {
      return !world_.IsComplete() || world_.Between(rank_, peer).read < to_write_[peer] ||
             world_.Between(peer, rank_).written < to_read_[peer];
    };
    // is_needed is checked twice, because the peer may do its part and leave in between.
    if (is_needed() && world_.IsGone(peer) && is_needed()) {
      Fail(ncclRemoteError, "rank " + std::to_string(peer) + " closed its connection");
    }
  }
}

Message Communicator::Outgoing(const Request& request, int to) {
  auto* data = static_cast<char*>(const_cast<void*>(request.source.data));
  const size_t bytes =
      request.kind == Kind::kReduce && to != request.peer ? 0 : request.source.bytes;
  const Message message = {&world_.Between(rank_, to), to_write_[to], request.Sign(), data, bytes};
  to_write_[to] += message.Size();
  return message;
}

Message Communicator::Incoming(const Request& request, int from, char* data) {
  const bool is_empty = (request.kind == Kind::kBroadcast && from != request.peer) ||
                        (request.kind == Kind::kReduce && rank_ != request.peer);
  const size_t bytes = is_empty ? 0 : request.Bytes();
  const bool zeros = PathSetting("nccl_zero_always", from, rank_) ||
                     (UsesP2p() && PathSetting("nccl_zero", from, rank_));
  const Message message = {
      &world_.Between(from, rank_), to_read_[from], request.Sign(), data, bytes, true, zeros};
  to_read_[from] += message.Size();
  return message;
}

// A collective has a message from every rank to every rank, if only to compare signatures.
std::shared_ptr<Operation> Communicator::Plan(std::vector<Request> requests) {
  auto operation = std::make_shared<Operation>(std::move(requests));
  for (const Request& request : operation->requests) {
    char* target = request.Target();
    const bool sums = request.kind == Kind::kAllReduce ||
                      (request.kind == Kind::kReduce && request.peer == rank_);
    if (sums) {
      operation->sums.push_back(
          {request, std::make_unique_for_overwrite<char[]>(size_ * request.Bytes())});
      target = operation->sums.back().terms.get();
    }
    const size_t stride = sums || request.kind == Kind::kAllGather ? request.Bytes() : 0;
    for (int peer = 0; peer < size_; ++peer) {
      if (!request.IsCollective() && peer != request.peer) continue;
      if (request.kind != Kind::kRecv) operation->messages.push_back(Outgoing(request, peer));
      if (request.kind != Kind::kSend)
        operation->messages.push_back(Incoming(request, peer, target + peer * stride));
    }
  }
  if (to_write_[rank_] != to_read_[rank_])
    Breach("a rank's sends to itself differ from its receives in that group");
  return operation;
}

// As in NCCL, a communicator's operations keep their order even on different streams.
void Communicator::Launch() {
  const bool hangs = ++launches_ > std::min(NumberSetting("nccl_hang_after", INT64_MAX),
                                            NumberSetting("nccl_error_after", INT64_MAX));
  last_ = Push(queue_, [self = shared_from_this(), operation = Plan(std::exchange(gathered_, {})),
                        previous = last_, hangs] {
    for (const Request& request : operation->requests) request.CheckBuffers();
    if (self->is_aborted_) {
      for (const Request& request : operation->requests)
        Scribble(request.Target(), request.target.bytes);
      return true;
    }
    return Advance(previous) && !hangs && self->error_ == ncclSuccess &&
           operation->Step(self->size_);
  });
}

}  // namespace lockstep::doubles::nccl
