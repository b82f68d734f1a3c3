#include "tests/cuda/doubles/nccl_operation.h"

#include <algorithm>
#include <cstring>

namespace lockstep::doubles::nccl {
namespace {

template <typename T>
void Add(void* sums, const void* terms, size_t count) {
  for (size_t i = 0; i < count; ++i) static_cast<T*>(sums)[i] += static_cast<const T*>(terms)[i];
}

// Returns null for a type that the double cannot sum. Integers wrap.
auto AdderOf(ncclDataType_t type) -> void (*)(void*, const void*, size_t) {
  if (type == ncclFloat32) return Add<float>;
  if (type == ncclFloat64) return Add<double>;
  if (type == ncclInt32) return Add<uint32_t>;
  return type == ncclInt64 ? Add<uint64_t> : nullptr;
}

}  // namespace

size_t SizeOf(ncclDataType_t type) {
  if (type == ncclInt8 || type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4;
  return type == ncclInt64 || type == ncclUint64 || type == ncclFloat64 ? 8 : 0;
}

bool CanSum(ncclDataType_t type) { return AdderOf(type) != nullptr; }

bool Message::Move() {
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

bool Operation::Step(int ranks) {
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

}  // namespace lockstep::doubles::nccl
