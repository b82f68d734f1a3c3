// A double of NCCL, for non-blocking communicators. A request is one call of a collective, ncclSend
// or ncclRecv. An operation is what goes on the stream: one request, or a group's. It consists of
// messages, each a signature and then a payload, and ends when its peers have read all that it
// sent.

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda/doubles/nccl_world.h"
#include "tests/cuda/doubles/numbers.h"
#include "tests/cuda/doubles/runtime.h"

namespace lockstep::doubles {
namespace {

constexpr int kPollsInProgress = 2;
constexpr int kPollsBeforeError = 3;
constexpr auto kPeerCheckInterval = std::chrono::milliseconds(5);

std::mutex last_error_mutex;
auto& last_error = *new std::string;

ncclResult_t Warn(ncclResult_t error, std::string why) {
  const std::lock_guard lock(last_error_mutex);
  last_error = std::move(why);
  return error;
}

bool IsOn(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::strtol(value, nullptr, 0) != 0;
}

bool UsesP2p() {
  static const bool uses = !IsOn("NCCL_P2P_DISABLE");
  return uses;
}

// 0 for a type that the double lacks.
size_t SizeOf(ncclDataType_t type) {
  if (type == ncclInt8 || type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4;
  return type == ncclInt64 || type == ncclUint64 || type == ncclFloat64 ? 8 : 0;
}

template <typename T>
void Add(void* sums, const void* terms, size_t count) {
  for (size_t i = 0; i < count; ++i) static_cast<T*>(sums)[i] += static_cast<const T*>(terms)[i];
}

// Null for a type that the double cannot sum. Integers wrap.
auto AdderOf(ncclDataType_t type) -> void (*)(void*, const void*, size_t) {
  if (type == ncclFloat32) return Add<float>;
  if (type == ncclFloat64) return Add<double>;
  if (type == ncclInt32) return Add<uint32_t>;
  return type == ncclInt64 ? Add<uint64_t> : nullptr;
}

enum class Kind { kAllReduce, kBroadcast, kAllGather, kSend, kRecv };

// What both ends of a message must agree on.
struct Signature {
  Kind kind;
  ncclDataType_t type;
  size_t count;
  int root;

  bool operator==(const Signature&) const = default;
};

struct Request {
  Kind kind;
  ncclDataType_t type;
  size_t count;
  int peer;  // Or the root.
  Range source, target;

  size_t Bytes() const { return count * SizeOf(type); }
  char* Target() const { return static_cast<char*>(const_cast<void*>(target.data)); }
  bool IsCollective() const { return kind != Kind::kSend && kind != Kind::kRecv; }
  Signature Sign() const {
    return {IsCollective() ? kind : Kind::kSend, type, count, IsCollective() ? peer : 0};
  }

  void CheckBuffers() const {
    source.CheckOnDevice("NCCL's send buffer", SizeOf(type));
    target.CheckOnDevice("NCCL's receive buffer", SizeOf(type));
  }
};

struct Message {
  Channel* channel;
  uint64_t start;  // In the channel.
  Signature signature;
  char* payload;
  size_t bytes;
  bool is_incoming, arrives_as_zeros;
  Signature passing = signature;  // Goes into the channel, or comes out of it.
  size_t moved = 0;

  size_t Size() const { return sizeof(Signature) + bytes; }
  bool IsDelivered() const { return channel->read >= start + Size(); }

  // Gives whether anything moved.
  bool Move() {
    if (moved == Size()) return false;
    const bool in_payload = moved >= sizeof(Signature);
    char* data = in_payload ? payload + (moved - sizeof(Signature))
                            : reinterpret_cast<char*>(&passing) + moved;
    const size_t wanted = (in_payload ? Size() : sizeof(Signature)) - moved;
    const size_t count = is_incoming ? channel->Read(start + moved, data, wanted)
                                     : channel->Write(start + moved, data, wanted);
    if (in_payload && arrives_as_zeros) std::memset(data, 0, count);
    moved += count;
    if (moved == sizeof(Signature) && passing != signature) Breach("the ranks' NCCL calls differ");
    return count > 0;
  }
};

struct Operation {
  struct Sum {
    Request request;
    std::unique_ptr<char[]> terms;  // By rank.
  };

  std::vector<Request> requests;
  std::vector<Message> messages;
  std::vector<Sum> sums;

  // Gives whether it has finished. NCCL promises no order of summation, so this is not rank order.
  bool Step(int ranks) {
    for (bool moved = true; moved;) {
      moved = false;
      for (Message& message : messages) moved |= message.Move();
    }
    if (!std::ranges::all_of(messages, &Message::IsDelivered)) return false;
    for (const auto& [request, terms] : sums) {
      const size_t bytes = request.Bytes();
      std::copy_n(&terms[(ranks - 1) * bytes], bytes, request.Target());
      for (int rank = ranks - 2; rank >= 0; --rank) {
        AdderOf(request.type)(request.Target(), &terms[rank * bytes], request.count);
      }
    }
    return true;
  }
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const std::string& name, int size, int rank)
      : size_(size),
        rank_(rank),
        gpu_(CurrentGpu()),
        world_(name, size, rank, gpu_),
        to_write_(size),
        to_read_(size) {}

  template <typename Body>
  static ncclResult_t Enter(ncclComm_t handle, const Body& body) {
    const std::shared_ptr<Communicator> self =
        *Handles<std::shared_ptr<Communicator>>::Find(handle);
    if (self->is_entered_.exchange(true)) Breach("two threads are inside one NCCL communicator");
    const ncclResult_t result = body(*self);
    self->is_entered_ = false;
    return result;
  }

  // Adds to the operation that Submit starts. The buffers of `request` have no sizes yet.
  ncclResult_t Gather(Request request, cudaStream_t stream) {
    if (const ncclResult_t error = ExpectReady(); error != ncclSuccess) return error;
    if (request.peer < 0 || request.peer >= size_ || SizeOf(request.type) == 0) {
      return Warn(ncclInvalidArgument, "a rank or a type is out of range");
    }
    if (CurrentGpu() != gpu_)
      Breach("an NCCL communicator is used while another device is current");
    std::shared_ptr<Queue> queue = QueueOf(stream);
    if (!gathered_.empty() && queue != queue_) Breach("the double takes one stream in a group");
    queue_ = std::move(queue);

    const size_t bytes = request.Bytes();
    const bool gathers = request.kind == Kind::kAllGather;
    const bool only_receives =
        request.kind == Kind::kRecv || (request.kind == Kind::kBroadcast && request.peer != rank_);
    request.source.bytes = only_receives ? 0 : bytes;
    request.target.bytes = request.kind == Kind::kSend ? 0 : bytes * (gathers ? size_ : 1);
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

  ncclResult_t Submit() { return Begin(State::kLaunching); }

  ncclResult_t Finalize() {
    if (!gathered_.empty() && state_ == State::kReady) Breach("ncclCommFinalize is in a group");
    return Begin(State::kFinalizing);
  }

  ncclResult_t Poll() {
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

  ncclResult_t Destroy() {
    if (state_ != State::kFinalized) Breach("ncclCommDestroy comes without a finished finalize");
    return Abort();
  }

  ncclResult_t Abort() {
    is_aborted_ = true;
    world_.Leave();
    return ncclSuccess;
  }

 private:
  enum class State { kJoining, kReady, kLaunching, kFinalizing, kFinalized };

  bool InProgress() const { return state_ != State::kReady && state_ != State::kFinalized; }

  ncclResult_t ExpectReady() const {
    if (error_ == ncclSuccess && state_ != State::kReady)
      Breach("an NCCL communicator is used while it is in progress, or finalized");
    return error_;
  }

  ncclResult_t Begin(State state) {
    if (const ncclResult_t error = ExpectReady(); error != ncclSuccess) return error;
    state_ = state;
    polls_ = 0;
    return ncclInProgress;
  }

  void Fail(ncclResult_t error, std::string why) {
    if (error_ == ncclSuccess) error_ = Warn(error, std::move(why));
  }

  // A rank may receive from itself into the very buffer that it sends.
  bool Clash(const Request& writer, const Request& other) const {
    const bool to_itself = writer.kind == Kind::kRecv && other.kind == Kind::kSend &&
                           writer.peer == rank_ && other.peer == rank_ &&
                           writer.target.data == other.source.data;
    return writer.target.Overlaps(other.target) ||
           (writer.target.Overlaps(other.source) && !to_itself);
  }

  void Proceed() {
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
  void CheckPeers() {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_peer_check_) return;
    next_peer_check_ = now + kPeerCheckInterval;
    for (int peer = 0; peer < size_; ++peer) {
      const auto is_needed = [&] {
        return !world_.IsComplete() || world_.Between(rank_, peer).read < to_write_[peer] ||
               world_.Between(peer, rank_).written < to_read_[peer];
      };
      // Asked twice, because it may do its part and go in between.
      if (is_needed() && world_.IsGone(peer) && is_needed()) {
        Fail(ncclRemoteError, "rank " + std::to_string(peer) + " closed its connection");
      }
    }
  }

  Message Outgoing(const Request& request, int to) {
    auto* data = static_cast<char*>(const_cast<void*>(request.source.data));
    const Message message = {&world_.Between(rank_, to), to_write_[to], request.Sign(), data,
                             request.source.bytes};
    to_write_[to] += message.Size();
    return message;
  }

  Message Incoming(const Request& request, int from, char* data) {
    const size_t bytes =
        request.kind == Kind::kBroadcast && from != request.peer ? 0 : request.Bytes();
    const bool zeros = PathSetting("nccl_zero_always", from, rank_) ||
                       (UsesP2p() && PathSetting("nccl_zero", from, rank_));
    const Message message = {
        &world_.Between(from, rank_), to_read_[from], request.Sign(), data, bytes, true, zeros};
    to_read_[from] += message.Size();
    return message;
  }

  // A collective has a message from every rank to every rank, if only to compare signatures.
  std::shared_ptr<Operation> Plan(std::vector<Request> requests) {
    auto operation = std::make_shared<Operation>(std::move(requests));
    for (const Request& request : operation->requests) {
      char* target = request.Target();
      const bool sums = request.kind == Kind::kAllReduce;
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
  void Launch() {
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

  const int size_, rank_, gpu_;
  World world_;
  std::atomic<bool> is_entered_ = false, is_aborted_ = false;
  std::atomic<ncclResult_t> error_ = ncclSuccess;
  State state_ = State::kJoining;
  int64_t polls_ = 0, polls_since_fault_ = 0, launches_ = 0;
  std::chrono::steady_clock::time_point next_peer_check_;
  std::vector<uint64_t> to_write_, to_read_;  // By peer: where all launched operations end.
  std::vector<Request> gathered_;
  std::shared_ptr<Queue> queue_;  // For `gathered_`.
  Point last_;
};

using Communicators = Handles<std::shared_ptr<Communicator>>;

thread_local int group_depth = 0;
thread_local ncclComm_t group_communicator = nullptr;

ncclResult_t Issue(const Request& request, ncclComm_t handle, cudaStream_t stream) {
  return Communicator::Enter(handle, [&](Communicator& communicator) {
    if (const ncclResult_t error = communicator.Gather(request, stream); error != ncclSuccess)
      return error;
    if (group_depth == 0) return communicator.Submit();
    const ncclComm_t other = std::exchange(group_communicator, handle);
    if (other != nullptr && other != handle) Breach("the double takes one communicator in a group");
    return ncclSuccess;
  });
}

ncclResult_t Release(ncclComm_t handle, ncclResult_t (Communicator::*end)()) {
  if (handle == nullptr) return ncclSuccess;
  return Communicator::Enter(handle, [&](Communicator& communicator) {
    Communicators::Destroy(handle);
    return (communicator.*end)();
  });
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  *uniqueId = {};
  World::NewName().copy(uniqueId->internal, sizeof(uniqueId->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  if (config == nullptr || config->blocking != 0 || IsOn("NCCL_COMM_BLOCKING")) {
    Breach("a blocking NCCL communicator cannot be aborted safely");
  }
  if (group_depth > 0) Breach("the double takes no init in a group");
  const std::string name(commId.internal, strnlen(commId.internal, sizeof(commId.internal)));
  if (!name.starts_with("nccl-")) Breach("a unique id does not come from ncclGetUniqueId");
  *comm = nullptr;
  if (rank < 0 || rank >= nranks) return Warn(ncclInvalidArgument, "the rank is out of range");
  if (const cudaError_t error = StandingError(); error != cudaSuccess) {
    return Warn(ncclUnhandledCudaError, cudaGetErrorString(error));
  }
  Communicators::Create(comm, std::make_shared<Communicator>(name, nranks, rank));
  if (UsesP2p() && rank == 1 && Setting("nccl_crash")) std::raise(SIGSEGV);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  *asyncError = Communicator::Enter(comm, std::mem_fn(&Communicator::Poll));
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  if (op != ncclSum || AdderOf(datatype) == nullptr) Breach("the double lacks this reduction");
  return Issue({Kind::kAllReduce, datatype, count, 0, {sendbuff}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return Issue({Kind::kBroadcast, datatype, count, root, {sendbuff}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return Issue({Kind::kAllGather, datatype, sendcount, 0, {sendbuff}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Issue({Kind::kSend, datatype, count, peer, {sendbuff}, {}}, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Issue({Kind::kRecv, datatype, count, peer, {}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return Warn(ncclInvalidUsage, "no group is open");
  if (--group_depth > 0 || group_communicator == nullptr) return ncclSuccess;
  return Communicator::Enter(std::exchange(group_communicator, nullptr),
                             std::mem_fn(&Communicator::Submit));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return Communicator::Enter(comm, std::mem_fn(&Communicator::Finalize));
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return Release(comm, &Communicator::Destroy); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const ncclResult_t result = Release(comm, &Communicator::Abort);
  while (Setting("nccl_hang_abort")) pause();
  return result;
}

const char* ncclGetErrorString(ncclResult_t result) {
  static constexpr std::array<const char*, 8> kTexts = {
      "no error",
      "unhandled cuda error",
      "unhandled system error",
      "internal error",
      "invalid argument",
      "invalid usage",
      "remote process exited or there was a network error",
      "NCCL operation in progress"};
  return static_cast<size_t>(result) < kTexts.size() ? kTexts[result] : "unknown result code";
}

// As in NCCL, the text is the process's and not the communicator's.
const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string copy;
  const std::lock_guard lock(last_error_mutex);
  copy = last_error;
  return copy.c_str();
}

}  // extern "C"

}  // namespace lockstep::doubles
