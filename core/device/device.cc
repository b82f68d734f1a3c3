#include "core/device/device.h"

#include "core/base/timeline.h"

namespace lockstep {

// NOLINTNEXTLINE(performance-unnecessary-value-param): other streams keep the note.
absl::Status Stream::Time(absl::FunctionRef<absl::Status()> enqueue, TimeNote note) {
  const int64_t start = Timeline::Now();
  LS_TRY(enqueue());
  LS_TRY(Synchronize());
  note(start, Timeline::Now());
  return absl::OkStatus();
}

}  // namespace lockstep
