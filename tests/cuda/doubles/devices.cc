// The CUDA runtime's devices and errors.

#include <pthread.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda/doubles/runtime.h"

namespace lockstep::doubles {
namespace {

constexpr int kMultiprocessors = 4;

int Capability() { return static_cast<int>(NumberSetting("capability", 9)); }

constexpr int kNoGpu = -1;

std::atomic<cudaError_t> sticky_error = cudaSuccess;
thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_gpu = kNoGpu;

std::string Hex(const char* format, int number) {
  std::array<char, 16> text{};
  std::snprintf(text.data(), text.size(), format, number);
  return text.data();
}

std::string BusId(int gpu) { return Hex("0000:%02X:00.0", 0x1A + gpu); }

std::string Uuid(int gpu) {
  std::string text = "GPU";
  for (const int bytes : {4, 2, 2, 2, 6}) {
    text += '-';
    for (int i = 0; i < bytes; ++i) text += Hex("%02x", gpu + 1);
  }
  return text;
}

// The one GPU that an entry of CUDA_VISIBLE_DEVICES names.
int NamedGpu(std::string_view entry, int gpus) {
  std::vector<int> named;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    if (entry.starts_with("GPU-") ? Uuid(gpu).starts_with(entry) : entry == std::to_string(gpu)) {
      named.push_back(gpu);
    }
  }
  return named.size() == 1 ? named[0] : kNoGpu;
}

// Returns the visible GPUs by ordinal. As in CUDA, a change to CUDA_VISIBLE_DEVICES after
// initialization has no effect.
std::vector<int> VisibleGpus() {
  static const std::string* const filter = [] {
    pthread_atfork(nullptr, nullptr, [] { sticky_error = cudaErrorInitializationError; });
    const char* text = std::getenv("CUDA_VISIBLE_DEVICES");
    return text != nullptr ? new std::string(text) : nullptr;
  }();
  const auto gpus = static_cast<int>(NumberSetting("gpus", 1));
  std::vector<int> visible;
  if (filter == nullptr) {
    for (int gpu = 0; gpu < gpus; ++gpu) visible.push_back(gpu);
    return visible;
  }
  for (std::string_view rest = *filter; !rest.empty();) {
    const int gpu = NamedGpu(TakeField(rest, ','), gpus);
    if (gpu == kNoGpu || std::ranges::find(visible, gpu) != visible.end()) break;
    visible.push_back(gpu);
  }
  return visible;
}

int GpuAt(int ordinal) {
  const std::vector<int> visible = VisibleGpus();
  return ordinal >= 0 && ordinal < std::ssize(visible) ? visible[ordinal] : kNoGpu;
}

int DriverVersion() { return static_cast<int>(NumberSetting("driver", CUDART_VERSION)); }

}  // namespace

cudaError_t StandingError() {
  if (sticky_error != cudaSuccess) return sticky_error;
  if (DriverVersion() / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  return VisibleGpus().empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t Remember(cudaError_t error) {
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

void MaybeFailForGood() {
  if (current_gpu != 1) return;
  const std::optional<std::string> path = Setting("error_file");
  int error = 0;
  if (path && std::ifstream(*path) >> error && unlink(path->c_str()) == 0)
    sticky_error = static_cast<cudaError_t>(error);
}

int CurrentGpu() {
  if (current_gpu == kNoGpu) Breach("this thread has not called cudaSetDevice");
  return current_gpu;
}

int64_t GpuBytes() { return NumberSetting("memory", int64_t{1} << 30); }

extern "C" {

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = DriverVersion();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (StandingError() == cudaErrorNoDevice) *count = 0;
  return Call([&] { *count = static_cast<int>(VisibleGpus().size()); });
}

cudaError_t cudaSetDevice(int device) {
  return Call([&] {
    const int gpu = GpuAt(device);
    if (gpu == kNoGpu) return cudaErrorInvalidDevice;
    current_gpu = gpu;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return Call([&] {
    const int gpu = GpuAt(device);
    if (gpu == kNoGpu) return cudaErrorInvalidDevice;
    *prop = {.name = "Double GPU"};
    std::memset(prop->uuid.bytes, gpu + 1, sizeof(prop->uuid.bytes));
    prop->totalGlobalMem = GpuBytes();
    prop->major = Capability();
    prop->multiProcessorCount = kMultiprocessors;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return Call([&] {
    if (GpuAt(device) == kNoGpu) return cudaErrorInvalidDevice;
    if (attr != cudaDevAttrMultiProcessorCount && attr != cudaDevAttrComputeCapabilityMajor)
      Breach("the double lacks a device attribute");
    *value = attr == cudaDevAttrMultiProcessorCount ? kMultiprocessors : Capability();
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  return Call([&] {
    const int gpu = GpuAt(device);
    if (gpu == kNoGpu) return cudaErrorInvalidDevice;
    const std::string id = BusId(gpu);
    if (len <= std::ssize(id)) return cudaErrorInvalidValue;
    std::memcpy(pciBusId, id.c_str(), id.size() + 1);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* pciBusId) {
  return Call([&] {
    for (int ordinal = 0; GpuAt(ordinal) != kNoGpu; ++ordinal) {
      if (strcasecmp(BusId(GpuAt(ordinal)).c_str(), pciBusId) != 0) continue;
      *device = ordinal;
      return cudaSuccess;
    }
    return cudaErrorInvalidDevice;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  return Call([&] {
    if (GpuAt(device) == kNoGpu || GpuAt(peerDevice) == kNoGpu) return cudaErrorInvalidDevice;
    *canAccessPeer = device != peerDevice && !Setting("no_peers") ? 1 : 0;
    return cudaSuccess;
  });
}

cudaError_t cudaGetLastError() {
  const cudaError_t last = std::exchange(last_error, cudaSuccess);
  return sticky_error != cudaSuccess ? sticky_error.load() : last;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorDeviceUninitialized:
      return "invalid device context";
    case cudaErrorECCUncorrectable:
      return "uncorrectable ECC error encountered";
    case cudaErrorPeerAccessUnsupported:
      return "peer access is not supported between these two devices";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorNotReady:
      return "device not ready";
    default:
      return "unrecognized error code";
  }
}

}  // extern "C"

}  // namespace lockstep::doubles
