// The plugins on machines that are unfit or faulty, which only the doubles can supply.

#include <csignal>
#include <regex>

#include "absl/time/clock.h"
#include "tests/cuda/gpu_machine.h"

namespace lockstep::test {
namespace {

class Gpus : public GpuMachine {
 protected:
  Gpus() {
    WriteSystemFile("dev/nvidiactl", "");
    Have("");
  }

  void Have(const std::string& settings) { SetVariable("LOCKSTEP_DOUBLES", settings); }
  void WaitOnlyBriefly() { SetVariable("LOCKSTEP_LINK_TIMEOUT", "2"); }

  // Trains on two GPUs with the fault, and expects the result of a healthy run. Returns the
  // messages.
  std::string Survive(const std::string& fault, const std::string& arguments = "") {
    Have("gpus=2;" + fault);
    std::string messages = ResumeToEnd(2, kShort + arguments);
    Have("");
    ExpectUnbroken(kShort);
    return messages;
  }

  static Strings Communicators() {
    Strings names;
    for (const Json& group : Events("membership")) names.push_back(group.at("communicator"));
    return names;
  }

  // The number that the doubles printed before `what` in rank 0's log, or -1.
  static int64_t Counted(const std::string& what) {
    const std::string log = ReadText("run/logs/rank-0.log");
    std::smatch count;
    return std::regex_search(log, count, std::regex(R"((\d+) )" + what)) ? std::stoll(count[1])
                                                                         : -1;
  }

  // A GPT-2 whose head runs in chunks, so that its scratch memory is large.
  static void WriteWideGpt2() {
    auto random = SeededRandom();
    const Array ids = Array::Below({16, 16}, 2049, random);
    WriteJob(ids, ids, R"(
model: {type: gpt2, config: {vocab_size: 2049, n_positions: 16, n_embd: 8, n_head: 1, n_layer: 1}}
loss: {type: cross_entropy}
optimizer: {type: adamw}
train: {batch_size: 8, micro_batch_size: 4, steps: 1}
)");
  }

