#ifndef LOCKSTEP_BACKENDS_CPU_PLAIN_DEVICE_H_
#define LOCKSTEP_BACKENDS_CPU_PLAIN_DEVICE_H_

#include <memory>

#include "core/device/device.h"

namespace lockstep::cpu {

inline constexpr const char* kDeviceKind = "cpu";

// Gives a device whose memory is the host's, and whose streams work on the calling thread.
std::unique_ptr<Device> NewDevice(int threads = 1, std::string processor = "");

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_PLAIN_DEVICE_H_
