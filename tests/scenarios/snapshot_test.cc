// The machine's one snapshot, under ranks that die while they copy or write it, and stray writes.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "core/base/file.h"
#include "tests/scenarios/faulty_disk.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

// Every third step has a checkpoint. The loss falls, so the best weights are those of step 3.
class Snapshots : public FaultyDisk {
 protected:
  // It is large enough for each of two ranks to have a slice to copy.
  static constexpr int64_t kStateBytes = 3 * sizeof(float) * (65 * 6000 + 6001 * 5);

  Snapshots() {
    auto random = SeededRandom();
    const Array inputs = Array::Normal({8, 64}, random);
    WriteJob(inputs, Array::Below({8}, 5, random), R"(
model: {layers: [{type: linear, out_features: 6000}, {type: linear, out_features: 5}]}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.00001}
checkpoint: {every_steps: 3, keep: 10, best: {metric: loss, mode: max}}
train: {batch_size: 8, micro_batch_size: 4, steps: 10, eval_every_steps: 3, reproducible: true}
)");
    fs::copy_file(start_folder_ / "tests/support/snapshot_trap.so", "trap.so");
  }

  // Returns once the writer of step 3 is held up, and the ranks wait for it to save step 6.
  std::unique_ptr<Process> StartAndHold(int ranks, const std::string& more_arguments = "") const {
    for (const char* path : {"run", "is-held", "go-on"}) fs::remove_all(path);
    Strings command = Resume(ranks, more_arguments);
    command.insert(command.begin(), {"env", "LD_PRELOAD=./disk.so ./trap.so"});
    auto launcher = std::make_unique<Process>(OnFaultyDisk(command, "HOLD=best.safetensors"));
    WaitUntil([] { return fs::exists("is-held") && Events("eval").size() == 2; });
    return launcher;
  }

  static void SetTrap(pid_t worker, int signal) {
    const std::string order = absl::StrCat("trap-", worker);
    WriteText(order, absl::StrCat(signal));
    WaitUntil([&] { return !fs::exists(order); });
  }

  static void KillAndAwait(const std::vector<pid_t>& workers) {
    for (const pid_t worker : workers) kill(worker, SIGSTOP);  // None may outlast another.
    for (const pid_t worker : workers) kill(worker, SIGKILL);
    WaitUntil([&] { return std::ranges::none_of(workers, IsAlive); });
  }

  static Fd OpenSnapshotOf(const Process& launcher) {
    for (const fs::path& link :
         fs::directory_iterator(absl::StrCat("/proc/", launcher.pid(), "/fd"))) {
      std::error_code ignored;
      if (Mentions(fs::read_symlink(link, ignored).string(), {"lockstep-snapshot"}))
        return Fd(open(link.c_str(), O_RDWR | O_CLOEXEC));
    }
    throw std::runtime_error("the launcher has no snapshot");
  }

  // As faulty memory would, or an evicted worker that wakes up. It hits a weight.
  static void SpoilSnapshotOf(const Process& launcher) {
    Must(Mapping::Create(OpenSnapshotOf(launcher), Mapping::Access::kReadWrite))->data()[8192] ^= 1;
  }

  // Lets the job finish, and gives its messages.
  std::string FinishAndExpectEveryFile(Process& launcher) const {
    WriteText("go-on", "");
    const Result result = launcher.Wait();
    EXPECT_EQ(result.code, 0) << result.err;
    ExpectUnbroken("");
    const Strings names = {"step-00000003", "step-00000006", "step-00000009", "step-00000010"};
    Strings all = extra_;
    all.insert(all.end(), names.begin(), names.end());
    EXPECT_EQ(CheckpointNames(), all);
    const fs::path oracle = absl::StrCat("oracle", std::hash<std::string>()(""));
    for (const std::string& name : names) {
      for (const std::string& file : compared_) {
        const fs::path path = fs::path("checkpoints") / name / file;
        EXPECT_TRUE(ReadText("run" / path) == ReadText(oracle / path)) << path;
      }
    }
    EXPECT_TRUE(Close(ParseArrays(ReadText("run/best.safetensors")),
                      ParseArrays(ReadText("run/checkpoints/step-00000003/model.safetensors")), 0));
    return result.err;
  }

  Strings compared_ = {"model.safetensors", "optimizer.safetensors"};  // In each checkpoint.
  Strings extra_;  // Checkpoints that come before the periodic ones.
};

class ShardedSnapshots : public Snapshots {
 protected:
  ShardedSnapshots() { compared_.pop_back(); }

  std::unique_ptr<Process> StartAndHold(const std::string& more_arguments = "") const {
    return Snapshots::StartAndHold(3, "--set train.shard=true " + more_arguments);
  }
};

