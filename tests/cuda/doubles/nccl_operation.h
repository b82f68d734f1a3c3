// How NCCL's double moves data. A request is one call of a collective, ncclSend or ncclRecv. An
// operation is what goes on the stream: one request, or a group's. It consists of messages, each a
// signature and then a payload, and ends when its peers have read all that it sent.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_OPERATION_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_OPERATION_H_

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "tests/cuda/doubles/nccl_world.h"
#include "tests/cuda/doubles/range.h"

namespace lockstep::doubles::nccl {

// Returns 0 for a type that the double lacks.
size_t SizeOf(ncclDataType_t type);
bool CanSum(ncclDataType_t type);

enum class Kind { kAllReduce, kReduce, kBroadcast, kAllGather, kSend, kRecv };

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
  int peer;  // For a broadcast or a reduction, this is the root.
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
  uint64_t start;  // The message's position in the channel.
  Signature signature;
  char* payload;
  size_t bytes;
  bool is_incoming, arrives_as_zeros;
  Signature passing = signature;  // The signature that is written to the channel, or read from it.
  size_t moved = 0;

  size_t Size() const { return sizeof(Signature) + bytes; }
  bool IsDelivered() const { return channel->read >= start + Size(); }

  // Returns whether any bytes moved.
  bool Move();
};

struct Operation {
  struct Sum {
    Request request;
    std::unique_ptr<char[]> terms;  // By rank.
  };

  std::vector<Request> requests;
  std::vector<Message> messages;
  std::vector<Sum> sums;

  // Returns whether the operation has finished. NCCL promises no order of summation, so this does
  // not sum in rank order.
  bool Step(int ranks);
};

}  // namespace lockstep::doubles::nccl

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_OPERATION_H_
