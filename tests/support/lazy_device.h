#ifndef LOCKSTEP_TESTS_SUPPORT_LAZY_DEVICE_H_
#define LOCKSTEP_TESTS_SUPPORT_LAZY_DEVICE_H_

#include <memory>

#include "core/device/device.h"
#include "core/plugin/registry.h"

namespace lockstep::test {

// A device whose streams do their work as late as the rules allow: only when something waits for
// it. Fresh memory is NaN. Code that leaves out a wait therefore reads stale data every time.
struct LazyOptions {
  bool ignores_waits = false;  // Breaks Stream::Wait, to show that a test depends on it.
};
std::unique_ptr<Device> OpenLazyDevice(LazyOptions options = {});

// Gives the device every CPU kernel that `registry` has.
void RegisterLazyKernels(Registry& registry);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SUPPORT_LAZY_DEVICE_H_
