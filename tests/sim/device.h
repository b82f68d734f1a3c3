#ifndef LOCKSTEP_TESTS_SIM_DEVICE_H_
#define LOCKSTEP_TESTS_SIM_DEVICE_H_

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>

#include "core/device/device.h"
#include "tests/sim/sim.h"

namespace lockstep::test {

class SimDevice : public Device {
 public:
  SimDevice(const SimOptions& options, int physical, int threads);

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override;
  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override;
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(std::string_view purpose) override;
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override;

  int physical() const { return physical_; }
  // Translates a device address to the host memory behind it. A host address is returned unchanged.
  char* Resolve(const void* address);
  static void Launch(Stream& stream, std::function<void()> work);

 private:
  friend class SimStream;
  friend class SimEvent;
  struct Queue;
  struct Point {
    std::shared_ptr<Queue> queue;
    int64_t position = 0;
  };
  struct Work {
    std::function<void()> run;
    Point after;
  };
  struct Queue {
    std::string purpose;
    // When the queue runs work. 0: only when it must. 1: sometimes sooner. 2: as soon as it can.
    int eagerness;
    std::deque<Work> pending;
    int64_t done = 0;
  };

  void Push(Queue& queue, Work work);
  bool RunOneIfReady(Queue& queue);
  void RunUpTo(const Point& point);
  bool Honours(const Point& point, const std::string& waiter);

  const SimOptions options_;
  const int physical_;
  const DeviceInfo info_;
  std::recursive_mutex mutex_;
  std::mt19937_64 random_;
  std::map<const char*, Buffer> memory_;  // By device address.
  std::vector<std::weak_ptr<Queue>> queues_;
  std::set<std::string> waits_seen_;
  int staging_copies_ = 0;
};

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SIM_DEVICE_H_
