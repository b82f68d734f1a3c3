// What the parts of the CUDA runtime's double share with each other and with NCCL's.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_RUNTIME_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_RUNTIME_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tests/cuda/doubles/machine.h"

namespace lockstep::doubles {

// Removes the first field from the list.
std::string_view TakeField(std::string_view& list, char separator);

// Returns the sticky error that every call fails with, if any. The first use initializes the
// runtime.
cudaError_t StandingError();

// Keeps a failure for cudaGetLastError.
cudaError_t Remember(cudaError_t error);

// Sets a sticky error, if the `error_file` setting calls for one.
void MaybeFailForGood();

// The size of each GPU's memory.
int64_t GpuBytes();

// Wraps the body of a runtime function in the error handling. A body that cannot fail returns void.
template <typename Body>
cudaError_t Call(const Body& body) {
  if (const cudaError_t error = StandingError(); error != cudaSuccess) return Remember(error);
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return cudaSuccess;
  } else {
    return Remember(body());
  }
}

// While a DeviceAccess exists, all threads can touch device memory.
class DeviceAccess {
 public:
  DeviceAccess();
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
};

// A stream's work, which may outlive the stream.
struct Queue;

// The end of the first `count` pieces of work in a queue.
struct Point {
  std::shared_ptr<Queue> queue;
  uint64_t count = 0;
};

// It is a breach if the stream is not of the current device.
std::shared_ptr<Queue> QueueOf(cudaStream_t stream);

// Queues `work`, and returns the point after it.
Point Push(const std::shared_ptr<Queue>& queue, std::function<bool()> work);

// Runs all work before the point that is ready, and returns whether the point is reached. Queued
// work may call this.
bool Advance(const Point& point);

// Blocks until all points are reached, or there is a sticky error.
cudaError_t Await(std::vector<Point> points);

}  // namespace lockstep::doubles

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_RUNTIME_H_
