// One machine's copy of a file changes.

#include "tests/cluster/hosts.h"
#include "tests/support/changes.h"

namespace lockstep::test {
namespace {

class ChangedCopy : public Hosts {
 protected:
  void SetUp() override { Build(Network::kLoopback); }

  // Host a has checked its files, and waits for host b, when `path` changes.
  void ExpectRefusalOfAChangeBeforeTheStart(const std::string& command, const std::string& key,
                                            const std::string& path) const {
    std::filesystem::copy_file(path, "copy");
    const auto start = [&](const std::string& host, const std::string& more) {
      return std::make_unique<Process>(On(
          host, Command(absl::StrCat(command, " --nodes 2 -n 1 --coordinator ", Address(), more))));
    };
    const bool trains = command.starts_with("train");
    Job job;
    job["a"] = start("a", absl::StrCat(" --set ", key, "=copy", trains ? " --output run" : ""));
    AwaitWords(*job["a"], "1 of 2 machines");
    FlipLastByte("copy");
    job["b"] = start("b", absl::StrCat(" --set ", key, "=", path, trains ? " --output run-b" : ""));
    const Result result = job["a"]->Wait();
    EXPECT_THAT(result.code, testing::AnyOf(1, 2));
    EXPECT_THAT(result.err, HasSubstr("copy has changed"));
    EXPECT_EQ(result.out, "");
    EXPECT_THAT(CheckpointNames(), ElementsAre());
  }

  void WriteFirstWeights() const {
    ASSERT_EQ(Lockstep("train job.yaml -n 1 --output first --set train.steps=1").code, 0);
    std::filesystem::copy_file("first/model.safetensors", "w.safetensors");
  }
};

TEST_F(ChangedCopy, AllMachinesStopAndSave) {
  std::filesystem::copy_file("x.npy", "copy.npy");
  const std::string command = absl::StrCat("train job.yaml --nodes 2", kEndless);
  Job job;
  job["a"] = Start("a", command);
  job["b"] = Start("b", command + " --set data.train.inputs=copy.npy");
  AwaitGroup(0, 3);
  Truncate("copy.npy", 0);
  const Result result = ExpectAllExit(job, 1);
  EXPECT_TRUE(Mentions(result.err, {"on rank 2, ", "copy.npy has changed",
                                    absl::StrCat("step ", LastStep(), " is saved")}));
  EXPECT_TRUE(Exists("run-b/checkpoints/" + CheckpointNames().back()));
  const std::string arguments = absl::StrCat("--set train.steps=", LastStep() + 3);
  ResumeToEnd(1, arguments);
  ExpectUnbroken(arguments);
}

TEST_F(ChangedCopy, DataThatChangesAfterItsFingerprintIsNotTrainedOn) {
  ExpectRefusalOfAChangeBeforeTheStart("train job.yaml", "data.train.inputs", "x.npy");
}

TEST_F(ChangedCopy, DataThatChangesAfterItsCheckIsNotEvaluatedOn) {
  WriteFirstWeights();
  ExpectRefusalOfAChangeBeforeTheStart("eval first", "data.eval.inputs", "x.npy");
}

TEST_F(ChangedCopy, WeightsThatChangeAfterTheirCheckAreNotTrainedOn) {
  WriteFirstWeights();
  ExpectRefusalOfAChangeBeforeTheStart("train job.yaml", "model.weights", "w.safetensors");
}

}  // namespace
}  // namespace lockstep::test
