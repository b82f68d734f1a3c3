#ifndef LOCKSTEP_TESTS_CUDA_GPU_MACHINE_H_
#define LOCKSTEP_TESTS_CUDA_GPU_MACHINE_H_

#include "absl/strings/str_format.h"
#include "tests/support/reproducible_job.h"

namespace lockstep::test {

// The program sees the /sys, /proc and /dev that the test lays out, at first with no GPU.
class GpuMachine : public ReproducibleJob {
 protected:
  GpuMachine() {
    SetVariable("LOCKSTEP_SYSTEM_ROOT", std::filesystem::absolute("root"));
    SetVariable("CUDA_VISIBLE_DEVICES", std::nullopt);
  }

  static void WriteSystemFile(const std::filesystem::path& path, const std::string& line) {
    std::filesystem::create_directories(("root" / path).parent_path());
    WriteText("root" / path, line + "\n");
  }

  // Adds the doubles' GPU `index` to /sys under `bridges`, such as "pci0000:00/0000:00:01.0".
  static void PlugInGpu(int index, const std::string& bridges = "pci0000:00/0000:00:01.0",
                        int numa_node = 0) {
    const std::string bus_id = absl::StrFormat("0000:%02x:00.0", 0x1a + index);
    const std::filesystem::path folder = absl::StrCat("sys/devices/", bridges, "/", bus_id);
    WriteSystemFile(folder / "vendor", "0x10de");
    WriteSystemFile(folder / "class", "0x030000");
    WriteSystemFile(folder / "numa_node", absl::StrCat(numa_node));
    WriteSystemFile(folder / "iommu_group/type", "DMA-FQ");
    std::filesystem::create_directories("root/sys/bus/pci/devices");
    std::filesystem::create_directory_symlink(std::filesystem::absolute("root" / folder),
                                              "root/sys/bus/pci/devices/" + bus_id);
  }

  // Expects the command to exit with `code`, print one line, and leave no run folder.
  void ExpectRefusal(const std::string& arguments, int code, const Strings& parts) const {
    const Result result = Lockstep(arguments);
    EXPECT_EQ(result.code, code) << arguments;
    EXPECT_TRUE(Mentions(result.err, parts));
    EXPECT_EQ(CountOf("\n", result.err), 1) << result.err;
    EXPECT_FALSE(std::filesystem::exists("runs"));
  }
};

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_CUDA_GPU_MACHINE_H_
