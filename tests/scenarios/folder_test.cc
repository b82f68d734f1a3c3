// What becomes of a job whose folder is moved, deleted, wanted by another job or out of room, and
// what `status` says of it.

#include <unistd.h>

#include <csignal>
#include <cstring>

#include "absl/strings/match.h"
#include "tests/scenarios/faulty_disk.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Folders : public FaultyDisk {
 protected:
  static constexpr const char* kWithBest =
      " --set checkpoint.best.metric=loss --set checkpoint.best.mode=max"
      " --set train.eval_every_steps=2";
  static constexpr const char* kForEver = " --set train.steps=1e9";

  Folders() { SetVariable("LOCKSTEP_SAVE_TIMEOUT", "0.1"); }

  static void AwaitSteps() {
    WaitUntil([] { return fs::exists("run/best.safetensors") && Events("step").size() > 10; });
  }

  // Starts a job that pauses as it is about to write `file`, by default its final model.
  std::unique_ptr<Process> StartAndPause(const std::string& variable = "A=",
                                         const std::string& file = "model.safetensors.",
                                         const std::string& arguments = "") const {
    for (const char* sign : {"is-held", "go-on"}) fs::remove(sign);
    Strings command = Resume(1, kWithBest + arguments);
    command.insert(command.begin(), "HOLD=" + file);
    auto launcher = std::make_unique<Process>(OnFaultyDisk(command, variable));
    WaitUntil([] { return fs::exists("is-held"); });
    return launcher;
  }

  static Result Finish(Process& launcher) {
    WriteText("go-on", "");
    return launcher.Wait();
  }

  // There must be one, and only its owner may enter it.
  static std::string RescueFolder(const std::string& parent = ".") {
    Strings found;
    for (const fs::path& entry : fs::directory_iterator(parent)) {
      if (entry.filename().string().starts_with("run.rescued-"))
        found.push_back(fs::canonical(entry));
    }
    EXPECT_EQ(found.size(), 1);
    EXPECT_EQ(fs::status(found.at(0)).permissions(), fs::perms::owner_all);
    return found.at(0);
  }

  // That folder holds all of a finished run.
  void ExpectWholeRunIn(const std::string& folder) const {
    fs::remove_all("run");
    fs::rename(folder, "run");
    ExpectUnbroken(kWithBest);
    EXPECT_EQ(Lockstep("eval run -n 1").code, 0);
    EXPECT_THAT(Lockstep("train run --resume").err, HasSubstr("already finished"));
  }
};

TEST_F(Folders, AJobFollowsItsMovedFolderAndLeavesTheNextRunAlone) {
  const auto launcher = StartAndPause();
  fs::rename("run", "moved");
  ResumeToEnd(1, "--set seed=99 --set train.steps=2");
  const auto other_run = FolderContents("run");
  const Result result = Finish(*launcher);
  EXPECT_EQ(result.code, 0) << result.err;
  EXPECT_TRUE(Mentions(result.err, {"run has been moved to", "/moved"}));
  EXPECT_THAT(result.out, HasSubstr("/moved/model.safetensors"));
  EXPECT_TRUE(FolderContents("run") == other_run);
  ExpectWholeRunIn("moved");
}

TEST_F(Folders, AJobWhoseFolderIsDeletedOrTakenSavesElsewhere) {
  for (const bool keeps_folder : {false, true}) {
    const auto launcher = StartAndPause();
    for (const fs::path& entry : fs::directory_iterator("run")) fs::remove_all(entry);
    if (!keeps_folder) fs::remove("run");
    ResumeToEnd(1, "--set seed=99 --set train.steps=2");
    const auto other_run = FolderContents("run");
    const Result result = Finish(*launcher);
    EXPECT_EQ(result.code, 1);
    EXPECT_TRUE(
        Mentions(result.err, {keeps_folder ? "another job has taken run" : "run has been deleted",
                              "has finished, but it is in " + RescueFolder()}));
    EXPECT_THAT(result.err + result.out, Not(HasSubstr("/proc/")));
    EXPECT_TRUE(FolderContents("run") == other_run);
    ExpectWholeRunIn(RescueFolder());
    fs::remove_all("run");
  }
}

