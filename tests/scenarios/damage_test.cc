// What a run has written is verified before it is used, and restored where a whole copy exists.

#include "absl/strings/str_replace.h"
#include "tests/scenarios/faulty_disk.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class DamagedRun : public FaultyDisk {
 protected:
  using Damage = void (*)(const std::string&);

  static void Cut(const std::string& path) { fs::resize_file(path, 100); }
  static void Flip(const std::string& path) { FlipByte(path, 0.9); }
  static void Zero(const std::string& path) {
    std::string bytes = ReadText(path);
    WriteText(path, bytes.replace(bytes.size() - 64, 64, 64, '\0'));
  }

  // `command` must succeed, and leave the file as it was before the damage.
  void ExpectRestored(const std::string& path, Damage damage, const std::string& command) const {
    SCOPED_TRACE(path + " in " + command);
    const std::string whole = ReadText(path);
    damage(path);
    const std::string damaged = ReadText(path);
    const Result result = Lockstep(command);
    EXPECT_EQ(result.code, 0) << result.err;
    EXPECT_THAT(result.err, HasSubstr(path + " was damaged, and has been restored"));
    EXPECT_TRUE(ReadText(path) == whole);
    EXPECT_TRUE(ReadText(path + ".damaged") == damaged);
  }

  static void Edit(const std::string& path, const std::string& from, const std::string& to) {
    ASSERT_THAT(ReadText(path), HasSubstr(from));
    WriteText(path, absl::StrReplaceAll(ReadText(path), {{from, to}}));
  }
};

TEST_F(DamagedRun, EveryCommandRestoresTheModelAndTheRecord) {
  ResumeToEnd(1, "--set train.steps=3");
  for (const std::string file : {"run/model.safetensors", "run/data.json"}) {
    ExpectRestored(file, Zero, "eval run -n 1");
    ExpectRestored(file, Cut, "train run --resume -n 1");
    ExpectRestored(file, Flip, "predict run --inputs x.npy");
    ExpectRestored(file, Flip, "train run --output more --overwrite -n 1");
  }
  ExpectRestored("run/job.yaml", Cut, "eval run -n 1");
  ExpectRestored("run/job.yaml", Zero, "train job.yaml --output run --resume --set train.steps=3");
}

TEST_F(DamagedRun, BestAndPreviousWeightsAreRestoredFromTheCheckpointOfTheirStep) {
  ResumeToEnd(1,
              "--set train.steps=3 --set checkpoint.every_steps=1 --set train.eval_every_steps=1 "
              "--set checkpoint.best.metric=loss --set checkpoint.best.mode=max");
  ExpectRestored("run/best.safetensors", Zero, "eval run -n 1");
  fs::rename("run/model.safetensors", "run/model.previous.safetensors");
  ExpectRestored("run/model.previous.safetensors", Cut,
                 "eval run -n 1 --weights run/model.previous.safetensors");
}

TEST_F(DamagedRun, WeightsWithNoWholeCopyAreRefusedWhereverTheyAre) {
  ResumeToEnd(1,
              "--set train.steps=3 --set train.eval_every_steps=1 "
              "--set checkpoint.best.metric=loss --set checkpoint.best.mode=max");
  fs::remove_all("run/checkpoints");
  Flip("run/best.safetensors");
  fs::copy_file("run/best.safetensors", "copy.safetensors");
  ExpectRefusal("eval run", {"run/best.safetensors is damaged"});
  ExpectRefusal("eval run --weights copy.safetensors", {"copy.safetensors", "checksum"});
  ExpectRefusal("train run --resume", {"run/best.safetensors is damaged", "remove the file"});
  fs::remove("run/best.safetensors");
  EXPECT_THAT(Lockstep("eval run -n 1").err, HasSubstr("the run's last weights"));
  Cut("run/model.safetensors");
  ExpectRefusal("train run --resume", {"run/model.safetensors is damaged"});
}

TEST_F(DamagedRun, AnEarlierCheckpointIsNotTakenForTheModelButMakesItAgain) {
  ResumeToEnd(1, "--set train.steps=3");
  ResumeToEnd(1, "--set train.steps=5");
  fs::remove_all("run/checkpoints/step-00000005");
  Cut("run/model.safetensors");
  ExpectRefusal("eval run", {"run/model.safetensors is damaged"});
  EXPECT_THAT(ResumeToEnd(1, "--set train.steps=5"), HasSubstr("Resuming after step 3"));
  ExpectUnbroken("--set train.steps=5");
}

TEST_F(DamagedRun, AnErrorThatMayPassIsNeitherDamageNorTheUsersFault) {
  ResumeToEnd(1, "--set train.steps=3");
  Flip("run/model.safetensors");
  Flip("run/data.json");
  CopyFolder("run", "damaged");
  const Strings resume = Resume(1, "--set train.steps=3");
  WriteText("disk-is-full", "");
  EXPECT_EQ(Process(OnFaultyDisk(resume)).Wait().code, 1);
  fs::remove("disk-is-full");
  int call = 0;
  do {
    CopyFolder("damaged", "run");
    const Result result =
        Process(OnFaultyDisk(resume, absl::StrCat("STALE_AT_CALL=", ++call))).Wait();
    EXPECT_THAT(result.code, testing::AnyOf(0, 1)) << result.err;
    EXPECT_THAT(result.err, Not(HasSubstr("set aside")));
  } while (fs::remove("was-stale"));
  EXPECT_GT(call, 10);
}

TEST_F(DamagedRun, AChangedModelInItsJobFileIsRefusedUntilTheUserVouchesForIt) {
  ResumeToEnd(1, "--set train.steps=3");
  Edit("run/job.yaml", "batch_size: 23", "batch_size: 22");
  const Result edited = Lockstep("eval run -n 1");
  EXPECT_EQ(edited.code, 0);
  EXPECT_THAT(edited.err, HasSubstr("train.batch_size from 23 to 22"));
  Edit("run/job.yaml", "type: relu", "type: gelu");
  ExpectRefusal("eval run", {"from relu to gelu", "delete the checksum"});
  std::string text = ReadText("run/job.yaml");
  const size_t seal = text.find(" Checksum");
  WriteText("run/job.yaml", text.erase(seal, text.find('\n') - seal));
  EXPECT_EQ(Lockstep("eval run -n 1").code, 0);
}

TEST_F(DamagedRun, AFlippedVersionIsDamageRatherThanANewerFormat) {
  ResumeToEnd(1, "--set train.steps=7 --set checkpoint.every_steps=5");
  Edit("run/checkpoints/step-00000007/manifest.json", "\"version\": 2", "\"version\": 3");
  Edit("run/data.json", "\"version\": 2", "\"version\": 3");
  EXPECT_TRUE(Mentions(ResumeToEnd(1, ""), {"step-00000007 is damaged", "data.json was damaged",
                                            "Resuming after step 5"}));
  ExpectUnbroken("");
}

}  // namespace
}  // namespace lockstep::test
