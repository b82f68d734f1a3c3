#ifndef LOCKSTEP_CORE_DEVICE_PCI_H_
#define LOCKSTEP_CORE_DEVICE_PCI_H_

#include <string>
#include <vector>

namespace lockstep {

// A device's position in the PCI tree, as read from /sys.
class PciDevice {
 public:
  static constexpr const char* kTranslating = "on, translating";

  // `bus_id` is as in "0000:1a:00.0".
  explicit PciDevice(const std::string& bus_id);

  // Names the PCIe path to `other` as `nvidia-smi topo -m` does: X, PIX, PXB, PHB, NODE or SYS.
  // Returns "?" if the path is unknown.
  std::string PathTo(const PciDevice& other) const;

  // Returns the IOMMU's state: kTranslating, "on, pass-through", "on", "off" or "unknown".
  const std::string& iommu() const { return iommu_; }

 private:
  // The path from the host bridge, through the root port and any other bridges, to the device.
  std::vector<std::string> ancestry_;
  std::string numa_node_;
  std::string iommu_ = "unknown";
};

// Whether the machine has a graphics or compute card of that vendor, as in "0x10de".
bool HasPciGpu(const std::string& vendor);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_PCI_H_