TEST_F(Folders, AJobFillsItsEmptiedFolderAgain) {
  const auto launcher = StartAndPause();
  for (const fs::path& entry : fs::directory_iterator("run")) fs::remove_all(entry);
  const Result result = Finish(*launcher);
  EXPECT_EQ(result.code, 0) << result.err;
  fs::rename("run", "filled");
  ExpectWholeRunIn("filled");
}

TEST_F(Folders, CheckpointsGoOnElsewhereOnceTheFolderIsDeleted) {
  Process launcher(
      Resume(2, absl::StrCat(kWithBest, kForEver, " --set checkpoint.every_steps=20")));
  AwaitSteps();
  fs::rename("run", "doomed");
  WaitUntil([] {
    std::error_code error;
    fs::remove_all("doomed", error);
    return !fs::exists("doomed");
  });
  WaitUntil([&] { return absl::StrContains(launcher.ErrorsSoFar(), "instead"); });
  kill(launcher.pid(), SIGKILL);
  launcher.Wait();
  fs::rename(RescueFolder(), "run");
  const std::string length =
      absl::StrCat(kWithBest, " --set train.steps=", std::ranges::max(Field("step", "step")) + 3);
  EXPECT_THAT(ResumeToEnd(1, length), HasSubstr("Resuming after step"));
  ExpectUnbroken(length);
}

TEST_F(Folders, ASecondJobIsRefusedWhereOnlyFilesCanBeLocked) {
  const auto launcher = StartAndPause("LOCKS=folders-are-local");
  const Result second = Process(OnFaultyDisk(Resume(1, ""), "LOCKS=folders-are-local")).Wait();
  EXPECT_EQ(second.code, 2);
  EXPECT_THAT(second.err, HasSubstr("another job is running in run"));
  EXPECT_EQ(Finish(*launcher).code, 0);
}

TEST_F(Folders, WithoutLocksAJobWarnsAndStatusDoesNotGuess) {
  Process launcher(OnFaultyDisk(Resume(1, absl::StrCat(kWithBest, kForEver)), "LOCKS=none"));
  AwaitSteps();
  EXPECT_THAT(launcher.ErrorsSoFar(), HasSubstr("Warning: nothing keeps a second job out of run"));
  kill(launcher.pid(), SIGKILL);
  launcher.Wait();
  EXPECT_THAT(Process(OnFaultyDisk(Command("status run"), "LOCKS=none")).Wait().out,
              HasSubstr("may be running or killed"));
}

TEST_F(Folders, TheLastSaveWaitsForRoom) {
  SetVariable("LOCKSTEP_SAVE_TIMEOUT", "600");
  const auto launcher = StartAndPause();
  WriteText("disk-is-full", "");
  WriteText("go-on", "");
  WaitUntil([&] { return absl::StrContains(launcher->ErrorsSoFar(), "holding the state"); });
  fs::remove("disk-is-full");
  const Result result = launcher->Wait();
  EXPECT_EQ(result.code, 0) << result.err;
  ExpectUnbroken(kWithBest);
}

TEST_F(Folders, TheLastSaveGoesElsewhereFromAFullReadOnlyOrVanishedDisk) {
  for (const int error : {ENOSPC, EDQUOT, EROFS, ESTALE}) {
    SCOPED_TRACE(error);
    const auto launcher = StartAndPause(absl::StrCat("DISK_ERROR=", error));
    WriteText("disk-is-full", "");
    const Result result = Finish(*launcher);
    EXPECT_EQ(result.code, 1);
    EXPECT_TRUE(Mentions(result.err, {strerror(error), "holding the state",
                                      "the run is saved in " + RescueFolder()}));
    fs::remove("disk-is-full");
    ExpectWholeRunIn(RescueFolder());
    fs::remove_all("run");
  }
}

