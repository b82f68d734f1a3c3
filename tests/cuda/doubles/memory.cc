// The CUDA runtime's memory. All of a process's device memory is in one file, the arena, so that
// one call protects it and another process can map it.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda/doubles/range.h"
#include "tests/cuda/doubles/runtime.h"

namespace lockstep::doubles {
namespace {

constexpr size_t kArenaBytes = size_t{32} << 30;
constexpr size_t kAlignment = 256;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

enum class Kind { kDevice, kPinned, kRegistered, kOpened };

struct Allocation {
  Kind kind;
  char* data;
  size_t bytes;
  int gpu;
  // Another mapping of the same memory. It is never protected, and is shared even where stores
  // vanish.
  char* backing;
  uint64_t serial;  // Distinguishes this allocation from a later one at the same address.
};

// The content of a cudaIpcMemHandle_t.
struct Export {
  pid_t pid;
  int file, gpu;
  size_t offset, bytes;
};

char* Map(size_t bytes, int protection, int sharing, int file) {
  void* data = mmap(nullptr, bytes, protection, sharing | MAP_NORESERVE, file, 0);
  if (data == MAP_FAILED) Breach("the double cannot map device memory");
  return static_cast<char*>(data);
}

// Adds a margin, which stays poisoned unless something writes past the end.
size_t Padded(size_t bytes) { return (bytes + 2 * kAlignment - 1) / kAlignment * kAlignment; }

std::atomic<size_t> most_device_bytes = 0, pageable_bytes = 0;

void ReportBytes() {
  if (!Setting("count_bytes")) return;
  std::fprintf(stderr, "doubles: %zu bytes at most\ndoubles: %zu bytes to pageable memory\n",
               most_device_bytes.load(), pageable_bytes.load());
}

class Memory {
 public:
  static Memory& Get() {
    static auto* const memory = new Memory;
    return *memory;
  }

  void CountAccess(int change) {
    const std::lock_guard lock(mutex_);
    accesses_ += change;
    Protect();
  }

  size_t FreeBytes() {
    const std::lock_guard lock(mutex_);
    return Room();
  }

  cudaError_t Allocate(void** data, size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > Room()) return cudaErrorMemoryAllocation;
    size_t offset = 0;
    for (const auto& [start, other] : live_) {
      if (other.kind != Kind::kDevice) continue;
      if (offset + Padded(bytes) <= OffsetOf(other)) break;
      offset = OffsetOf(other) + Padded(other.bytes);
    }
    if (offset + Padded(bytes) > kArenaBytes) return cudaErrorMemoryAllocation;
    Scribble(backing_ + offset, Padded(bytes));
    most_device_bytes = std::max(most_device_bytes.load(), used_[CurrentGpu()] += bytes);
    *data = Add({Kind::kDevice, arena_ + offset, bytes, CurrentGpu(), backing_ + offset});
    return cudaSuccess;
  }

  cudaError_t Pin(void** data, size_t bytes) {
    if (bytes > kArenaBytes) return cudaErrorMemoryAllocation;
    auto* host = static_cast<char*>(std::aligned_alloc(kAlignment, Padded(bytes)));
    if (host == nullptr) return cudaErrorMemoryAllocation;
    Scribble(host, Padded(bytes));
    const std::lock_guard lock(mutex_);
    *data = Add({Kind::kPinned, host, bytes, CurrentGpu(), host});
    return cudaSuccess;
  }

  cudaError_t Register(char* data, size_t bytes) {
    if (Setting("no_registering")) return cudaErrorNotSupported;
    if (TouchesAllocation({data, bytes})) return cudaErrorHostMemoryAlreadyRegistered;
    const std::lock_guard lock(mutex_);
    Add({Kind::kRegistered, data, bytes, CurrentGpu(), data});
    return cudaSuccess;
  }

  void Unregister(void* data) {
    const std::lock_guard lock(mutex_);
    Remove(data, Kind::kRegistered);
  }

  // Does not wait for queued work, which CUDA may or may not.
  void Free(void* data, Kind kind) {
    if (data == nullptr) return;
    const std::lock_guard lock(mutex_);
    const Allocation old = Remove(data, kind);
    if (std::any_of(old.backing + old.bytes, old.backing + Padded(old.bytes),
                    [](char byte) { return byte != '\xff'; })) {
      Breach("something wrote past the end of an allocation");
    }
    Scribble(old.backing, old.bytes);
    if (kind == Kind::kPinned) {
      std::free(data);
    } else {
      used_[old.gpu] -= old.bytes;
    }
  }

  std::optional<Export> Share(void* data) {
    const std::optional<Allocation> found = Find(data);
    if (!found || found->kind != Kind::kDevice || found->data != data) return std::nullopt;
    return Export{getpid(), file_, found->gpu, OffsetOf(*found), found->bytes};
  }

