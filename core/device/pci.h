#ifndef LOCKSTEP_CORE_DEVICE_PCI_H_
#define LOCKSTEP_CORE_DEVICE_PCI_H_

#include <string>
#include <vector>

namespace lockstep {

// A device's place in the machine, as /sys tells it.
class PciDevice {
 public:
  static constexpr const char* kTranslating = "on, translating";

  // `bus_id` is as in "0000:1a:00.0".
  explicit PciDevice(const std::string& bus_id);

  // As `nvidia-smi topo -m` names a path over PCIe: X, PIX, PXB, PHB, NODE or SYS. "?" if unknown.
  std::string PathTo(const PciDevice& other) const;

  // kTranslating, "on, pass-through", "on", "off" or "unknown".
  const std::string& iommu() const { return iommu_; }

 private:
  std::vector<std::string> ancestry_;  // The host bridge, the root port, any other bridges, itself.
  std::string numa_node_;
  std::string iommu_ = "unknown";
};

// Whether the machine has a graphics or compute card of that vendor, as in "0x10de".
bool HasPciGpu(const std::string& vendor);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_PCI_H_
