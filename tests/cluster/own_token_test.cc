// Jobs that are given no token, and so take their user's own.

#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

// Returns `command` as `wrapper` would run it.
Strings Under(Strings wrapper, const Strings& command) {
  wrapper.insert(wrapper.end(), command.begin(), command.end());
  return wrapper;
}

class OwnToken : public Hosts {
 protected:
  static constexpr const char* kFile = ".config/lockstep/token";
  static constexpr uid_t kNobody = 65534;

  void SetUp() override {
    Build(Network::kLoopback);
    for (const char* name : {"LOCKSTEP_TOKEN", "XDG_CONFIG_HOME"}) SetVariable(name, std::nullopt);
    std::filesystem::create_directory("temporary");
    SetVariable("TMPDIR", std::filesystem::absolute("temporary"));
  }

  // Starts one of `count` tasks on this machine, as torchrun does.
  std::unique_ptr<Process> StartTask(int rank, int count, const std::string& arguments) const {
    const int port = std::stoi(Address().substr(Address().find(':') + 1));
    return std::make_unique<Process>(
        Under({"env", absl::StrCat("RANK=", rank), absl::StrCat("LOCAL_RANK=", rank),
               absl::StrCat("WORLD_SIZE=", count), absl::StrCat("LOCAL_WORLD_SIZE=", count),
               "MASTER_ADDR=localhost", absl::StrCat("MASTER_PORT=", port - 1)},
              Command("train job.yaml --output run" + arguments)));
  }

  Result Status() const { return Lockstep("status --coordinator " + Address()); }

  static mode_t ModeOf(const std::string& path) {
    return static_cast<mode_t>(std::filesystem::status(path).permissions());
  }
};

TEST_F(OwnToken, AnotherUserCanNeitherJoinNorReadTheSettings) {
  const Strings as_nobody = {"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"};
  // The program may lie in a private folder, which the capability lets the other user load it from.
  const Strings theirs =
      Under(as_nobody, {"--inh-caps=+dac_override", "--ambient-caps=+dac_override", "env",
                        "HOME=" + std::filesystem::absolute("theirs").string()});
  if (geteuid() != 0 || Process(Under(theirs, {"true"})).Wait().code != 0)
    GTEST_SKIP() << "acting as another user needs root and setpriv";
  std::filesystem::create_directory("theirs");
  chmod(".", 0755);
  Job job;
  for (const int rank : {0, 1}) job[absl::StrCat(rank)] = StartTask(rank, 2, kEndless);
  AwaitGroup(0, 2);
  EXPECT_EQ(Status().code, 0);

  const std::string join =
      "train job.yaml -n 1 --nodes 2 --output theirs/run --set cluster.join_timeout=5s";
  for (const std::string& command : {std::string("status"), join, join + kEndless}) {
    for (const char* flag : {"", " --insecure"}) {
      const std::string arguments = absl::StrCat(command, flag, " --coordinator ", Address());
      const Result result = Process(Under(theirs, Command(arguments))).Wait();
      EXPECT_NE(result.code, 0) << command;
      EXPECT_THAT(result.err, HasSubstr("token"));
      EXPECT_THAT(result.out + result.err,
                  Not(testing::ContainsRegex("train.steps|no room|phase")));
    }
  }
  EXPECT_EQ(Process(Under(as_nobody, {"cat", "job.yaml"})).Wait().code, 0);
  EXPECT_NE(Process(Under(as_nobody, {"cat", kFile})).Wait().code, 0);
  EXPECT_EQ(Generation(), 1);
  Stop(job);
}

TEST_F(OwnToken, TasksThatRaceToMakeItAllGetTheSame) {
  Job job;
  for (int rank = 0; rank < 4; ++rank) job[absl::StrCat(rank)] = StartTask(rank, 4, "");
  std::string output;
  for (const auto& [rank, task] : job) {
    const Result result = task->Wait();
    EXPECT_EQ(result.code, 0) << result.err;
    output += result.out + result.err;
  }
  EXPECT_EQ(FolderContents(".config/lockstep").size(), 1);
  EXPECT_EQ(ModeOf(kFile), 0600);
  const std::string token = ReadText(kFile).substr(0, 64);
  EXPECT_THAT(token, testing::MatchesRegex("[0-9a-f]{64}"));
  for (const auto& [path, bytes] : FolderContents("run")) output += bytes;
  EXPECT_THAT(output, Not(HasSubstr(token)));
}

TEST_F(OwnToken, MachinesWithSeparateHomesAreToldAtOnceWhatToDo) {
  const auto coordinator = StartCoordinator();
  std::filesystem::create_directory("elsewhere");
  SetVariable("HOME", std::filesystem::absolute("elsewhere"));
  const Result refused = Start("b", "train job.yaml --nodes 1")->Wait();
  EXPECT_EQ(refused.code, 2);
  EXPECT_TRUE(
      Mentions(refused.err, {"the token is not this job's", absl::StrCat("elsewhere/", kFile),
                             "the same LOCKSTEP_TOKEN or --token-file"}));
  EXPECT_EQ(Start("b", absl::StrCat("train job.yaml --nodes 1 --token-file ", kFile))->Wait().code,
            0);
}

TEST_F(OwnToken, IsKeptInTheTemporaryFolderIfTheHomeCannotHoldIt) {
  SetVariable("HOME", std::filesystem::absolute("job.yaml"));
  const auto coordinator = StartCoordinator();
  EXPECT_EQ(ModeOf(absl::StrCat("temporary/lockstep-token-", geteuid())), 0600);
  EXPECT_THAT(Lockstep("status --insecure --coordinator " + Address()).err,
              HasSubstr("leave out --insecure"));

  SetVariable("TMPDIR", std::filesystem::absolute("job.yaml"));
  ExpectRefusal("status --coordinator " + Address(), {"cannot be made", "LOCKSTEP_TOKEN"});
}

TEST_F(OwnToken, OneThatOthersCouldKnowIsRefused) {
  const std::string command = "coordinator --listen " + Address();
  WriteText(kFile, kToken);
  chmod(kFile, 0640);
  ExpectRefusal(command, {kFile, "open to other users", "remove it"});
  chmod(kFile, 0600);
  std::filesystem::rename(kFile, "linked");
  std::filesystem::create_symlink(std::filesystem::absolute("linked"), kFile);
  ExpectRefusal(command, {kFile, "not a plain file that you own"});
  std::filesystem::rename("linked", kFile);
  if (geteuid() == 0 && chown(kFile, kNobody, kNobody) == 0)
    ExpectRefusal(command, {kFile, "not a plain file that you own"});

  std::filesystem::remove(kFile);
  const auto coordinator = StartCoordinator();
  EXPECT_THAT(ReadText(kFile), Not(HasSubstr(kToken)));
}

}  // namespace
}  // namespace lockstep::test
