#include "backends/cuda/device/stopwatch.h"

#include <cmath>

#include "core/base/timeline.h"

namespace lockstep::cuda {

Stopwatch::~Stopwatch() {
  for (cudaEvent_t event : events_)
    device_.Do([&] { return cudaEventDestroy(event); }).IgnoreError();
}

absl::Status Stopwatch::Record(size_t index) {
  if (index == events_.size()) {
    cudaEvent_t event = nullptr;
    LS_TRY(device_.Do([&] { return cudaEventCreateWithFlags(&event, cudaEventDefault); }));
    events_.push_back(event);
  }
  return device_.Do([&] { return cudaEventRecord(events_[index], stream_); });
}

absl::Status Stopwatch::Time(absl::FunctionRef<absl::Status()> enqueue, Stream::TimeNote note) {
  constexpr size_t kMostNotes = 1 << 15;
  if (notes_.size() == kMostNotes) LS_TRY(Deliver());
  const size_t first = 2 * notes_.size();
  LS_TRY(Record(first));
  // `enqueue` may synchronize, which must not deliver the notes and so shift this one's events.
  std::vector<Stream::TimeNote> earlier = std::exchange(notes_, {});
  const absl::Status queued = enqueue();
  notes_ = std::move(earlier);
  LS_TRY(queued);
  LS_TRY(Record(first + 1));
  notes_.push_back(std::move(note));
  return absl::OkStatus();
}

// One more event ties the GPU's clock to the host's. Times are counted back from it, one event at a
// time, since a float of milliseconds is precise only over a short interval.
absl::Status Stopwatch::Deliver() {
  const std::vector<Stream::TimeNote> notes = std::exchange(notes_, {});
  if (notes.empty()) return absl::OkStatus();
  const size_t last = 2 * notes.size();
  LS_TRY(Record(last));
  std::vector<int64_t> times(last + 1);
  LS_TRY(device_.Do([&] { return cudaEventSynchronize(events_[last]); }));
  times[last] = Timeline::Now();
  for (size_t i = last; i > 0; --i) {
    float milliseconds = 0;
    LS_TRY(device_.Do(
        [&] { return cudaEventElapsedTime(&milliseconds, events_[i - 1], events_[i]); }));
    times[i - 1] = times[i] - std::llround(1e6 * milliseconds);
  }
  for (size_t i = 0; i < notes.size(); ++i) notes[i](times[2 * i], times[2 * i + 1]);
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
