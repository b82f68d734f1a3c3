// Low limits on a process's resources.

#include <unistd.h>

#include "absl/strings/str_split.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class LowLimits : public Scenario {
 protected:
  LowLimits() { WriteClassifier(8); }

  Result Under(const std::string& ulimit, const std::string& arguments) const {
    Strings command = Command(arguments);
    command.insert(command.begin(), {"bash", "-c", ulimit + " && exec \"$@\"", "bash"});
    return Process(command).Wait();
  }

  // Under each of the limits, training either succeeds or is refused before it starts. The lowest
  // is refused, and its advice works.
  void Sweep(const std::string& flag, const std::vector<int>& limits, const std::string& name) {
    const std::string arguments =
        "train job.yaml --output run --overwrite -n 2 --set cluster.threads=1";
    for (const int limit : limits) {
      const Result result = Under(absl::StrCat("ulimit ", flag, " ", limit), arguments);
      if (result.code == 0 && limit != limits.front()) continue;
      ASSERT_EQ(result.code, 2) << limit << ": " << result.err;
      ASSERT_TRUE(Mentions(result.err, {name, "`ulimit " + flag}));
      if (limit != limits.front()) continue;
      EXPECT_FALSE(std::filesystem::exists("run/metrics.jsonl"));
      const Strings parts = absl::StrSplit(result.err, '`');
      EXPECT_EQ(Under(parts.at(1), arguments).code, 0);
    }
  }
};

TEST_F(LowLimits, TooFewOpenFilesAreRefused) {
  Sweep("-n", {12, 16, 20, 24, 28, 32, 48, 64, 72, 80}, "open files");
  EXPECT_THAT(Under("ulimit -n 8", "coordinator --listen 127.0.0.1:0").err, HasSubstr("ulimit -n"));
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // They reserve terabytes.
TEST_F(LowLimits, TooLittleAddressSpaceIsRefused) {
  Sweep("-v", {190 << 10, 200 << 10, 220 << 10, 260 << 10, 340 << 10, 460 << 10}, "address space");
  const Result large = Under("ulimit -v 1000000",
                             "train job.yaml --output large -n 1 --set cluster.threads=1 --set "
                             "model.layers.0.out_features=8000000");
  EXPECT_EQ(large.code, 2);
  EXPECT_THAT(large.err, HasSubstr("ulimit -v"));
}

TEST_F(LowLimits, TooLittlePrivateMemoryIsRefused) {
  Sweep("-d", {40 << 10, 70 << 10, 200 << 10}, "private memory");
}
#endif

TEST_F(LowLimits, TooFewProcessesAreRefused) {
  if (getuid() == 0) GTEST_SKIP() << "the limit on processes does not bind root";
  Sweep("-u", {1, 8, 16, 32}, "processes and threads");
}

TEST_F(LowLimits, ACgroupWithTooFewTasksIsRefused) {
  WriteText("root/proc/self/cgroup", "0::/\n");
  WriteText("root/sys/fs/cgroup/pids.current", "90\n");
  WriteText("root/sys/fs/cgroup/pids.max", "100\n");
  SetVariable("LOCKSTEP_SYSTEM_ROOT", std::filesystem::absolute("root"));
  for (const char* command :
       {"train job.yaml -n 2", "bench all_reduce -n 2", "coordinator --listen 127.0.0.1:0"}) {
    ExpectRefusal(command, {"allows 10 more processes", "pids.max"});
  }
  WriteText("root/sys/fs/cgroup/pids.max", "max\n");
  Train(2);
}

}  // namespace
}  // namespace lockstep::test
