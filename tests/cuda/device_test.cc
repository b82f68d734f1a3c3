// Whole jobs on the device under test. `./dev gpu-check` runs each suite on a real GPU.

#include "core/device/device.h"

#include <csignal>

#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

class OnDevice : public ReproducibleJob {
 protected:
  // Hides all but the first visible GPU.
  void UseOneGpu() {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    const std::string all = visible != nullptr ? visible : "0";
    SetVariable("CUDA_VISIBLE_DEVICES", all.substr(0, all.find(',')));
  }

  void ExpectTheCpusLosses(int ranks, const std::string& job, const std::string& on_device = "",
                           double tolerance = 1e-3) {
    Train(ranks, job + " --device cpu");
    const std::vector<double> expected = Field("step", "loss");
    Train(ranks, job + device_ + on_device);
    EXPECT_THAT(Field("step", "loss"), Pointwise(DoubleNear(tolerance), expected));
    EXPECT_THAT(Faults(), ElementsAre());
  }

  static std::string Communicator() { return Events("membership").back().at("communicator"); }

  const std::string device_ = " --device " + DeviceUnderTest();
  const std::string ordinary_ = " --set train.reproducible=false --set train.micro_batch_size=null";
};

using Training = OnDevice;

TEST_F(Training, ACnnFollowsTheCpusLosses) { ExpectTheCpusLosses(1, ordinary_); }

TEST_F(Training, AModelOfTheOtherLayersEndsWithTheCpusWeights) {
  auto random = SeededRandom();
  const Array ids = Array::Below({40, 6}, 11, random);
  WriteJob(ids, Array::Normal({40, 3}, random), R"(
model:
  layers:
    - {type: embedding, name: words, num_embeddings: 11, embedding_dim: 8}
    - {type: layer_norm, name: norm}
    - {type: gelu, name: bent}
    - {type: mul, name: gated, inputs: [words, bent]}
    - {type: concat, dim: 1, inputs: [gated, norm]}
    - {type: reshape, shape: [2, 6, 8]}
    - {type: batch_norm2d}
    - {type: avg_pool2d, kernel_size: 2}
    - {type: flatten}
    - {type: linear, out_features: 3}
loss: {type: mse}
optimizer: {type: sgd, lr: 0.02, momentum: 0.9}
train: {batch_size: 16, micro_batch_size: 5, steps: 12}
)");
  const Arrays expected = Train(1, "--device cpu");
  EXPECT_TRUE(Close(Train(1, device_), expected, 1e-4));
}

class OnGpu : public OnDevice {
 protected:
  void SetUp() override {
    if (DeviceUnderTest() == "cpu") GTEST_SKIP() << "this needs a GPU";
  }
};

using Precisions = OnGpu;

TEST_F(Precisions, LowerOnesFollowTheCpuLooselyAndKeepFloat32Weights) {
  ExpectTheCpusLosses(1, ordinary_, " --set train.precision=tf32", 0.05);
  ExpectTheCpusLosses(1, ordinary_, " --set train.precision=bf16", 0.1);
  const Array weights = ParseArrays(ReadText("run/model.safetensors")).at("head.weight");
  const auto fits_bfloat16 = [](float weight) {
    return std::bit_cast<uint32_t>(weight) % 0x10000 == 0;
  };
  EXPECT_LT(std::ranges::count_if(weights.values, fits_bfloat16), 3);
}

using Staging = OnDevice;

TEST_F(Staging, TwoRanksShareOneDevice) {
  UseOneGpu();
  ExpectTheCpusLosses(2, ordinary_);
  EXPECT_EQ(Communicator(), "host");
}

TEST_F(Staging, BatchNormOnThreeRanksFollowsOneCpu) {
  UseOneGpu();
  const std::string job = ordinary_ + " --set train.steps=12 --set train.batch_size=71";
  Train(1, job + " --device cpu");
  const std::vector<double> expected = Field("step", "loss");
  Train(3, job + device_);  // Each epoch's last batch has two samples.
  EXPECT_THAT(Field("step", "loss"), Pointwise(DoubleNear(1e-4), expected));
}

using Nccl = OnGpu;

TEST_F(Nccl, TwoRanksOnOneGpu) {
  UseOneGpu();
  SetVariable("LOCKSTEP_NCCL_SHARE_GPU", "1");
  ExpectTheCpusLosses(2, ordinary_, " --set cluster.communicator=nccl");
  Train(2, device_);  // Reproducible mode uses the other collectives.
  EXPECT_EQ(Communicator(), "nccl");
  ExpectUnbroken(device_);
}

TEST_F(Nccl, AKilledRankIsReplacedAndLeavesOneRanksBits) {
  SetVariable("LOCKSTEP_NCCL_SHARE_GPU", "1");  // The machine may have only one.
  Process launcher(Resume(2, device_ + " --set cluster.communicator=nccl --set train.steps=1e9"));
  AwaitGroup(0, 2);
  kill(WorkerPids().back(), SIGKILL);
  AwaitGroup(1, 2);
  EXPECT_EQ(Communicator(), "nccl");
  StopAndExpectUnbroken(launcher, device_);
}

TEST_F(Nccl, TwoRanksOnTwoGpus) {
  if (Must(Must(Builtins().Find<DeviceDef>("cuda"))->list()).devices.size() < 2)
    GTEST_SKIP() << "there is one GPU";
  ExpectTheCpusLosses(2, ordinary_);
  EXPECT_EQ(Communicator(), "nccl");
}

using Recovery = OnDevice;

TEST_F(Recovery, ALostRankAStopAndAResumeLeaveOneRanksBits) {
  Process launcher(Resume(2, device_ + " --set train.steps=1e9"));
  AwaitGroup(0, 2);
  kill(WorkerPids().back(), SIGKILL);
  AwaitGroup(1, 2);
  StopAndExpectUnbroken(launcher, device_);
}

TEST_F(Recovery, TheCpuGoesOnFromTheDevicesCheckpoint) {
  ResumeToEnd(1, device_ + " --set train.steps=10");
  EXPECT_THAT(ResumeToEnd(1, "--device cpu"), HasSubstr("Resuming after step 10"));
  const std::vector<double> resumed = Field("step", "loss");
  Train(1, "--device cpu");
  EXPECT_THAT(resumed, Pointwise(DoubleNear(1e-3), Field("step", "loss")));
}

}  // namespace
}  // namespace lockstep::test