  static constexpr const char* kShort = " --set train.steps=8 ";
};

TEST_F(Gpus, AutoTakesOneRankForEachAndNcclBetweenThem) {
  Have("gpus=3");
  NoteRanks(3);
  const Result result = Lockstep("train job.yaml --output run --set train.steps=2");
  EXPECT_TRUE(Mentions(result.err, {"3 ranks (cuda,"}));
  EXPECT_THAT(Communicators(), ElementsAre("nccl"));
  EXPECT_THAT(Faults(), ElementsAre());
}

TEST_F(Gpus, MoreRanksThanGpusAreStagedUnlessNcclIsNamed) {
  Have("gpus=2");
  EXPECT_THAT(ResumeToEnd(3, kShort), HasSubstr("so data goes through host memory"));
  EXPECT_THAT(Communicators(), ElementsAre("host"));
  ExpectUnbroken(kShort);
  const Result named = Lockstep("train job.yaml -n 3 --set cluster.communicator=nccl");
  EXPECT_EQ(named.code, 1);
  EXPECT_TRUE(Mentions(named.err, {"NCCL needs a GPU for each rank"}));
}

TEST_F(Gpus, UnfitOnesFailAutoAndDoctorWithTheReason) {
  WriteSystemFile("proc/driver/nvidia/version",
                  "NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.82.01  Wed Oct 27");
  for (const char* command : {"train job.yaml", "doctor"}) {
    Have("driver=11040");
    ExpectRefusal(command, 1, {"driver 470.82.01 (CUDA up to 11.4) is too old"});
    Have("capability=7");
    ExpectRefusal(command, 1, {"compute capability 7."});
  }
}

TEST_F(Gpus, WithNoneVisibleAutoSaysThatItTakesTheCpu) {
  Have("gpus=0");
  const Result result = Lockstep("check job.yaml");
  EXPECT_TRUE(
      Mentions(result.err + result.out, {"shows no GPU, so device auto is the CPU", "(cpu,"}));
  ExpectRefusal("train job.yaml --device cuda", 2, {"shows no GPU"});
}

TEST_F(Gpus, AMissingNcclPluginIsAWarning) {
  Have("gpus=2");
  std::filesystem::create_symlink(start_folder_ / "tests/cuda/cuda.so", "cuda.so");
  SetVariable("LOCKSTEP_PLUGIN_DIR", std::filesystem::current_path());
  SetVariable("LD_LIBRARY_PATH", start_folder_ / "tests/cuda/doubles");
  EXPECT_TRUE(Mentions(ResumeToEnd(2, kShort), {"Warning: without NCCL", "nccl.so is missing"}));
}

TEST_F(Gpus, BadPeerCopiesOrStoresStepDownToNcclWithoutThem) {
  for (const auto& [fault, what] : {std::pair{"bad_copy=0>1", "by a peer copy arrived as zeros"},
                                    {"bad_store=0>1", "by a kernel's stores never arrived"},
                                    {"nccl_zero=0>1", "arrived as zeros"}}) {
    std::filesystem::remove_all("run");
    EXPECT_TRUE(Mentions(
        Survive(fault),
        {"from rank 0 (Double GPU at 0000:1a:00.0) to rank 1 (Double GPU at 0000:1b:00.0) " +
             std::string(what),
         "now using nccl_no_p2p"}));
    EXPECT_THAT(Communicators(), ElementsAre("nccl_no_p2p"));
    EXPECT_THAT(Faults(), ElementsAre("bad_link fall_back [0,1]"));
  }
}

TEST_F(Gpus, WhenNcclFailsEitherWayTheHostStages) {
  EXPECT_TRUE(
      Mentions(Survive("nccl_zero_always=1>0"),
               {"communicator nccl failed", "communicator nccl_no_p2p failed", "now using host"}));
  EXPECT_THAT(Communicators(), ElementsAre("host"));
}

TEST_F(Gpus, ANamedNcclThatFailsStopsTheJob) {
  Have("gpus=2;bad_copy=1>0");
  const Result result = Process(Resume(2, "--set cluster.communicator=nccl")).Wait();
  EXPECT_EQ(result.code, 1);
  EXPECT_TRUE(
      Mentions(result.err, {"from rank 1", "arrived as zeros", "cluster.communicator: auto"}));
  EXPECT_THAT(Faults(), ElementsAre("bad_link stop [0,1]"));
}

TEST_F(Gpus, ATrialThatHangsOrCrashesCostsOnlyItsProcesses) {
  WaitOnlyBriefly();
  for (const auto& [fault, what] : {std::pair{"nccl_hang_init", "NCCL's start failed"},
                                    {"hang_copy=0>1", "it hung for 8s"},
                                    {"nccl_crash", "SIGSEGV"}}) {
    std::filesystem::remove_all("run");
    EXPECT_TRUE(Mentions(Survive(fault), {what, "now using nccl_no_p2p"}));
  }
}

TEST_F(Gpus, ALateErrorOrAHangWhileTrainingIsRedoneAndThenStaged) {
  // The limit also applies to the check of the staged links, which is slow on a busy machine.
  SetVariable("LOCKSTEP_LINK_TIMEOUT", "5");
  for (const auto& [fault, what] : {std::pair{"nccl_error_after=20", "failed on rank 1"},
                                    {"nccl_hang_after=20;nccl_hang_abort", "it hung for 5s"}}) {
    std::filesystem::remove_all("run");
    EXPECT_TRUE(
        Mentions(Survive(fault), {"NCCL's", what, "communicator host takes over from nccl"}));
    EXPECT_THAT(Communicators(), ElementsAre("nccl", "nccl", "host"));
    // A worker that has left a thread inside NCCL exits without unloading CUDA.
    for (const char* log : {"run/logs/rank-0.log", "run/logs/rank-1.log"})
      EXPECT_THAT(ReadText(log), Not(HasSubstr("inside NCCL")));
  }
}

TEST_F(Gpus, ASlowTeardownOfHealthyNcclIsAwaited) {
  Have("gpus=2;nccl_slow_destroy=3");
  Train(2, "--set train.steps=1 --set cluster.communicator=nccl");
  EXPECT_THAT(ReadText("run/logs/rank-0.log") + ReadText("run/logs/rank-1.log"),
              HasSubstr("doubles: destroyed"));
}

TEST_F(Gpus, DrillsReachNccl) {
  EXPECT_TRUE(Mentions(Survive("", "--drill zero-link:from=0,to=1"),
                       {"arrived as zeros", "now using nccl_no_p2p"}));
  std::filesystem::remove_all("run");
  Survive("", "--drill stale-link:from=1,to=0,step=3");
  EXPECT_THAT(Communicators(), ElementsAre("nccl", "host"));
}

TEST_F(Gpus, ARankWhoseGpuHasAnyStickyErrorIsReplaced) {
  Have("gpus=2;error_file=" + std::filesystem::absolute("error").string());
  Process launcher(Resume(2, "--set train.steps=1e9"));
  AwaitGroup(0, 2);
  // An uncorrectable ECC error, a contained error and a launch failure.
  for (const std::string error : {"214", "226", "719"}) {
    const int64_t generation = Events("membership").back().at("generation");
    WriteText("error", error);
    AwaitGroup(generation, 2);
    EXPECT_TRUE(Mentions(launcher.ErrorsSoFar(),
                         {"lost its device", "0000:1b:00.0", "CUDA error " + error}));
  }
  EXPECT_THAT(Communicators(), testing::Each("nccl"));
  StopAndExpectUnbroken(launcher);
}

TEST_F(Gpus, AGpuThatFailsWhileTheRanksRegroupCostsOnlyItsRank) {
  Have("gpus=2;error_file=" + std::filesystem::absolute("error").string());
  Process launcher(Resume(3, "--set train.steps=1e9"));
  AwaitGroup(0, 3);
  const pid_t victim = WorkerPids()[1];
  // Stop the worker first, so that its replacement is the one to meet the error.
  kill(victim, SIGSTOP);
  WriteText("error", "214");
  kill(victim, SIGKILL);
  WaitUntil([&] { return CountOf("lost its device", launcher.ErrorsSoFar()) > 0; });
  AwaitGroup(2, 3);
  EXPECT_THAT(Communicators(), testing::Each("host"));
  StopAndExpectUnbroken(launcher);
}

TEST_F(Gpus, AFullGpuIsNoBadLink) {
  Have("gpus=2;free=6000000");
  for (const char* command : {"train job.yaml", "train job.yaml --overwrite -n 3", "doctor"}) {
    const Result result = Lockstep(command);
    EXPECT_EQ(result.code, 1);
    EXPECT_TRUE(Mentions(result.err, {"out of memory on Double GPU"}));
    EXPECT_THAT(result.err + result.out, Not(HasSubstr("failed its check")));
  }
}

TEST_F(Gpus, ATrialShowsInStatusAndOutlastsAPauseAndAKill) {
  Have("gpus=2;hang_copy=0>1");
  WaitOnlyBriefly();
  Process launcher(Resume(2, kShort));
  WaitUntil([&] { return CountOf("Double GPU", Lockstep("status run").out) == 2; });
  kill(launcher.pid(), SIGSTOP);
  absl::SleepFor(absl::Seconds(8.5));
  kill(launcher.pid(), SIGCONT);
  absl::SleepFor(absl::Milliseconds(300));
  EXPECT_THAT(launcher.ErrorsSoFar(), Not(HasSubstr("hung")));
  const std::vector<pid_t> first = ChildrenOf(launcher.pid());
  ASSERT_EQ(first.size(), 2);
  for (const pid_t pid : first) kill(pid, SIGKILL);
  WaitUntil([&] {
    const std::vector<pid_t> second = ChildrenOf(launcher.pid());
    return second.size() == 2 && second != first &&
           CountOf("Double GPU", Lockstep("status run").out) == 2;
  });
  EXPECT_THAT(ReadText(absl::StrCat("/proc/", ChildrenOf(launcher.pid()).front(), "/cmdline")),
              testing::AllOf(HasSubstr("trial nccl"), Not(HasSubstr("nccl_no_p2p"))));
  kill(launcher.pid(), SIGTERM);
  EXPECT_EQ(launcher.Wait().code, 75);
}

TEST_F(Gpus, NamingNcclWhereItCannotRunSaysSo) {
  ExpectRefusal("train job.yaml --device cpu --set cluster.communicator=nccl", 2,
                {"nccl needs device cuda"});
  ExpectRefusal("doctor --set cluster.communicator=nccl", 2, {"no link between these ranks"});
}

TEST_F(Gpus, LackOfMemoryNamesTheBytesAndAMicroBatchSizeThatFits) {
  auto random = SeededRandom();
  WriteJob(Array::Normal({1024, 1, 16, 16}, random), Array::Filled({1024}, 0), R"(
model: {layers: [{type: conv2d, out_channels: 16, kernel_size: 1}, {type: silu}, {type: global_avg_pool2d}]}
loss: {type: cross_entropy}
optimizer: {type: sgd}
train: {batch_size: 1024, steps: 1}
)");
  for (const auto& [machine, code, what] :
       {std::tuple{"memory=30000000", 2,
                   "MiB for 1 rank on Double GPU at 0000:1a:00.0, which has 28.6 MiB"},
        {"free=36000000", 1, "MiB more are needed"}}) {
    Have(machine);
    const Result result = Lockstep("train job.yaml --set data.eval=null --overwrite");
    EXPECT_EQ(result.code, code);
    EXPECT_TRUE(Mentions(result.err, {what}));
    std::smatch size;
    ASSERT_TRUE(std::regex_search(result.err, size, std::regex(R"(micro_batch_size: (\d+))")))
        << result.err;
    Train(1, "--set data.eval=null --set train.micro_batch_size=" + size.str(1));
  }
}

TEST_F(Gpus, ABatchNormJobStopsRatherThanGoOnWithSharesThatDoNotFit) {
  auto random = SeededRandom();
  WriteJob(Array::Normal({256, 1, 16, 16}, random), Array::Filled({256}, 0), R"(
model: {layers: [{type: conv2d, out_channels: 16, kernel_size: 1}, {type: batch_norm2d}, {type: global_avg_pool2d}]}
loss: {type: cross_entropy}
optimizer: {type: sgd}
train: {batch_size: 256, steps: 1e9}
cluster: {max_restarts: 0}
)");
  Have("gpus=2;memory=12000000");
  ExpectRefusal("check job.yaml -n 1", 2, {"micro_batch_size", "changes the result", "layer '1'"});
  Process launcher(Resume(2, "--set data.eval=null"));
  AwaitGroup(0, 2);
  kill(WorkerPids()[1], SIGKILL);
  const Result result = launcher.Wait();
  EXPECT_EQ(result.code, 75);
  EXPECT_TRUE(Mentions(result.err, {"1 rank left", "no fewer than 2", "is saved"}));
}

TEST_F(Gpus, OneRankWaitsForItsGpuOnceInAStep) {
  Have("count_waits");
  const auto waits = [&](int steps) {
    Train(1, absl::StrCat("--set data.eval=null --set train.steps=", steps));
    return Counted("host waits");
  };
  EXPECT_EQ(waits(25) - waits(5), 20);
}

TEST_F(Gpus, AProfileTimesKernelsOnTheGpuWithoutWaitingForEach) {
  Have("count_waits");
  Train(1, "--set train.steps=6");
  const int64_t plain = Counted("host waits");
  const Result result =
      Lockstep("train job.yaml --output run --overwrite --profile --set train.steps=6");
  EXPECT_LE(Counted("host waits"), plain + 10);  // Each of the 3 profiled steps adds one.
  // The doubles run kernels only once the host waits, so the host's clock would give them no time.
  std::smatch ops;
  ASSERT_TRUE(std::regex_search(result.out, ops, std::regex(R"(\nops +[\d.]+ +([\d.]+)%)")))
      << result.out;
  EXPECT_THAT(std::stod(ops[1]), testing::AllOf(testing::Gt(50), testing::Le(100)));
  // The update runs after the host has finished its step.
  EXPECT_THAT(result.out, testing::ContainsRegex("adamw[a-z_]* +[0-9.]+ +[0-9.]+% +1\\s"));
}

TEST_F(Gpus, SnapshotsGoToPinnedMemoryWhereThatIsPossible) {
  WriteWideGpt2();
  const std::string job = "--set train.steps=2 --set checks.replicas_every_steps=1";
  constexpr int64_t kStateBytes = 2049 * 8 * 12;
  Have("count_bytes");
  const Arrays expected = Train(1, job);
  EXPECT_THAT(Counted("bytes to pageable"),
              testing::AllOf(testing::Ge(0), testing::Lt(kStateBytes)));
  Have("count_bytes;no_registering");
  EXPECT_TRUE(Close(Train(1, job), expected, 0));
  EXPECT_GT(Counted("bytes to pageable"), 2 * kStateBytes);
}

TEST_F(Gpus, RanksRollBackFromASnapshotOfWhichEachHasPinnedASlice) {
  auto random = SeededRandom();
  WriteJob(Array::Normal({4, 700}, random), Array::Below({4}, 1024, random), R"(
model: {layers: [{type: linear, out_features: 1024}]}
loss: {type: cross_entropy}
optimizer: {type: sgd, momentum: 0.9}
train: {batch_size: 2, steps: 3}
)");
  Have("gpus=2");
  const Arrays expected = Train(2);
  EXPECT_TRUE(Close(Train(2, "--drill flip-weight:rank=1,step=2"), expected, 0));
  EXPECT_THAT(Field("fault", "step"), Not(testing::IsEmpty()));
}

TEST_F(Gpus, ShardsGoThroughNcclAndRollBackFromPinnedMemory) {
  Have("gpus=3");
  const std::string shard = " --set train.shard=true --set cluster.communicator=nccl";
  const std::string narrow = absl::StrCat(kShort, "--set train.precision=bf16");
  EXPECT_TRUE(
      Close(Train(3, narrow + shard + " --drill flip-weight:rank=1,step=3"), Train(1, narrow), 0));
  const std::string plain = absl::StrCat(kShort, "--set train.reproducible=false");
  EXPECT_TRUE(Close(Train(3, plain + shard), Train(3, plain), 0));
}

TEST_F(Gpus, ThePlannedMemoryIsWhatARankAllocates) {
  WriteWideGpt2();
  Have("count_bytes");
  for (const char* setting : {"precision=fp32", "precision=bf16", "reproducible=true"}) {
    const std::string job = absl::StrCat("--set train.", setting);
    const double planned =
        Json::parse(Lockstep("check job.yaml --json " + job).out).at("device_bytes");
    Train(1, job);
    EXPECT_NEAR(Counted("bytes at most"), planned, 32 << 10) << setting;
  }
}

TEST_F(Gpus, DoctorNamesThemByIdentityInAnyOrderWithTopologyAndAdvice) {
  const std::string first_switch = "pci0000:00/0000:00:01.0/0000:01:00.0/";
  PlugInGpu(0, first_switch + "0000:02:00.0");
  PlugInGpu(1, first_switch + "0000:02:01.0");
  PlugInGpu(2, first_switch + "0000:02:02.0/0000:05:00.0/0000:06:00.0");
  PlugInGpu(3, "pci0000:00/0000:00:02.0");
  PlugInGpu(4, "pci0000:40/0000:40:01.0");
  PlugInGpu(5, "pci0000:80/0000:80:01.0", /*numa_node=*/1);
  WriteSystemFile("proc/driver/nvidia/version",
                  "NVRM version: NVIDIA UNIX x86_64 Kernel Module  545.23.06  Sun Oct 15");
  Have("gpus=6;bad_copy=0>1");
  SetVariable("CUDA_VISIBLE_DEVICES", "GPU-0202,0,5,4,3,2");
  NoteRanks(2);
  const Result result = Lockstep("doctor -n 2 --json");
  ASSERT_EQ(result.code, 1) << result.err;
  const Json report = Json::parse(result.out);
  EXPECT_TRUE(Mentions(report["devices"][0].dump(),
                       {"0000:1b:00.0", "GPU-02020202-0202-0202-0202-020202020202"}));
  EXPECT_EQ(report["topology"][0], Json({"X", "PIX", "SYS", "NODE", "PHB", "PXB"}));
  EXPECT_TRUE(
      Mentions(report["facts"].dump(), {"545.23.06", "cuDNN", "NCCL 2.", "on, translating"}));
  EXPECT_EQ(report["facts"]["attention"], "the fast kernel is ready");
  EXPECT_TRUE(Mentions(report["advice"].dump(), {"communicator nccl_no_p2p", "iommu=pt",
                                                 "NCCL_P2P_DISABLE=1", "DataParallel"}));
  Strings bad;
  for (const Json& link : report["links"]) {
    if (link["verdict"] == "bad")
      bad.push_back(absl::StrCat(link["communicator"].dump(), link["from_device"].dump(),
                                 link["from"].dump()));
  }
  EXPECT_THAT(bad, ElementsAre(R"("nccl""Double GPU at 0000:1a:00.0"1)"));
}

TEST_F(Gpus, DoctorOutlivesACrashOfNccl) {
  Have("gpus=2;nccl_crash");
  const Result result = Lockstep("doctor");
  EXPECT_EQ(result.code, 1);
  EXPECT_TRUE(Mentions(result.err + result.out,
                       {"SIGSEGV", "trains correctly here on communicator nccl_no_p2p"}));
}

TEST_F(Gpus, BenchChecksEachOfNcclsCollectives) {
  Have("gpus=3");
  for (const std::string collective : {"all_reduce", "broadcast", "all_gather", "all_to_all"}) {
    const Result result = Lockstep("bench " + collective + " -b 12 -e 1M -f 64 --iters 1 -w 0");
    EXPECT_EQ(result.code, 0) << result.err;
    EXPECT_THAT(result.out, HasSubstr("3 ranks (cuda, communicator nccl)"));
  }
}

class SmallGpt2 : public Gpus {
 protected:
  SmallGpt2() {
    auto random = SeededRandom();
    const Array tokens = Array::Below({8, 8}, 11, random);
    WriteJob(tokens, tokens, R"(
model:
  type: gpt2
  config: {vocab_size: 11, n_positions: 8, n_embd: 16, n_head: 2, n_layer: 2, attn_pdrop: 0.5,
           resid_pdrop: 0, embd_pdrop: 0}
optimizer: {type: sgd, lr: 0.1}
loss: {type: cross_entropy}
train: {batch_size: 8, steps: 2, precision: bf16}
checks: {audit_every_steps: 1}
device: cuda)");
  }

