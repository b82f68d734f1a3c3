#include "core/base/resources.h"
#include "core/base/text.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

using Resources = InTempFolder;

TEST_F(Resources, CoresFollowTheTightestCgroupV2Quota) {
  const int cores = AvailableCores("absent");
  WriteText("root/proc/self/cgroup", "0::/pod/job\n");
  WriteText("root/sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(AvailableCores("root"), cores);
  WriteText("root/sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  EXPECT_EQ(AvailableCores("root"), 1);
  WriteText("root/sys/fs/cgroup/pod/cpu.max", "99900000000 100000\n");
  EXPECT_EQ(AvailableCores("root"), cores);
}

TEST_F(Resources, CoresAndMemoryFollowCgroupV1Limits) {
  WriteText("root/proc/self/cgroup", "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n");
  WriteText("root/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  WriteText("root/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(AvailableCores("root"), AvailableCores("absent"));
  WriteText("root/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  WriteText("root/sys/fs/cgroup/memory/docker/a/memory.limit_in_bytes", "1048576\n");
  EXPECT_EQ(AvailableCores("root"), 1);
  EXPECT_EQ(AvailableMemory("root"), 1 << 20);
  EXPECT_EQ(CountOutOfMemoryKills("root"), 0);
  WriteText("root/sys/fs/cgroup/memory/docker/a/memory.oom_control",
            "oom_kill_disable 1\nunder_oom 0\noom_kill 2\n");
  EXPECT_EQ(CountOutOfMemoryKills("root"), 2);
}

TEST(Text, SuggestsTheNearestWordOrListsThemAll) {
  const std::vector<std::string> known = {"lr", "betas", "weight_decay", "warmup_steps"};
  EXPECT_EQ(Suggest("wieght_decay", known), "did you mean 'weight_decay'?");
  EXPECT_EQ(Suggest("learning_rate", known), "did you mean 'lr'?");
  EXPECT_EQ(Suggest("warmup", known), "did you mean 'warmup_steps'?");
  EXPECT_EQ(Suggest("colour", known), "expected one of: lr, betas, weight_decay, warmup_steps");
}

}  // namespace
}  // namespace lockstep::test