  // Maps the other process's arena from its start. A private mapping simulates stores that vanish.
  cudaError_t Open(void** data, const Export& from) {
    const int gpu = CurrentGpu();
    if (from.pid == getpid()) return cudaErrorDeviceUninitialized;
    if (from.gpu != gpu && Setting("no_peers")) return cudaErrorPeerAccessUnsupported;
    const std::string path =
        "/proc/" + std::to_string(from.pid) + "/fd/" + std::to_string(from.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return cudaErrorInvalidResourceHandle;
    const int sharing = PathSetting("bad_store", gpu, from.gpu) ? MAP_PRIVATE : MAP_SHARED;
    const size_t end = from.offset + from.bytes;
    const std::lock_guard lock(mutex_);
    char* view = Map(end, protection_, sharing, file);
    char* backing = Map(end, kReadWrite, MAP_SHARED, file);
    close(file);
    views_[view] = end;
    *data = Add({Kind::kOpened, view + from.offset, from.bytes, from.gpu, backing + from.offset});
    return cudaSuccess;
  }

  void Close(void* data) {
    const std::lock_guard lock(mutex_);
    const Allocation old = Remove(data, Kind::kOpened);
    const auto [view, end] = *std::prev(views_.upper_bound(old.data));
    views_.erase(view);
    munmap(view, end);
    munmap(old.backing - (old.data - view), end);
  }

  // The allocation that holds this byte.
  std::optional<Allocation> Find(const void* data) {
    const auto* byte = static_cast<const char*>(data);
    const std::lock_guard lock(mutex_);
    const auto after = live_.upper_bound(byte);
    if (after == live_.begin()) return std::nullopt;
    const Allocation& before = std::prev(after)->second;
    return byte < before.data + before.bytes ? std::optional(before) : std::nullopt;
  }

  bool TouchesAllocation(const Range& range) {
    const std::lock_guard lock(mutex_);
    return range.Overlaps({arena_, kArenaBytes}) ||
           std::ranges::any_of(live_, [&](const auto& entry) {
             return range.Overlaps({entry.second.data, entry.second.bytes});
           });
  }

 private:
  Memory() : file_(memfd_create("device memory", MFD_CLOEXEC)) {
    if (ftruncate(file_, kArenaBytes) != 0) Breach("the double cannot make device memory");
    arena_ = Map(kArenaBytes, protection_, MAP_SHARED, file_);
    backing_ = Map(kArenaBytes, kReadWrite, MAP_SHARED, file_);
    views_[arena_] = kArenaBytes;
    std::atexit(ReportBytes);
  }

  size_t OffsetOf(const Allocation& allocation) const { return allocation.data - arena_; }

  size_t Room() {
    const size_t most = std::min(NumberSetting("free", GpuBytes()), GpuBytes());
    return most - std::min(most, used_[CurrentGpu()]);
  }

  void* Add(Allocation allocation) {
    allocation.serial = ++last_serial_;
    live_.emplace(allocation.data, allocation);
    Protect();
    return allocation.data;
  }

  Allocation Remove(void* data, Kind kind) {
    const auto node = live_.extract(static_cast<char*>(data));
    if (node.empty() || node.mapped().kind != kind) {
      Breach("memory is released twice, or by the wrong function");
    }
    return node.mapped();
  }

  void Protect() {
    const int wanted = accesses_ > 0 || Setting("exposed") ? kReadWrite : PROT_NONE;
    if (std::exchange(protection_, wanted) == wanted) return;
    for (const auto& [view, bytes] : views_) {
      if (mprotect(view, bytes, wanted) != 0) Breach("the double cannot protect device memory");
    }
  }

  const int file_;
  char* arena_;
  char* backing_;
  std::mutex mutex_;
  std::map<const char*, Allocation> live_;
  std::map<char*, size_t> views_;  // The protected mappings and their sizes.
  std::map<int, size_t> used_;     // By GPU.
  uint64_t last_serial_ = 0;
  int accesses_ = 0;
  int protection_ = PROT_NONE;
};

bool Holds(const Allocation& allocation, const void* data, size_t bytes) {
  return bytes <= allocation.bytes - (static_cast<const char*>(data) - allocation.data);
}

// One side of a copy, or the target of a memset.
class Operand {
 public:
  Operand(const void* data, size_t bytes)
      : data_(static_cast<char*>(const_cast<void*>(data))), home_(Memory::Get().Find(data)) {
    if (home_ ? !Holds(*home_, data, bytes) : Memory::Get().TouchesAllocation({data, bytes})) {
      Breach("a copy or memset does not lie in one allocation");
    }
  }

  bool Pageable() const { return !home_; }

