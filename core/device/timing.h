#ifndef LOCKSTEP_CORE_DEVICE_TIMING_H_
#define LOCKSTEP_CORE_DEVICE_TIMING_H_

#include "core/base/timeline.h"
#include "core/device/device.h"

namespace lockstep {

// Calls `enqueue`. While `timeline` records, the time that `stream` spends on that work becomes a
// span, by the stream's next Synchronize. The timeline may be null.
inline absl::Status EnqueueTimed(Stream& stream, Timeline* timeline, int label,
                                 absl::FunctionRef<absl::Status()> enqueue) {
  if (timeline == nullptr || !timeline->HasRoom()) return enqueue();
  return stream.Time(enqueue,
                     [=](int64_t start, int64_t end) { timeline->Add({label, start, end}); });
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_TIMING_H_
