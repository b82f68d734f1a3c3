// What the shipped Kubernetes manifests rely on, with processes in place of pods.

#include <csignal>

#include "tests/cluster/hosts.h"
#include "tests/cluster/words.h"
#include "yaml-cpp/yaml.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Kubernetes : public Hosts {
 protected:
  void SetUp() override {
    Build(Network::kLoopback);
    manifests_ = YAML::LoadAllFromFile(start_folder_ / "configs/deploy/kubernetes.yaml");
  }

  YAML::Node JobSpec() const { return manifests_.back()["spec"]; }

  std::unique_ptr<Process> StartPod(int index) const {
    Strings variables = {"env", absl::StrCat("JOB_COMPLETION_INDEX=", index)};
    for (const YAML::Node& variable : JobSpec()["template"]["spec"]["containers"][0]["env"]) {
      if (variable["name"].Scalar() == "LOCKSTEP_NODES")
        variables.push_back("LOCKSTEP_NODES=" + variable["value"].Scalar());
    }
    return std::make_unique<Process>(
        On(absl::StrCat("pod-", index),
           variables + Command(absl::StrCat("train job.yaml --output run --resume -n 1", kEndless,
                                            " --coordinator ", Address()))));
  }

  // Runs `arguments` on a copy of `folder` once for each of its calls on files, with that call
  // failing as it may on NFS.
  void ExpectNoStaleHandleIsBlamedOnTheUser(const std::string& folder,
                                            const std::string& arguments) const {
    fs::copy_file(start_folder_ / "tests/support/faulty_disk.so", "disk.so");
    int failures = 0;
    for (int call = 1;; ++call) {
      fs::remove_all("run");
      if (!folder.empty()) fs::copy(folder, "run", fs::copy_options::recursive);
      const Result result =
          Process(Words(absl::StrCat("env LD_PRELOAD=./disk.so STALE_AT_CALL=", call)) +
                  Command("train job.yaml --output run --resume -n 1 " + arguments))
              .Wait();
      if (!fs::exists("was-stale")) break;
      EXPECT_THAT(result.code, testing::AnyOf(0, 1)) << ReadText("was-stale") << ": " << result.err;
      failures += result.code;
      fs::remove("was-stale");
    }
    EXPECT_GE(failures, 3);
  }

  std::vector<YAML::Node> manifests_;
};

TEST_F(Kubernetes, ApplyingTheManifestsCannotChangeTheToken) {
  ASSERT_FALSE(manifests_.empty());
  for (const YAML::Node& manifest : manifests_) EXPECT_NE(manifest["kind"].Scalar(), "Secret");
}

TEST_F(Kubernetes, TheOthersTrainOnWhileADrainedPodIsReplaced) {
  Job job;
  job["a"] = StartPod(0);  // On loopback, the first to come serves the coordinator.
  AwaitWords(*job["a"], "1 of");
  for (int index = 1; index < JobSpec()["parallelism"].as<int>(); ++index)
    job[absl::StrCat(index)] = StartPod(index);
  AwaitGroup(0, 4);
  kill(job["2"]->pid(), SIGTERM);
  EXPECT_EQ(job["2"]->Wait().code, 75);
  AwaitGroup(1, 3);
  job["2"] = StartPod(2);
  AwaitGroup(2, 4);
  EXPECT_THAT(Events("end"), testing::IsEmpty());
  kill(job["a"]->pid(), SIGTERM);
  ExpectAllExit(job, 75);
}

// The manifests fail the whole Job on status 2.
TEST_F(Kubernetes, ASystemErrorAsARunBeginsIsNotTheUsersMistake) {
  ExpectNoStaleHandleIsBlamedOnTheUser("", "--set train.steps=1");
}

TEST_F(Kubernetes, ASystemErrorAsARunResumesIsNotTheUsersMistake) {
  ResumeToEnd(1, "--set train.steps=1");
  fs::rename("run", "earlier");
  ExpectNoStaleHandleIsBlamedOnTheUser("earlier", "--set train.steps=2");
}

}  // namespace
}  // namespace lockstep::test