  // Returns whether this is another process's memory, opened over a path that has this fault.
  bool Suffers(std::string_view fault) const {
    return home_ && home_->kind == Kind::kOpened && PathSetting(fault, CurrentGpu(), home_->gpu);
  }

  // Returns the address that queued work uses.
  char* Data() const {
    if (!home_) return data_;
    const std::optional<Allocation> now = Memory::Get().Find(data_);
    if (!now || now->serial != home_->serial)
      Breach("memory is released under a queued copy or memset");
    return home_->kind == Kind::kOpened ? home_->backing + (data_ - home_->data) : data_;
  }

 private:
  char* data_;
  std::optional<Allocation> home_;
};

cudaError_t Copy(const Operand& target, const Operand& source, size_t bytes, cudaStream_t stream) {
  // With `exposed`, any address may be device memory, so queued work may still write to a pageable
  // source.
  const bool blocks = target.Pageable() || (source.Pageable() && Setting("exposed"));
  if (target.Pageable()) pageable_bytes += bytes;
  std::vector<char> snapshot;
  if (source.Pageable() && !blocks) snapshot.assign(source.Data(), source.Data() + bytes);
  const bool hangs = target.Suffers("hang_copy"), zeros = target.Suffers("bad_copy");
  const Point end = Push(QueueOf(stream), [=, snapshot = std::move(snapshot)] {
    if (hangs) return false;
    if (zeros) {
      std::memset(target.Data(), 0, bytes);
    } else {
      std::memcpy(target.Data(), snapshot.empty() ? source.Data() : snapshot.data(), bytes);
    }
    return true;
  });
  return blocks ? Await({end}) : cudaSuccess;
}

}  // namespace

DeviceAccess::DeviceAccess() { Memory::Get().CountAccess(1); }
DeviceAccess::~DeviceAccess() { Memory::Get().CountAccess(-1); }

bool IsDeviceMemory(const void* data, size_t bytes) {
  if (Setting("exposed")) return true;
  const std::optional<Allocation> found = Memory::Get().Find(data);
  return found && (found->kind == Kind::kDevice || found->kind == Kind::kOpened) &&
         Holds(*found, data, bytes);
}

extern "C" {

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  *devPtr = nullptr;
  return Call([&] { return size == 0 ? cudaSuccess : Memory::Get().Allocate(devPtr, size); });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned int /*flags*/) {
  *pHost = nullptr;
  return Call([&] { return size == 0 ? cudaSuccess : Memory::Get().Pin(pHost, size); });
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned int /*flags*/) {
  return Call([&] { return Memory::Get().Register(static_cast<char*>(ptr), size); });
}

cudaError_t cudaHostUnregister(void* ptr) {
  return Call([&] { Memory::Get().Unregister(ptr); });
}

cudaError_t cudaFree(void* devPtr) {
  return Call([&] { Memory::Get().Free(devPtr, Kind::kDevice); });
}

cudaError_t cudaFreeHost(void* ptr) {
  return Call([&] { Memory::Get().Free(ptr, Kind::kPinned); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Call([&] {
    *free = Memory::Get().FreeBytes();
    *total = GpuBytes();
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return Call([&] {
    if (kind != cudaMemcpyDefault) Breach("the double copies only with cudaMemcpyDefault");
    if (count == 0) return cudaSuccess;
    if (dst == nullptr || src == nullptr) return cudaErrorInvalidValue;
    if (Range{dst, count}.Overlaps({src, count})) Breach("the two sides of a copy overlap");
    return Copy({dst, count}, {src, count}, count, stream);
  });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return Call([&] {
    if (count == 0) return;
    const Operand target(devPtr, count);
    if (target.Pageable() && !Setting("exposed")) Breach("a memset is of pageable memory");
    Enqueue(stream, [=] {
      std::memset(target.Data(), value, count);
      return true;
    });
  });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* devPtr) {
  return Call([&] {
    const std::optional<Export> shared = Memory::Get().Share(devPtr);
    if (!shared) return cudaErrorInvalidValue;
    static_assert(sizeof(Export) <= sizeof(*handle));
    // Newlines in the handle catch code that treats it as text.
    std::memset(handle, '\n', sizeof(*handle));
    std::memcpy(handle, &*shared, sizeof(Export));
    return cudaSuccess;
  });
}

cudaError_t cudaIpcOpenMemHandle(void** devPtr, cudaIpcMemHandle_t handle, unsigned int flags) {
  return Call([&] {
    if (flags != cudaIpcMemLazyEnablePeerAccess) return cudaErrorInvalidValue;
    Export from{};
    std::memcpy(&from, &handle, sizeof(from));
    return Memory::Get().Open(devPtr, from);
  });
}

cudaError_t cudaIpcCloseMemHandle(void* devPtr) {
  return Call([&] { Memory::Get().Close(devPtr); });
}

}  // extern "C"

}  // namespace lockstep::doubles