TEST_F(Folders, AStopThatCannotSaveSaysHowToResumeFromElsewhere) {
  fs::create_directory("spare");
  SetVariable("LOCKSTEP_RESCUE_DIR", "spare");
  Process launcher(OnFaultyDisk(Resume(2, absl::StrCat(kWithBest, kForEver))));
  AwaitSteps();
  WriteText("disk-is-full", "");
  kill(launcher.pid(), SIGTERM);
  const Result result = launcher.Wait();
  EXPECT_EQ(result.code, 1);
  const std::string rescue = RescueFolder("spare");
  const std::string command = absl::StrCat("train ", rescue, " --resume");
  EXPECT_THAT(result.err, HasSubstr("`lockstep " + command + "` goes on from there"));
  const std::string length =
      absl::StrCat(" --set train.steps=", Events("step", rescue).back()["step"].get<int64_t>() + 3);
  EXPECT_THAT(Lockstep(command + " -n 1" + length).err, HasSubstr("Resuming after step"));
  fs::remove_all("run");
  fs::rename(rescue, "run");
  ExpectUnbroken(kWithBest + length);
}

TEST_F(Folders, ARankThatSavesAloneOnAFullDiskIsRescuedToo) {
  SetVariable("LOCKSTEP_TIME_SCALE", "0.1");
  Process launcher(OnFaultyDisk(
      Resume(2, "--drill slow:rank=0,ms=600000,step=3 --set checks.stall_timeout=1s")));
  WaitUntil([&] { return absl::StrContains(launcher.ErrorsSoFar(), "at step 3, nothing has"); });
  WriteText("disk-is-full", "");
  kill(launcher.pid(), SIGTERM);
  const Result result = launcher.Wait();
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.err, HasSubstr("in a stall; step 2 is saved in " + RescueFolder()));
}

TEST_F(Folders, ADraftDoesNotTakeTheNameOfOneByAnotherHostWithTheSamePid) {
  const auto launcher = StartAndPause();
  WaitUntil([] { return !Events("membership").empty(); });
  for (int number = 1; number < 50; ++number) {
    fs::create_directories(
        absl::StrCat("run/checkpoints/step-00000025.", number, "-", WorkerPids()[0], ".partial"));
  }
  const Result result = Finish(*launcher);
  EXPECT_EQ(result.code, 0);
  EXPECT_THAT(result.err, Not(HasSubstr("File exists")));
}

TEST_F(Folders, ARecordThatIsDamagedWhileTheJobRunsIsWrittenAgain) {
  const auto launcher = StartAndPause();
  const std::string whole = ReadText("run/data.json");
  FlipByte("run/data.json", 0.5);
  EXPECT_EQ(Finish(*launcher).code, 0);
  EXPECT_EQ(ReadText("run/data.json"), whole);
}

TEST_F(Folders, BestWeightsThatDidNotFitAreWrittenOnceThereIsRoom) {
  // The loss falls, so the first evaluation stays the best.
  const std::string rate = " --set optimizer.lr=1e-3";
  const auto launcher = StartAndPause("A=", "best.safetensors.", rate + kForEver);
  WriteText("disk-is-full", "");
  WriteText("go-on", "");
  WaitUntil([&] { return absl::StrContains(launcher->ErrorsSoFar(), "eval at step 20:"); });
  ASSERT_THAT(launcher->ErrorsSoFar(), HasSubstr("the best weights were not saved"));
  fs::remove("disk-is-full");
  StopAndExpectUnbroken(*launcher, kWithBest + rate);
}

using StatusOfARun = Folders;

TEST_F(StatusOfARun, AnotherMachineIsToldWhereTheJobRuns) {
  SetVariable("LOCKSTEP_HOST_NAME", "there");
  const auto launcher = StartAndPause();
  SetVariable("LOCKSTEP_HOST_NAME", "here");
  EXPECT_THAT(Lockstep("status run").out, HasSubstr("A job is running in run on there"));
  kill(launcher->pid(), SIGKILL);
  launcher->Wait();
  EXPECT_THAT(Lockstep("status run").out, HasSubstr("unless locks do not reach here from there"));
}

}  // namespace
}  // namespace lockstep::test
