// What earlier releases stored still opens. The fixtures are never made anew; the README of each
// says how it was made.

#include "absl/strings/str_split.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Released : public Scenario {
 protected:
  // Another build or processor may round differently.
  static constexpr double kRounding = 1e-4;

  void ExpectResume(const std::string& job, int step, const std::string& expected_weights) const {
    NoteRanks(2);
    const Result result = Lockstep("train --output run --resume -n 2 " + job);
    ASSERT_EQ(result.code, 0) << result.err;
    EXPECT_THAT(result.err, HasSubstr(absl::StrCat("Resuming after step ", step)));
    EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")),
                      ParseArrays(ReadText(expected_weights)), kRounding));
  }

  // Evaluates the run, and makes its third step. Gives what those commands said.
  std::string ExpectSameLosses(const std::string& job) const {
    const Result evaluated = Lockstep("eval run --json -n 1");
    const Result resumed = Lockstep("train --output run --resume -n 1 --set train.steps=3 " + job);
    const std::string said = evaluated.err + resumed.err;
    if (evaluated.code != 0 || resumed.code != 0) {
      ADD_FAILURE() << said;
      return said;
    }
    const auto loss_in = [](const std::string& text) -> double {
      return Json::parse(text)["loss"];
    };
    EXPECT_NEAR(loss_in(evaluated.out), loss_in(ReadText("eval.json")), kRounding);
    EXPECT_THAT(Field("step", "loss"),
                ElementsAre(testing::DoubleNear(loss_in(ReadText("step-3.json")), kRounding)));
    return said;
  }

  static std::vector<Strings> Cells(const std::string& table) {
    std::vector<Strings> rows;
    for (const std::string_view line : absl::StrSplit(table, '\n', absl::SkipEmpty())) {
      rows.push_back(absl::StrSplit(line, ','));
    }
    return rows;
  }
};

TEST_F(Released, AVersion1CheckpointGoesOnAsItDidWhenItWasWritten) {
  CopyFixture("checkpoint_v1");
  ExpectResume("job.yaml", 7, "expected.safetensors");
}

TEST_F(Released, AVersion1RunFolderResumesAndKeepsItsMetrics) {
  CopyFixture("run_folder_v1");
  const std::string metrics = ReadText("run/metrics.jsonl");
  ExpectResume("run --set train.steps=20", 10, "expected/step-20.safetensors");
  EXPECT_THAT(ReadText("run/metrics.jsonl"), testing::StartsWith(metrics));
  EXPECT_EQ(Events("step").size(), 20);
  EXPECT_EQ(Lockstep("report run").code, 0);
}

TEST_F(Released, AVersion1RunFolderEvaluates) {
  CopyFixture("run_folder_v1");
  const Result result = Lockstep("eval run --json -n 2");
  ASSERT_EQ(result.code, 0) << result.err;
  const Json actual = Json::parse(result.out);
  const Json expected = Json::parse(ReadText("expected/eval.json"));
  for (const char* key : {"loss", "accuracy", "samples"}) {
    EXPECT_NEAR(actual.at(key).get<double>(), expected.at(key).get<double>(), kRounding) << key;
  }
}

TEST_F(Released, AVersion2RunFolderKeepsItsSplitAndResumes) {
  CopyFixture("run_folder_v2");
  const Json expected = Json::parse(ReadText("expected/eval.json"));
  // With another seed, only the record's history can tell which samples were held out.
  for (const std::string seed : {"3", "4"}) {
    const Result result = Lockstep("eval run --json -n 1 --set seed=" + seed);
    ASSERT_EQ(result.code, 0) << result.err;
    EXPECT_NEAR(Json::parse(result.out).at("loss").get<double>(), expected.at("loss").get<double>(),
                kRounding);
  }
  ExpectResume("run --set train.steps=20", 10, "expected/step-20.safetensors");
}