  static std::vector<Json> AttentionFallbacks() {
    std::vector<Json> events = Events("fallback");
    std::erase_if(events, [](const Json& event) { return !Mentions(event.dump(), {"attention"}); });
    return events;
  }
};

TEST_F(SmallGpt2, SaysOnceThatAttentionFallsBack) {
  Have("gpus=2");
  Train(1);
  EXPECT_THAT(AttentionFallbacks(), ElementsAre());
  const std::string sentence =
      "attention runs in Lockstep's own, slower kernel: cuDNN's needs bf16 precision";
  NoteRanks(2);
  const Result trained =
      Lockstep("train job.yaml -n 2 --output run --overwrite --set train.precision=fp32");
  EXPECT_EQ(CountOf("Note: " + sentence, trained.err), 1) << trained.err;
  ASSERT_EQ(AttentionFallbacks().size(), 1);
  EXPECT_EQ(AttentionFallbacks()[0].at("message"), sentence);
  EXPECT_EQ(AttentionFallbacks()[0].at("ranks"), Json({0, 1}));
  EXPECT_EQ(CountOf("Note: " + sentence, Lockstep("eval run").err), 1);
}

TEST_F(SmallGpt2, AuditsPassThoughOneRankDrawsOtherMasks) {
  Have("gpus=2;no_plans_on=1");
  Train(2);
  EXPECT_THAT(Faults(), ElementsAre());
  ASSERT_EQ(AttentionFallbacks().size(), 1);
  EXPECT_EQ(AttentionFallbacks()[0].at("message"),
            "on rank 1, attention runs in Lockstep's own, slower kernel: cuDNN: no engine");
}

TEST_F(SmallGpt2, OtherMasksDoNotExcuseAGradientThatIsFarOff) {
  Have("gpus=2;no_plans_on=1");
  NoteRanks(2);
  const Result result = Lockstep(
      "train job.yaml -n 2 --output run --set data.eval=null --drill wrong-compute:rank=1,bit=25");
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.err, HasSubstr("computed different gradients"));
}

TEST_F(Gpus, DoctorSaysWhyAttentionWouldBeSlow) {
  Have("gpus=2;no_plans");
  NoteRanks(2);
  EXPECT_TRUE(Mentions(Lockstep("doctor -n 2").out, {"slower kernel: cuDNN: no engine"}));
}

}  // namespace
}  // namespace lockstep::test
