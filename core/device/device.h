// A device gives memory and streams. It knows no op: kernels live in the registry.

#ifndef LOCKSTEP_CORE_DEVICE_DEVICE_H_
#define LOCKSTEP_CORE_DEVICE_DEVICE_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/device/buffer.h"
#include "core/device/precision.h"

namespace lockstep {

// A point in a stream's work. One that was never recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;

  // Blocks the calling thread until the latest recording is reached.
  virtual absl::Status Synchronize() = 0;
};

// Work that runs in order, perhaps long after the call that queued it returned. Different streams
// have no order among them but through events; use Region rather than Record and Wait directly.
// One thread at a time may use a stream.
class Stream {
 public:
  virtual ~Stream() = default;

  // Either side may be this device's memory or host memory.
  virtual absl::Status Copy(void* target, const void* source, size_t bytes) = 0;
  virtual absl::Status Zero(void* target, size_t bytes) = 0;
  // Of the device's memory, as checksum.h defines it, into pinned memory.
  virtual absl::Status Checksum(const void* data, size_t bytes, uint64_t* result) = 0;

  virtual absl::Status Record(Event& event) = 0;
  // Holds back later work until the event's latest recording, as of this call, is reached.
  virtual absl::Status Wait(Event& event) = 0;

  // Blocks the calling thread until all queued work is done.
  virtual absl::Status Synchronize() = 0;
};

struct DeviceInfo {
  std::string kind;  // Selects the kernels: "cpu".
  std::string name;  // For people and the metrics.
  // Streams do their work inside the call that queues it, on the caller's own cores.
  bool runs_inline = false;
  int threads = 1;  // As in DeviceOptions.
  // The kind of hardware and the kernels' libraries: all that can change a result's last bits.
  std::string processor;
  bool has_host_memory = false;  // The host may touch what it allocates.
  std::string bus_id;            // Empty if it has none, like the next.
  std::string uuid;

  std::string Label() const { return bus_id.empty() ? name : name + " at " + bus_id; }
};

// Marks a RESOURCE_EXHAUSTED as a lack of a device's own memory, which no communicator can help.
inline constexpr std::string_view kDeviceMemoryMark = "lockstep/device-memory";
inline absl::Status OutOfDeviceMemory(std::string_view message) {
  absl::Status status = absl::ResourceExhaustedError(message);
  status.SetPayload(kDeviceMemoryMark, {});
  return status;
}
inline bool IsOutOfDeviceMemory(const absl::Status& status) {
  return status.GetPayload(kDeviceMemoryMark).has_value();
}

// Thread-safe. It must outlive all that it gives out.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // Aligned to kTensorAlignment, with undefined contents. Only streams and kernels may touch it.
  virtual absl::StatusOr<Buffer> Allocate(size_t bytes) = 0;
  // Host memory that streams can copy to and from without blocking.
  virtual absl::StatusOr<Buffer> AllocatePinned(size_t bytes) = 0;

  // `purpose` names it in diagnostics.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(std::string_view purpose) = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> NewEvent() = 0;

  // Whether the hardware has failed in a way that only a new process can get over.
  virtual bool IsLost() { return false; }
};

struct DeviceOptions {
  int local_rank = 0;  // Among the ranks on this machine.
  int threads = 1;     // Host threads that kernels may use.
  Precision precision = Precision::kFp32;
  bool deterministic = false;  // Kernels must give the same bits every time.
};

// The devices of one kind that this process can see. Local rank r takes device r, round and round.
struct Inventory {
  std::vector<std::string> devices;  // Their labels, each perhaps with more after a comma.
  // How each pair is connected, in the words of `nvidia-smi topo -m`: "PIX", "SYS".
  std::vector<std::vector<std::string>> topology;
  std::vector<std::pair<std::string, std::string>> facts;  // Such as the driver's version.
  std::vector<std::string> advice_for_bad_links;
  std::vector<uint64_t> memory_bytes;  // By device. Empty if unknown.
};

// The registry's entry for a kind of device.
struct DeviceDef {
  static constexpr std::string_view kKind = "device";

  int priority = 0;  // `auto` takes the highest.
  std::function<absl::StatusOr<std::unique_ptr<Device>>(const DeviceOptions&)> open;
  // Null if all ranks share the host's processor. NOT_FOUND if there is none. The launcher calls it
  // in a process that it then discards.
  std::function<absl::StatusOr<Inventory>()> list;
  std::vector<Precision> precisions = {Precision::kFp32};
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_DEVICE_H_