TEST_F(Snapshots, ThereIsOneForAllRanksAndItIsReservedBeforeAnySave) {
  const Process launcher(Resume(
      3,
      "--set train.steps=1e9 --set checkpoint.every_steps=1e6 --set train.eval_every_steps=1e6"));
  AwaitGroup(0, 3);
  struct stat file{};
  ASSERT_EQ(fstat(OpenSnapshotOf(launcher).get(), &file), 0);
  EXPECT_NEAR(static_cast<double>(file.st_size), kStateBytes, 16384);
  EXPECT_GE(file.st_blocks * 512, file.st_size);
  for (const pid_t worker : WorkerPids()) {
    const std::string maps = Must(ReadFile(absl::StrCat("/proc/", worker, "/maps"), 1 << 20));
    EXPECT_EQ(CountOf("lockstep-snapshot", maps), 1);
    EXPECT_THAT(maps,
                testing::ContainsRegex(absl::StrCat(file.st_ino, " +/memfd:lockstep-snapshot")));
  }
}

TEST_F(Snapshots, OneThatCannotBeReservedEndsTheJobBeforeItsFirstStep) {
  Strings command = Resume(1, "");
  command.insert(command.begin(), {"bash", "-c", "ulimit -f 4000 && exec \"$@\"", "bash"});
  const Result result = Process(command).Wait();
  EXPECT_EQ(result.code, 2);
  EXPECT_TRUE(Mentions(result.err, {"for the snapshot", "ulimit -f"}));
  EXPECT_THAT(result.err, Not(HasSubstr("step 1")));
}

TEST_F(Snapshots, TheSurvivorsTakeItAgainIfARankIsLostWhileItCopies) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const auto launcher = StartAndHold(2, "--set cluster.heartbeat_timeout=3s");
    SetTrap(WorkerPids().back(), signal);
    FinishAndExpectEveryFile(*launcher);
    ASSERT_THAT(Faults(), ElementsAre("rank_lost reform [1]"));
    EXPECT_EQ(Events("fault").front().at("during"), Json::array({"save"}));
    EXPECT_EQ(Events("step").size(), 10);
  }
}

TEST_F(Snapshots, TheCheckpointIsLoadedIfTheOnlyRankDiesWhileItCopies) {
  const auto launcher = StartAndHold(1);
  SetTrap(WorkerPids().back(), SIGKILL);
  EXPECT_THAT(FinishAndExpectEveryFile(*launcher),
              HasSubstr("No rank has kept the state; going on from step 4\n"));
}

TEST_F(Snapshots, AnotherRankFinishesTheSaveOfAWriterThatDies) {
  const auto launcher = StartAndHold(2, "--set cluster.max_restarts=0");
  KillAndAwait({WorkerPids().front()});
  FinishAndExpectEveryFile(*launcher);
  EXPECT_EQ(Events("step").size(), 10);
}

TEST_F(Snapshots, ReplacementsFinishTheSaveAndGoOnFromItIfAllRanksDie) {
  for (const int ranks : {1, 2}) {
    const auto launcher = StartAndHold(ranks);
    KillAndAwait(WorkerPids());
    EXPECT_THAT(FinishAndExpectEveryFile(*launcher),
                HasSubstr("going on from step 4 with the last snapshot"));
  }
}

TEST_F(Snapshots, OneThatChangesWhileItIsWrittenIsNeverPublished) {
  const auto launcher = StartAndHold(2);
  SpoilSnapshotOf(*launcher);
  EXPECT_TRUE(Mentions(FinishAndExpectEveryFile(*launcher),
                       {"a snapshot in the memory of rank 0", "the last checkpoint"}));
  EXPECT_THAT(Faults(), ElementsAre("replica_mismatch roll_back [0]"));
}

TEST_F(Snapshots, ReplacementsNeitherRestoreNorWriteADamagedOne) {
  const auto launcher = StartAndHold(1);
  SpoilSnapshotOf(*launcher);
  KillAndAwait(WorkerPids());
  EXPECT_THAT(FinishAndExpectEveryFile(*launcher), HasSubstr("going on from step 1\n"));
}

TEST_F(ShardedSnapshots, FewerRanksFinishTheSaveOfAWriterThatDies) {
  const auto launcher = StartAndHold("--set cluster.max_restarts=0");
  KillAndAwait({WorkerPids().front()});
  FinishAndExpectEveryFile(*launcher);
  EXPECT_TRUE(fs::exists("run/checkpoints/step-00000003/optimizer-00003-of-00003.safetensors"));
  EXPECT_EQ(Events("step").size(), 10);
}

TEST_F(ShardedSnapshots, ReplacementsFinishTheSaveAndGoOnFromItIfAllRanksDie) {
  const auto launcher = StartAndHold();
  KillAndAwait(WorkerPids());
  EXPECT_THAT(FinishAndExpectEveryFile(*launcher),
              HasSubstr("going on from step 4 with the last snapshot"));
}

TEST_F(ShardedSnapshots, AShardThatChangesWhileItIsWrittenIsNeverPublished) {
  extra_ = {"step-00000001"};  // It makes up for the one that is dropped.
  const auto launcher = StartAndHold();
  SpoilSnapshotOf(*launcher);
  EXPECT_THAT(FinishAndExpectEveryFile(*launcher), HasSubstr("a snapshot in the memory of rank 0"));
}

}  // namespace
}  // namespace lockstep::test
