// The real plugins, with NVIDIA's libraries, where there is no driver.

#include <dlfcn.h>

#include "core/collective/communicator.h"
#include "core/graph/kernel.h"
#include "core/plugin/plugin.h"
#include "launcher/preflight/planned_gpu.h"
#include "lockstep/builtins.h"
#include "tests/cuda/gpu_machine.h"

namespace lockstep::test {
namespace {

// The real plugins, which lie beside the program, rather than those on the doubles.
class Plugins : public GpuMachine {
 protected:
  Plugins() {
    for (const char* name : {"LOCKSTEP_DOUBLES", "LOCKSTEP_PLUGIN_DIR", "LOCKSTEP_TEST_DEVICE"})
      SetVariable(name, std::nullopt);
  }
};

TEST_F(Plugins, BothLoadAndHaveAKernelForEveryOp) {
  Registry registry = BuiltinRegistry();
  for (const char* name : {"cuda.so", "nccl.so"})
    ASSERT_OK(LoadPlugin(start_folder_ / "launcher/plugins" / name, registry));
  for (const std::string& op : registry.Names<OpDef>()) {
    if (Must(registry.Find<OpDef>(op))->is_exchange) continue;
    EXPECT_OK(registry.Find<KernelDef>(KernelName(op, "cuda")).status());
  }
  EXPECT_THAT(Must(registry.Find<CommunicatorDef>("nccl"))->library,
              testing::StartsWith("NCCL 2."));
}

TEST_F(Plugins, ThePlannedGpuHasTheSameKernels) {
  Registry registry = BuiltinRegistry();
  ASSERT_OK(LoadPlugin(start_folder_ / "launcher/plugins/cuda.so", registry));
  ASSERT_OK(AddPlannedGpu(registry, 80ULL << 30));
  std::map<std::string, Strings> ops;
  for (const std::string& name : registry.Names<KernelDef>())
    ops[name.substr(name.find('/') + 1)].push_back(name.substr(0, name.find('/')));
  EXPECT_THAT(ops.at(kPlannedGpu), testing::UnorderedElementsAreArray(ops.at("cuda")));
}

TEST_F(Plugins, WithNoGpuAutoIsTheCpuAndCudaIsOneLine) {
  EXPECT_THAT(Lockstep("check job.yaml").out, HasSubstr("(cpu,"));
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) GTEST_SKIP() << "there is a driver";
  ExpectRefusal("train job.yaml --device cuda", 2,
                {"device cuda: this machine has no NVIDIA GPU; use auto or cpu"});
}

TEST_F(Plugins, TheCpuSaysThatItLacksAPrecision) {
  ExpectRefusal("train job.yaml --set train.precision=tf32", 2,
                {"--set train.precision=tf32", "device cpu has no tf32"});
}

TEST_F(Plugins, AGpuWithNoDriverFailsAutoAndDoctor) {
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) GTEST_SKIP() << "there is a driver";
  PlugInGpu(0);
  for (const char* command : {"train job.yaml", "doctor"})
    ExpectRefusal(command, 1, {"cannot be used", "no NVIDIA driver", "--device cpu"});
  EXPECT_EQ(Lockstep("check job.yaml --device cpu").code, 0);
}

TEST_F(Plugins, AGpuWithNoPluginFailsAutoAndDoctor) {
  WriteSystemFile("dev/nvidiactl", "");
  SetVariable("LOCKSTEP_PLUGIN_DIR", "nowhere");
  for (const char* command : {"train job.yaml", "doctor"})
    ExpectRefusal(command, 1, {"nowhere/cuda.so is missing", "LOCKSTEP_CUDA"});
  SetVariable("CUDA_VISIBLE_DEVICES", "");
  EXPECT_THAT(Lockstep("check job.yaml").out, HasSubstr("(cpu,"));
}

}  // namespace
}  // namespace lockstep::test
