// The CUDA runtime's streams and events. No thread stands behind a stream: its work runs on
// whichever thread first needs it to have finished.

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/cuda/doubles/handles.h"
#include "tests/cuda/doubles/runtime.h"

namespace lockstep::doubles {

struct Queue {
  const int gpu;
  std::deque<std::function<bool()>> pending;
  std::atomic<uint64_t> pushed = 0, finished = 0;
  std::atomic<bool> running = false;  // Whoever sets it owns the front of `pending`.
};

namespace {

struct Stream {
  std::shared_ptr<Queue> queue;
};

struct Event {
  int gpu;
  // When its stream reached it. It is null if the event takes no times.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
  Point record;
};

// Guards `queues`, Queue::pending and Event::record. It is never held while work runs.
std::mutex mutex;
auto& queues = *new std::vector<std::shared_ptr<Queue>>;
std::atomic<int> host_waits = 0;

void ReportWaits() {
  if (Setting("count_waits") && StandingError() != cudaErrorInitializationError) {
    std::fprintf(stderr, "doubles: %d host waits\n", host_waits.load());
  }
}

std::shared_ptr<Queue> Find(cudaStream_t stream) {
  if (stream == nullptr) Breach("stream 0 has no order with non-blocking streams");
  return Handles<Stream>::Find(stream)->queue;
}

Point EndOf(const std::shared_ptr<Queue>& queue) { return {queue, queue->pushed}; }

Point RecordOf(cudaEvent_t event) {
  const std::shared_ptr<Event> found = Handles<Event>::Find(event);
  const std::lock_guard lock(mutex);
  return found->record;
}

bool Reached(const Point& point) {
  return point.count == 0 || point.queue->finished >= point.count;
}

cudaError_t Query(const Point& point) {
  if (Reached(point)) return cudaSuccess;
  const DeviceAccess access;
  return Advance(point) ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

std::shared_ptr<Queue> QueueOf(cudaStream_t stream) {
  std::shared_ptr<Queue> queue = Find(stream);
  if (queue->gpu != CurrentGpu()) Breach("a stream gets work while another device is current");
  return queue;
}

Point Push(const std::shared_ptr<Queue>& queue, std::function<bool()> work) {
  const std::lock_guard lock(mutex);
  queue->pending.push_back(std::move(work));
  return {queue, ++queue->pushed};
}

void Enqueue(cudaStream_t stream, std::function<bool()> work) {
  Push(QueueOf(stream), std::move(work));
}

bool Advance(const Point& point) {
  if (Reached(point)) return true;
  Queue& queue = *point.queue;
  if (queue.running.exchange(true)) return false;
  while (!Reached(point)) {
    std::unique_lock lock(mutex);
    std::function<bool()>& work = queue.pending.front();
    lock.unlock();
    if (!work()) break;
    work = nullptr;
    lock.lock();
    queue.pending.pop_front();
    ++queue.finished;
  }
  queue.running = false;
  return Reached(point);
}

cudaError_t Await(std::vector<Point> points) {
  std::erase_if(points, Reached);
  if (points.empty()) return cudaSuccess;
  thread_local const bool on_main_thread = syscall(SYS_gettid) == getpid();
  if (on_main_thread) ++host_waits;
  const DeviceAccess access;
  for (int round = 0; StandingError() == cudaSuccess; ++round) {
    std::erase_if(points, Advance);
    if (points.empty()) return cudaSuccess;
    std::this_thread::sleep_for(std::chrono::microseconds(round < 200 ? 50 : 1000));
  }
  return StandingError();
}

extern "C" {

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned int flags) {
  return Call([&] {
    if (flags != cudaStreamNonBlocking) Breach("a blocking stream waits for stream 0");
    [[maybe_unused]] static const int registered = std::atexit(ReportWaits);
    const std::shared_ptr<Queue> queue(new Queue{CurrentGpu()});
    Handles<Stream>::Create(pStream, {queue});
    const std::lock_guard lock(mutex);
    std::erase_if(queues,
                  [](const auto& old) { return old.use_count() == 1 && old->pending.empty(); });
    queues.push_back(queue);
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return Call([&] {
    Find(stream);
    Handles<Stream>::Destroy(stream);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return Call([&] { return Query(EndOf(Find(stream))); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Call([&] { return Await({EndOf(Find(stream))}); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  return Call([&] {
    if (flags != cudaEventWaitDefault) return cudaErrorInvalidValue;
    Enqueue(stream, [record = RecordOf(event)] { return Advance(record); });
    return cudaSuccess;
  });
}

// The newest stream runs first, which breaks a caller that relies on creation order instead of
// waits.
cudaError_t cudaDeviceSynchronize() {
  return Call([] {
    const int gpu = CurrentGpu();
    std::vector<Point> ends;
    {
      const std::lock_guard lock(mutex);
      for (const std::shared_ptr<Queue>& queue : queues) {
        if (queue->gpu == gpu) ends.insert(ends.begin(), EndOf(queue));
      }
    }
    return Await(std::move(ends));
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return Call([&] {
    Event fresh = {CurrentGpu()};
    if ((flags & cudaEventDisableTiming) == 0)
      fresh.time = std::make_shared<std::chrono::steady_clock::time_point>();
    Handles<Event>::Create(event, std::move(fresh));
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Call([&] { Handles<Event>::Destroy(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Call([&] {
    const std::shared_ptr<Event> found = Handles<Event>::Find(event);
    const std::shared_ptr<Queue> queue = QueueOf(stream);
    if (found->gpu != queue->gpu) return cudaErrorInvalidResourceHandle;
    const auto take_time = [time = found->time] {
      *time = std::chrono::steady_clock::now();
      return true;
    };
    Point record = found->time ? Push(queue, take_time) : EndOf(queue);
    const std::lock_guard lock(mutex);
    std::swap(found->record, record);
    return cudaSuccess;
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return Call([&] {
    const auto from = Handles<Event>::Find(start)->time, to = Handles<Event>::Find(end)->time;
    if (!from || !to || RecordOf(start).count == 0 || RecordOf(end).count == 0)
      return cudaErrorInvalidResourceHandle;
    if (!Reached(RecordOf(start)) || !Reached(RecordOf(end))) return cudaErrorNotReady;
    *ms = std::chrono::duration<float, std::milli>(*to - *from).count();
    return cudaSuccess;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  MaybeFailForGood();
  return Call([&] { return Await({RecordOf(event)}); });
}

}  // extern "C"

}  // namespace lockstep::doubles
