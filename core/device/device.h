// A device provides memory and streams. It has no ops, because kernels live in the registry.

#ifndef LOCKSTEP_CORE_DEVICE_DEVICE_H_
#define LOCKSTEP_CORE_DEVICE_DEVICE_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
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

// A queue of work that runs in order, perhaps long after the call that queued it returned. Only
// events order the work of different streams; use Region rather than Record and Wait directly. One
// thread at a time may use a stream.
class Stream {
 public:
  virtual ~Stream() = default;

  // Either side may be this device's memory or host memory.
  virtual absl::Status Copy(void* target, const void* source, size_t bytes) = 0;
  virtual absl::Status Zero(void* target, size_t bytes) = 0;
  // Computes the checksum of checksum.h over device memory. `result` must be in pinned memory.
  virtual absl::Status Checksum(const void* data, size_t bytes, uint64_t* result) = 0;

  virtual absl::Status Record(Event& event) = 0;
  // Holds back later work until the event's latest recording, as of this call, is reached.
  virtual absl::Status Wait(Event& event) = 0;

  // Blocks the calling thread until all queued work is done.
  virtual absl::Status Synchronize() = 0;

  // Calls `enqueue`, which may only queue work. By the end of the next Synchronize, `note` is told
  // when the stream began and ended that work, on Timeline's clock. By default this waits for it.
  using TimeNote = std::function<void(int64_t start, int64_t end)>;
  virtual absl::Status Time(absl::FunctionRef<absl::Status()> enqueue, TimeNote note);
};

struct DeviceInfo {
  std::string kind;  // Selects the kernels: "cpu".
  std::string name;  // The name shown to users and in the metrics.
  // True if streams do their work inside the call that queues it, on the caller's own cores.
  bool runs_inline = false;
  int threads = 1;  // As in DeviceOptions.
  // Describes the hardware and the kernels' libraries, which can change a result's last bits.
  std::string processor;
  bool has_host_memory = false;  // True if the host can access memory from Allocate.
  std::string bus_id;            // `bus_id` and `uuid` are empty if the device has none.
  std::string uuid;

  std::string Label() const { return bus_id.empty() ? name : name + " at " + bus_id; }
};

// This payload marks a RESOURCE_EXHAUSTED error as a lack of device memory. Switching to another
// communicator cannot fix such an error.
inline constexpr std::string_view kDeviceMemoryMark = "lockstep/device-memory";
inline absl::Status OutOfDeviceMemory(std::string_view message) {
  absl::Status status = absl::ResourceExhaustedError(message);
  status.SetPayload(kDeviceMemoryMark, {});
  return status;
}
inline bool IsOutOfDeviceMemory(const absl::Status& status) {
  return status.GetPayload(kDeviceMemoryMark).has_value();
}

// A device is thread-safe. It must outlive its buffers, streams and events.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // The memory is aligned to kTensorAlignment, and its contents are undefined. Only streams and
  // kernels may access it.
  virtual absl::StatusOr<Buffer> Allocate(size_t bytes) = 0;
  // Allocates host memory that streams can copy to and from without blocking.
  virtual absl::StatusOr<Buffer> AllocatePinned(size_t bytes) = 0;
  // Makes page-aligned host memory as quick to copy as that, if the device can, for as long as the
  // result lives. Meanwhile a copy must lie wholly inside or wholly outside of it.
  virtual Buffer Pin(std::span<char> /*memory*/) { return {}; }

  // `purpose` names the stream in diagnostics.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(std::string_view purpose) = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> NewEvent() = 0;

  // Returns whether the device has failed in a way that only a new process can recover from.
  virtual bool IsLost() { return false; }
};

struct DeviceOptions {
  int local_rank = 0;  // The rank's index among the ranks on this machine.
  int threads = 1;     // Host threads that kernels may use.
  Precision precision = Precision::kFp32;
  bool deterministic = false;  // Kernels must give the same bits every time.
};

// The devices of one kind that this process can see. Local rank r uses device r modulo the number
// of devices.
struct Inventory {
  std::vector<std::string> devices;  // Each device's label.
  // How each pair is connected, in the words of `nvidia-smi topo -m`: "PIX", "SYS".
  std::vector<std::vector<std::string>> topology;
  std::vector<std::pair<std::string, std::string>> facts;  // Such as the driver's version.
  std::vector<std::string> advice_for_bad_links;
  std::vector<uint64_t> memory_bytes;  // The size of each device's memory. Empty if unknown.
  // What `lockstep doctor` shows after each device's label. It may be empty.
  std::vector<std::string> details;
};

// The registry's entry for a kind of device.
struct DeviceDef {
  static constexpr std::string_view kKind = "device";

  int priority = 0;  // `auto` takes the highest.
  std::function<absl::StatusOr<std::unique_ptr<Device>>(const DeviceOptions&)> open;
  // Lists this machine's devices, or returns NOT_FOUND if there are none. It is null if all ranks
  // share the host's processor. The launcher calls it in a short-lived child process.
  std::function<absl::StatusOr<Inventory>()> list;
  // Those that the hardware has instructions for. Every device takes kBf16, but may gain no speed.
  std::vector<Precision> precisions = {Precision::kFp32};
  // The bytes that cheap ops may move a second time to save memory, for each operation of a step's
  // products. It is 0 where bandwidth limits the speed.
  double spare_bytes_per_flop = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_DEVICE_H_
