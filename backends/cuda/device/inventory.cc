#include "backends/cuda/device/inventory.h"

#include <cublasLt.h>
#include <cudnn.h>

#include <array>
#include <filesystem>
#include <regex>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "backends/cuda/device/gpu.h"
#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/device/pci.h"

namespace lockstep::cuda {
namespace {

constexpr int kLeastComputeCapability = 8;

std::string CudaVersion(int number) { return absl::StrCat(number / 1000, ".", number % 1000 / 10); }
std::string LibraryVersion(size_t number) {
  return absl::StrCat(number / 10000, ".", number / 100 % 100, ".", number % 100);
}

std::string DescribeLibraries() {
  return absl::StrCat("CUDA ", CudaVersion(CUDART_VERSION), ", cuBLASLt ",
                      LibraryVersion(cublasLtGetVersion()), ", cuDNN ",
                      LibraryVersion(cudnnGetVersion()));
}

// Returns 0 if there is no driver.
int NewestCudaOfDriver() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

std::string DescribeDriver() {
  const std::string banner = ReadSystemLine(SystemRoot() + "/proc/driver/nvidia/version");
  std::smatch version;
  std::regex_search(banner, version, std::regex(R"(\d{3,}(\.\d+)+)"));
  return absl::StrCat(version.empty() ? "of unknown version" : version.str(), " (CUDA up to ",
                      CudaVersion(NewestCudaOfDriver()), ")");
}

// Formats the UUID as nvidia-smi does.
std::string FormatUuid(const cudaUUID_t& uuid) {
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (const size_t dash : {20, 16, 12, 8}) text.insert(dash, "-");
  return "GPU-" + text;
}

std::vector<std::string> AdviceForBadLinks(bool iommu_translates) {
  std::vector<std::string> advice = {
      absl::StrCat("Try another driver; this one is ", DescribeDriver(),
                   ". Some 545 drivers offer peer-to-peer on GeForce cards that cannot do it, and "
                   "copies then arrive as zeros; 535.129.03 does not.")};
  if (iommu_translates) {
    advice.emplace_back(
        "The IOMMU translates these GPUs' addresses, which peer-to-peer over PCIe does not survive "
        "on bare metal: boot with iommu=pt, or turn it off.");
  }
  advice.emplace_back(
      "If only GPUs under one switch (PIX, PXB) fail, turn PCIe ACS off there: `sudo lspci -vvv | "
      "grep ACSCtl` should show no SrcValid+.");
  advice.emplace_back(
      "In PyTorch, until then: use DistributedDataParallel with NCCL_P2P_DISABLE=1. That variable "
      "does nothing for DataParallel or tensor.to(other_gpu), which copy directly; go through "
      "tensor.cpu() there.");
  return advice;
}

}  // namespace

absl::StatusOr<int> CountGpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) return count;
  if (error == cudaSuccess || error == cudaErrorNoDevice)
    return absl::NotFoundError("the NVIDIA driver shows no GPU");
  if (NewestCudaOfDriver() == 0 || error == cudaErrorStubLibrary) {
    return absl::UnavailableError(
        "no NVIDIA driver is installed (libcuda.so.1); install one, or start the container with "
        "its GPUs");
  }
  if (error == cudaErrorInsufficientDriver) {
    return absl::UnavailableError(
        absl::StrCat("the NVIDIA driver ", DescribeDriver(), " is too old for this build's CUDA ",
                     CudaVersion(CUDART_VERSION), "; update it",
                     CUDART_VERSION >= 13000 ? ", or build with LOCKSTEP_CUDA=12" : ""));
  }
  return absl::UnavailableError(
      absl::StrCat(Check(error, "the NVIDIA driver does not start").message(),
                   "; see whether nvidia-smi works, and reboot if the driver was just updated"));
}

absl::StatusOr<GpuFacts> DescribeGpu(int ordinal) {
  cudaDeviceProp properties;
  LS_TRY(Check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties"));
  std::array<char, 32> bus_id{};
  LS_TRY(
      Check(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), ordinal), "cudaDeviceGetPCIBusId"));
  const DeviceInfo info = {
      .kind = kDeviceKind,
      .name = properties.name,
      .processor = absl::StrCat(properties.name, " (", properties.multiProcessorCount,
                                " multiprocessors, ", DescribeLibraries(), ")"),
      .bus_id = absl::AsciiStrToLower(bus_id.data()),
      .uuid = FormatUuid(properties.uuid)};
  if (properties.major < kLeastComputeCapability) {
    return absl::UnavailableError(absl::StrCat(info.Label(), " has compute capability ",
                                               properties.major, ".", properties.minor,
                                               ", and Lockstep needs ", kLeastComputeCapability,
                                               ".0; leave it out of CUDA_VISIBLE_DEVICES"));
  }
  return GpuFacts{info, properties.totalGlobalMem};
}

absl::StatusOr<Inventory> ListGpus() {
  LS_TRY_ASSIGN(const int count, CountGpus());
  Inventory inventory;
  std::vector<PciDevice> places;
  std::set<std::string> iommu_states;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    LS_TRY_ASSIGN(const GpuFacts gpu, DescribeGpu(ordinal));
    inventory.devices.push_back(gpu.info.Label());
    inventory.details.push_back(absl::StrCat(FormatBytes(gpu.memory_bytes), ", ", gpu.info.uuid));
    inventory.memory_bytes.push_back(gpu.memory_bytes);
    iommu_states.insert(places.emplace_back(gpu.info.bus_id).iommu());
  }
  for (const PciDevice& from : places) {
    std::vector<std::string>& row = inventory.topology.emplace_back();
    for (const PciDevice& to : places) row.push_back(from.PathTo(to));
  }
  inventory.facts = {{"driver", DescribeDriver()},
                     {"CUDA", CudaVersion(CUDART_VERSION)},
                     {"cuBLASLt", LibraryVersion(cublasLtGetVersion())},
                     {"cuDNN", LibraryVersion(cudnnGetVersion())},
                     {"IOMMU", absl::StrJoin(iommu_states, ", ")}};
  inventory.advice_for_bad_links =
      AdviceForBadLinks(iommu_states.contains(PciDevice::kTranslating));
  return inventory;
}

// Returns the libraries' versions for `lockstep --version`, without starting the driver.
extern "C" const char* LockstepCudaLibraries() {
  static const std::string kText = DescribeLibraries();
  return kText.c_str();
}

}  // namespace lockstep::cuda
