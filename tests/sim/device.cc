#include "tests/sim/device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/device/checksum.h"

namespace lockstep::test {

class SimEvent : public Event {
 public:
  explicit SimEvent(SimDevice& device) : device_(device) {}

  absl::Status Synchronize() override {
    const std::lock_guard lock(device_.mutex_);
    if (device_.Honours(point, "host")) device_.RunUpTo(point);
    return absl::OkStatus();
  }

  SimDevice::Point point;

 private:
  SimDevice& device_;
};

class SimStream : public Stream {
 public:
  SimStream(SimDevice& device, std::shared_ptr<SimDevice::Queue> queue)
      : device_(device), queue_(std::move(queue)) {}

  absl::Status Push(std::function<void()> work) {
    const std::lock_guard lock(device_.mutex_);
    device_.Push(*queue_, {std::move(work)});
    return absl::OkStatus();
  }

  absl::Status Copy(void* target, const void* source, size_t bytes) override {
    return Push([=, &device = device_, is_staging = queue_->purpose.starts_with("staging")] {
      if (bytes == 0) return;
      std::memcpy(device.Resolve(target), device.Resolve(source), bytes);
      const auto bad = device.options_.bad_staging_copy.find(device.physical_);
      if (is_staging && bad != device.options_.bad_staging_copy.end() &&
          ++device.staging_copies_ == bad->second) {
        device.Resolve(target)[bytes / 2] ^= 1;
      }
    });
  }
  absl::Status Zero(void* target, size_t bytes) override {
    return Push([=, &device = device_] {
      if (bytes > 0) std::memset(device.Resolve(target), 0, bytes);
    });
  }
  absl::Status Checksum(const void* data, size_t bytes, uint64_t* result) override {
    return Push(
        [=, &device = device_] { *result = lockstep::Checksum(device.Resolve(data), bytes); });
  }
  absl::Status Record(Event& event) override {
    const std::lock_guard lock(device_.mutex_);
    static_cast<SimEvent&>(event).point = End();
    return absl::OkStatus();
  }
  absl::Status Wait(Event& event) override {
    const std::lock_guard lock(device_.mutex_);
    const SimDevice::Point& point = static_cast<SimEvent&>(event).point;
    if (device_.Honours(point, queue_->purpose)) device_.Push(*queue_, {[] {}, point});
    return absl::OkStatus();
  }
  absl::Status Synchronize() override {
    const std::lock_guard lock(device_.mutex_);
    device_.RunUpTo(End());
    return absl::OkStatus();
  }

 private:
  SimDevice::Point End() const { return {queue_, queue_->done + std::ssize(queue_->pending)}; }

  SimDevice& device_;
  std::shared_ptr<SimDevice::Queue> queue_;
};

SimDevice::SimDevice(const SimOptions& options, int physical, int threads)
    : options_(options),
      physical_(physical),
      info_{.kind = "sim",
            .name = absl::StrCat("sim", physical),
            .threads = threads,
            .processor = "a simulator",
            .bus_id = SimBusId(physical)},
      random_(Derive(options.seed, physical)) {}

absl::StatusOr<Buffer> SimDevice::AllocatePinned(size_t bytes) {
  LS_TRY_ASSIGN(Buffer buffer, AllocatePages(bytes));
  if (bytes > 0) std::memset(buffer.data(), 0xff, bytes);
  return buffer;
}

// A device address lies in a protected range, so any direct access to it crashes.
absl::StatusOr<Buffer> SimDevice::Allocate(size_t bytes) {
  LS_TRY_ASSIGN(Buffer real, AllocatePinned(bytes));
  if (options_.exposes_memory || bytes == 0) return real;
  auto* address =
      static_cast<char*>(mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  const std::lock_guard lock(mutex_);
  memory_[address] = real;
  const auto free = [this, bytes](char* freed) {
    const std::lock_guard relock(mutex_);
    memory_.erase(freed);
    munmap(freed, bytes + 1);
  };
  return Buffer(std::shared_ptr<char>(address, free), bytes);
}

char* SimDevice::Resolve(const void* address) {
  const std::lock_guard lock(mutex_);
  char* at = const_cast<char*>(static_cast<const char*>(address));
  auto found = memory_.upper_bound(at);
  if (found == memory_.begin()) return at;
  const auto& [start, real] = *--found;
  return std::cmp_less_equal(at - start, real.size()) ? real.data() + (at - start) : at;
}

absl::StatusOr<std::unique_ptr<Stream>> SimDevice::NewStream(std::string_view purpose) {
  const std::lock_guard lock(mutex_);
  const auto queue = std::make_shared<Queue>(
      Queue{std::string(purpose), static_cast<int>(Derive(options_.seed, HashBytes(purpose)) % 3)});
  std::erase_if(queues_, [](const auto& other) { return other.expired(); });
  queues_.push_back(queue);
  return std::make_unique<SimStream>(*this, queue);
}

absl::StatusOr<std::unique_ptr<Event>> SimDevice::NewEvent() {
  return std::make_unique<SimEvent>(*this);
}

void SimDevice::Launch(Stream& stream, std::function<void()> work) {
  static_cast<SimStream&>(stream).Push(std::move(work)).IgnoreError();
}

void SimDevice::Push(Queue& queue, Work work) {
  queue.pending.push_back(std::move(work));
  for (const std::weak_ptr<Queue>& weak : queues_) {
    const std::shared_ptr<Queue> other = weak.lock();
    while (other && std::cmp_less(random_() % 2, other->eagerness) && RunOneIfReady(*other)) {
    }
  }
}

bool SimDevice::RunOneIfReady(Queue& queue) {
  if (queue.pending.empty()) return false;
  const Point& after = queue.pending.front().after;
  if (after.queue && after.queue->done < after.position) return false;
  queue.pending.front().run();
  queue.pending.pop_front();
  ++queue.done;
  return true;
}

void SimDevice::RunUpTo(const Point& point) {
  while (point.queue && point.queue->done < point.position) {
    if (!RunOneIfReady(*point.queue)) RunUpTo(point.queue->pending.front().after);
  }
}

bool SimDevice::Honours(const Point& point, const std::string& waiter) {
  if (!point.queue) return false;
  const std::string kind = point.queue->purpose + ">" + waiter;
  if (!options_.wait_log.empty() && waits_seen_.insert(kind).second) {
    std::ofstream(options_.wait_log, std::ios::app) << kind + "\n";
  }
  return kind != options_.ignored_wait;
}

}  // namespace lockstep::test
