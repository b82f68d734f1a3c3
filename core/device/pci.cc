#include "core/device/pci.h"

#include <algorithm>
#include <filesystem>

#include "core/base/resources.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

fs::path Devices() { return SystemRoot() + "/sys/bus/pci/devices"; }

}  // namespace

PciDevice::PciDevice(const std::string& bus_id) {
  std::error_code error;
  const fs::path folder = fs::canonical(Devices() / bus_id, error);
  if (error) return;
  for (const std::string part : folder) {
    if (part.starts_with("pci") && part.find(':') != std::string::npos) ancestry_.clear();
    ancestry_.push_back(part);
  }
  numa_node_ = ReadSystemLine(folder / "numa_node");
  const std::string type = ReadSystemLine(folder / "iommu_group/type");
  iommu_ = fs::exists(folder / "iommu_group", error) ? "on" : "off";
  if (type.starts_with("DMA")) iommu_ = kTranslating;
  if (type == "identity") iommu_ = "on, pass-through";
}

std::string PciDevice::PathTo(const PciDevice& other) const {
  if (this == &other) return "X";
  if (ancestry_.empty() || other.ancestry_.empty()) return "?";
  const auto [own, theirs] = std::ranges::mismatch(ancestry_, other.ancestry_);
  const auto shared = own - ancestry_.begin();
  if (shared == 0) return numa_node_ == other.numa_node_ ? "NODE" : "SYS";
  if (shared == 1) return "PHB";
  // Two devices under one switch have separate paths only from their downstream ports on.
  return ancestry_.end() - own <= 2 && other.ancestry_.end() - theirs <= 2 ? "PIX" : "PXB";
}

bool HasPciGpu(const std::string& vendor) {
  std::error_code ignored;
  return std::ranges::any_of(fs::directory_iterator(Devices(), ignored),
                             [&](const fs::path& device) {
                               return ReadSystemLine(device / "vendor") == vendor &&
                                      ReadSystemLine(device / "class").starts_with("0x03");
                             });
}

}  // namespace lockstep
