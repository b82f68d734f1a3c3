#include <algorithm>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/tensor/safetensors.h"
#include "core/train/schedule.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

using Resources = InTempFolder;

// Field report L3.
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

std::vector<double> Rates(const Schedule& schedule, int steps) {
  std::vector<double> rates;
  for (int step = 1; step <= steps; ++step) rates.push_back(schedule.RateAt(step, 8, steps));
  return rates;
}

TEST(Schedule, WarmsUpThenDecaysFromTheFullRate) {
  using enum Schedule::Decay;
  const auto near = [](const std::vector<double>& rates) {
    return Pointwise(DoubleNear(1e-12), rates);
  };
  EXPECT_THAT(Rates({kConstant, 2}, 4), near({4, 8, 8, 8}));
  EXPECT_THAT(Rates({kLinear, 2}, 6), near({4, 8, 8, 6, 4, 2}));
  EXPECT_THAT(Rates({kLinear, 0, 2, 3}, 5), near({8, 6, 4, 2, 2}));
  EXPECT_THAT(Rates({kCosine, 1, 4}, 4), near({8, 8, 7, 5}));
  EXPECT_THAT(Rates({kCosine, 4}, 2), near({2, 4}));
  EXPECT_THAT(
      Rates({.decay = kStep, .warmup_steps = 1, .min_lr = 3, .step_size = 2, .gamma = 0.5}, 6),
      near({8, 8, 8, 4, 4, 3}));
}

std::string FileWith(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

TEST(Safetensors, ReadsHalfPrecisionScalarsAndEmptyTensors) {
  const Arrays arrays = ParseArrays(FileWith(
      R"({"__metadata__":{"a":"b"},"h":{"dtype":"F16","shape":[2],"data_offsets":[2,6]},
          "b":{"dtype":"BF16","shape":[],"data_offsets":[0,2]},
          "e":{"dtype":"F32","shape":[0,3],"data_offsets":[6,6]}}  )",
      std::string("\x20\xc0\x00\x3e\x01\x00", 6)));
  EXPECT_THAT(arrays.at("b").values, ElementsAre(-2.5));
  EXPECT_THAT(arrays.at("h").values, ElementsAre(1.5, 0x1p-24));
  EXPECT_EQ(arrays.at("e").shape, (Shape{0, 3}));
}

TEST(Safetensors, WritesSortedAlignedAndExactlyCovered) {
  const std::string bytes = "0123456789ab";
  EXPECT_EQ(
      SafetensorsFile(
          {{"a", {{DType::kF32, {1}}, bytes.data()}}, {"n", {{DType::kI64, {}}, &bytes[4]}}})
          .Join(),
      FileWith(
          R"({"__metadata__":{"format":"pt"},"a":{"data_offsets":[8,12],"dtype":"F32","shape":[1]},)"
          R"("n":{"data_offsets":[0,8],"dtype":"I64","shape":[]}}      )",
          "456789ab0123"));
}

TEST(Safetensors, RefusesDamagedFiles) {
  const auto error = [](const std::string& header, size_t bytes) {
    return ParseSafetensors(FileWith(header, std::string(bytes, 0))).status();
  };
  const std::string entry = R"({"dtype":"F32","shape":[1],"data_offsets":[0,4]})";
  EXPECT_TRUE(FailsWith(error("{\"a\":" + entry + ",\"a\":" + entry + "}", 4), {"'a' twice"}));
  EXPECT_TRUE(FailsWith(error("{\"a\":" + entry + ",\"b\":" + entry + "}", 4), {"overlap"}));
  EXPECT_TRUE(FailsWith(error("{\"a\":" + entry + "}", 5), {"1 byte after"}));
  EXPECT_TRUE(FailsWith(error(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}})", 4),
                        {"does not fill"}));
  EXPECT_TRUE(FailsWith(
      error(R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0),
      {"too many elements"}));
  EXPECT_TRUE(FailsWith(error(R"({"a":7})", 0), {"'a'", "damaged"}));
  EXPECT_TRUE(FailsWith(error("{\"a\":" + std::string(100000, '['), 0), {"not valid JSON"}));
  EXPECT_TRUE(FailsWith(ParseSafetensors("PK\x03\x04 a pickle in a zip").status(), {"save_file"}));
  const std::string whole = FileWith("{\"a\":" + entry + "}", "1234");
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(FailsWith(ParseSafetensors(whole.substr(0, size)).status(), {"truncated"}));
  }
}

}  // namespace
}  // namespace lockstep::test
