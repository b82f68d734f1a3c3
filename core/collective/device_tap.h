#ifndef LOCKSTEP_CORE_COLLECTIVE_DEVICE_TAP_H_
#define LOCKSTEP_CORE_COLLECTIVE_DEVICE_TAP_H_

#include <vector>

#include "core/collective/link_tap.h"
#include "core/device/device.h"

namespace lockstep {

// Lets drills break links that lie inside a vendor's library, by passing what has arrived in device
// memory through the tap afterwards. With a null tap it does nothing.
class DeviceTap {
 public:
  explicit DeviceTap(LinkTap* tap) : tap_(tap) {}

  // Before a collective, for each place that gets data from a peer.
  absl::Status Expect(Stream& stream, int from, void* target, size_t bytes);
  // After it has succeeded.
  absl::Status Deliver(Stream& stream);

 private:
  struct Arrival {
    int from;
    void* target;
    std::vector<char> contents;  // From before the collective.
  };

  LinkTap* tap_;
  std::vector<Arrival> expected_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_DEVICE_TAP_H_