TEST_F(Released, AVersion1RunFolderPredicts) {
  CopyFixture("run_folder_v1");
  const Result result = Lockstep("predict run --inputs trees.csv");
  ASSERT_EQ(result.code, 0) << result.err;
  const std::vector<Strings> actual = Cells(result.out);
  const std::vector<Strings> expected = Cells(ReadText("expected/predictions.csv"));
  ASSERT_EQ(actual.size(), 49);
  EXPECT_THAT(actual[0], testing::IsSupersetOf(expected[0]));
  for (size_t row = 1; row < actual.size(); ++row) {
    EXPECT_EQ(actual[row].at(0), expected[row][0]);
    EXPECT_EQ(actual[row].at(1), expected[row][1]);
    EXPECT_NEAR(std::stod(actual[row].at(2)), std::stod(expected[row][2]), kRounding);
  }
}

TEST_F(Released, AVersion1RunOfATimmModelKeepsItsCropItsLevelsAndItsFiles) {
  for (const char* job : {"run", "job.yaml"}) {
    std::filesystem::remove_all("run");
    CopyFixture("timm_images_v1");
    EXPECT_THAT(ExpectSameLosses(job), testing::Not(HasSubstr("is not the model"))) << job;
  }
}

TEST_F(Released, AVersion1RunThatTookColumnsForClassesGoesOnButNoNewOneBegins) {
  CopyFixture("pixel_classes_v1");
  ExpectSameLosses("run");
  ExpectRefusal("train run --output new -n 1", {"loss.class_axis"});
}

TEST_F(Released, AVersion1RunKeepsTheScaleThatItsTargetsShare) {
  CopyFixture("two_targets_v1");
  const Json expected = Json::parse(ReadText("expected/eval.json"));
  const Json actual = Json::parse(Lockstep("eval run --json -n 1").out);
  for (const char* key : {"loss", "mae", "rmse"}) {
    EXPECT_NEAR(actual.at(key).get<double>() / expected.at(key).get<double>(), 1, kRounding) << key;
  }
  const std::vector<Strings> rows = Cells(Lockstep("predict run --inputs houses.csv").out);
  const std::vector<Strings> expected_rows = Cells(ReadText("expected/predictions.csv"));
  ASSERT_EQ(rows.size(), 21);
  for (size_t row = 1; row < rows.size(); ++row) {
    EXPECT_NEAR(std::stod(rows[row].at(2)), std::stod(expected_rows[row][2]), 1);
  }

  // The first resume writes data.json again, and the second reads that.
  const Json before = Json::parse(ReadText("run/data.json"));
  ASSERT_EQ(Lockstep("train run --resume -n 1 --set train.steps=6").code, 0);
  ExpectResume("run --set train.steps=8", 6, "expected/step-8.safetensors");
  const Json after = Json::parse(ReadText("run/data.json"));
  EXPECT_EQ(after.at("version"), 2);
  EXPECT_TRUE(after.at("history").at("is_complete").get<bool>());
  for (const auto& [key, value] : before.items()) {
    EXPECT_TRUE(key == "version" || after.at(key) == value) << key;
  }
}

TEST_F(Released, AVersion1RunsSplitIsWorkedOutFromItsDataOrElseNoneIsMade) {
  CopyFixture("two_targets_v1");
  const double loss = Json::parse(ReadText("expected/eval.json")).at("loss");
  const std::string next =
      "train run --output new --overwrite -n 1 --set optimizer.lr=1e-9 --set seed=5 ";
  const auto expect_same_split = [&](const std::string& more) {
    const Result result = Lockstep(next + more);
    ASSERT_EQ(result.code, 0) << result.err;
    EXPECT_NEAR(Events("eval", "new").back().at("loss").get<double>(), loss, kRounding);
  };
  expect_same_split("");

  const std::string rows = ReadText("houses.csv");
  WriteText("houses.csv", rows + "250,250000,7\n");
  WriteText("more.csv", ReadText("houses.csv"));
  for (const std::string& command : {next, std::string("eval run --set seed=5")}) {
    ExpectRefusal(command, {"restore that data", "files of its own"});
  }
  EXPECT_EQ(Lockstep(next + "--set data.eval.path=more.csv").code, 0);
  // The weights of that run have the same unknown past.
  ExpectRefusal("eval new --set data.eval.split=0.1", {"files of its own"});
  WriteText("houses.csv", rows);
  expect_same_split("--set data.train.path=more.csv");
}

}  // namespace
}  // namespace lockstep::test
