#include "launcher/job_file/job_file.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/model/layer.h"
#include "core/train/commit.h"
#include "launcher/job_file/overlay.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

constexpr const char* kJob = R"(data:
  train: {format: npy, inputs: x.npy, targets: y.npy}
model:
  layers:
    - {type: conv2d, out_channels: 4, kernel_size: 3}
    - type: linear
      out_features: 10
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.001, amsgrad: true}
train: {batch_size: 1000, epochs: 2}
)";

class JobFiles : public InTempFolder {
 protected:
  static absl::StatusOr<JobFile> Load(const std::string& path, const Strings& settings = {}) {
    LS_TRY_ASSIGN(YamlNode tree, LoadJobTree(path, settings));
    return ReadJobFile(Builtins(), std::move(tree));
  }

  static absl::StatusOr<JobFile> Read(const std::string& text, const Strings& settings = {}) {
    WriteText("job.yaml", text);
    return Load("job.yaml", settings);
  }

  static std::string Edited(const std::string& from, const std::string& to) {
    CHECK(Mentions(kJob, {from}));
    return absl::StrReplaceAll(kJob, {{from, to}});
  }

  static std::string Resolved(const std::string& text, const Strings& settings = {}) {
    return FormatJobFile(Must(Read(text, settings)), 5);
  }
};

TEST_F(JobFiles, TheResolvedJobHasDefaultsAndReadsBackUnchanged) {
  const std::string resolved = Resolved(kJob);
  const std::string inputs = std::filesystem::current_path() / "x.npy";
  EXPECT_TRUE(
      Mentions(resolved, {"device: auto", inputs, "name: \"1\"", "stride: [1, 1]", "eps: 1.0e-08",
                          "auto_micro_batch_size: 5", "threads: auto", "heartbeat_timeout: 10s"}));
  EXPECT_EQ(Resolved(resolved), resolved);
}

TEST_F(JobFiles, OtherSpellingsOfTheSameJobAgree) {
  for (const std::string& text :
       {Edited("0.001", "1e-3"), Edited("0.001", "1.0E-03"), Edited("0.001", "'.001'"),
        Edited("1000", "1_000"), Edited("1000", "1e3"), Edited("true", "True"),
        Edited("true", "yes"), Edited("size: 3", "size: [3, 3]"), Edited("\n", "\r\n"),
        Edited("\n", "\r"), Edited("\n", "  # why\n\n"), absl::StrCat("\xEF\xBB\xBF", kJob),
        absl::StrCat("---\n", kJob, "schedule:\n...\n"),
        Edited("{batch_size: 1000, epochs: 2}",
               "{<<: [{epochs: &two 2}, {epochs: 9, batch_size: *two}], batch_size: 1000}")}) {
    EXPECT_EQ(Resolved(text), Resolved(kJob)) << text;
  }
}

TEST_F(JobFiles, MistakesAreRefusedWithTheLineAndTheFix) {
  const std::vector<std::pair<std::string, Strings>> mistakes = {
      {Edited("out_features", "out_feature"), {"job.yaml:7:", "did you mean 'out_features'"}},
      {Edited("type: linear", "type: Linear"), {"job.yaml:6:", "did you mean 'linear'"}},
      {Edited("type: linear", "typ: linear"), {"job.yaml:6:", "did you mean 'type"}},
      {Edited("      out_features: 10\n", ""), {"job.yaml:6:", "no 'out_features'"}},
      {Edited("format: npy", "format: "), {"job.yaml:2:", "no 'format'", "csv"}},
      {Edited("optimizer", "optimiser"), {"job.yaml:9:", "did you mean 'optimizer'"}},
      {Edited("lr: 0.001", "lr:0.001"), {"job.yaml:9:", "space after the colon"}},
      {Edited("0.001", ""), {"job.yaml:9:", "'lr' has no value"}},
      {Edited("0.001", "0,001"), {"job.yaml:9:", "without commas"}},
      {Edited("size: 3", "size: (3, 3)"), {"job.yaml:5:", "square brackets"}},
      {Edited("amsgrad: true", "no_decay: [*.bias]"), {"job.yaml:9:", "needs quotes"}},
      {Edited("epochs: 2", "epochs: 2, steps: 1"), {"job.yaml:10:", "keep one"}},
      {Edited("0.001", "-1"), {"job.yaml:9:", "at least 0"}},
      {Edited("0.001", "nan"), {"job.yaml:9:", "finite"}},
      {Edited("1000", "10.5"), {"job.yaml:10:", "whole number"}},
      {Edited("1000", "99999999999999999999"), {"job.yaml:10:", "at most"}},
      {Edited("size: 3", "size: [3, 3, 3]"), {"job.yaml:5:", "[height, width]"}},
      {Edited("{type: cross_entropy}", "cross_entropy"), {"job.yaml:8:", "{type: NAME}"}},
      {Edited("  train", "\ttrain"), {"job.yaml:2:", "tab"}},
      {Edited("y.npy}", "y.npy"), {"job.yaml:", "not valid YAML"}},
      {Edited("x.npy", "'${NOT_SET_ANYWHERE}/x'"), {"job.yaml:2:", "NOT_SET_ANYWHERE"}},
      {absl::StrCat(kJob, "---\nseed: 1\n"), {"job.yaml:12:", "second document"}},
      {absl::StrCat(kJob, "device: cuda\n"), {"job.yaml:11:", "unknown device 'cuda'", "cpu"}},
      {absl::StrCat(kJob, "schedule: {min_lr: 0}\n"), {"job.yaml:11:", "min_lr"}},
      {"", {"job.yaml", "not a job file"}},
      {",", {"job.yaml"}}};
  for (const auto& [text, parts] : mistakes) {
    EXPECT_TRUE(FailsWith(Read(text).status(), parts)) << text;
  }
}

TEST_F(JobFiles, AnUnknownPrecisionIsRefusedWithTheChoices) {
  EXPECT_TRUE(FailsWith(Read(kJob, {"train.precision=fp16"}).status(), {"fp32", "tf32", "bf16"}));
}

TEST_F(JobFiles, ASplitAndEvaluationFilesReplaceEachOther) {
  const std::string files = "{format: npy, inputs: a, targets: b, max_samples: 5}";
  const auto with_eval = [](const std::string& eval) {
    return Edited("model:", "  eval: " + eval + "\nmodel:");
  };
  const std::string split = Resolved(with_eval("{split: 0.1, max_samples: 5}"));
  EXPECT_EQ(Resolved(with_eval(files), {"data.eval.split=0.1"}), split);
  EXPECT_EQ(Resolved(split, {"data.eval.inputs=a", "data.eval.targets=b"}),
            Resolved(with_eval(files)));
}

TEST_F(JobFiles, AbsurdFilesAreRefused) {
  std::string bomb = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n";
  for (int i = 1; i < 30; ++i) {
    absl::StrAppend(&bomb, "a", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, ", *a", i - 1, "]\n");
  }
  EXPECT_TRUE(FailsWith(Read(bomb).status(), {"limit of 200,000"}));
  EXPECT_TRUE(FailsWith(Read("a: " + std::string(1000, '[') + std::string(1000, ']')).status(),
                        {"nests deeper"}));
  EXPECT_TRUE(FailsWith(Read("a: &a [*a]").status(), {"job.yaml:1:", "inside"}));
  EXPECT_TRUE(FailsWith(Read("extends: ./job.yaml").status(), {"job.yaml:1:", "loop"}));
}

TEST_F(JobFiles, ExtendsStartsAtTheFileAndErrorsNameTheFileAtFault) {
  WriteText("jobs/base.yaml", kJob);
  WriteText("jobs/child.yaml",
            "extends: base.yaml\noptimizer: {amsgrad: null, eps: 0.5}\ntrain: {steps: 9}\n");
  EXPECT_EQ(FormatJobFile(Must(Load("jobs/child.yaml")), 5),
            Resolved(absl::StrReplaceAll(
                kJob, {{"amsgrad: true", "eps: 0.5"}, {"epochs: 2", "steps: 9"}})));
  WriteText("jobs/base.yaml", Edited("lr:", "rl:"));
  EXPECT_TRUE(FailsWith(Load("jobs/child.yaml").status(), {"jobs/base.yaml:9:"}));
}

TEST_F(JobFiles, SetMergesMapsReplacesListsAndStartsAfreshForANewType) {
  EXPECT_EQ(Resolved(kJob, {"optimizer.momentum=0.5", "optimizer.type=sgd"}),
            Resolved(Edited("adamw, lr: 0.001, amsgrad: true", "sgd, momentum: 0.5")));
  EXPECT_EQ(Resolved(kJob, {"optimizer=null", "optimizer.type=adamw"}),
            Resolved(kJob, {"optimizer.amsgrad=null"}));
  EXPECT_EQ(Resolved(kJob, {"train.steps=3", "train.epochs=2"}), Resolved(kJob));
  EXPECT_EQ(Resolved(kJob, {"model.layers.1.out_features=3"}),
            Resolved(Edited("features: 10", "features: 3")));
  EXPECT_EQ(Must(Read(kJob, {"model.layers=[{type: relu}]"})).job.model.layers.size(), 1);
  for (const char* wrong :
       {"trian=null", "train.epochs", "train.epochs=", "model.layers.2.bias=true"}) {
    EXPECT_TRUE(FailsWith(Read(kJob, {wrong}).status(), {absl::StrCat("--set ", wrong, ":")}));
  }
}

TEST_F(JobFiles, PathsExpandHomeAndVariables) {
  setenv("HOME", "/home/ada", 1);
  setenv("PART", "a b", 1);
  EXPECT_EQ(Must(Read(Edited("x.npy", "'~/${PART}/x.npy'"))).job.data.train.inputs,
            "/home/ada/a b/x.npy");
  setenv("PART", "${HOME}", 1);
  const std::string resolved = Resolved(Edited("x.npy", "'/${PART}/x.npy'"));
  EXPECT_EQ(Must(Read(resolved)).job.data.train.inputs, "/${HOME}/x.npy");
}

TEST_F(JobFiles, TheShippedJobsAndTheManualsExampleAreValid) {
  int count = 0;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(start_folder_ / "configs")) {
    if (entry.path().extension() != ".yaml") continue;
    EXPECT_OK(Load(entry.path()).status());
    ++count;
  }
  EXPECT_GE(count, 3);
  const Strings pieces = absl::StrSplit(ReadText(start_folder_ / "docs/job-file.md"), "```");
  EXPECT_OK(Read(pieces.at(1).substr(std::string_view("yaml").size())).status());
}

template <typename Def>
void ExpectDocumented(const std::string& manual) {
  for (const std::string& name : Builtins().Names<Def>()) {
    EXPECT_THAT(manual, HasSubstr("`" + name + "`"));
    for (const Param& param : Must(Builtins().Find<Def>(name))->params) {
      EXPECT_THAT(manual, HasSubstr("`" + param.name + "`")) << name;
    }
  }
}

TEST_F(JobFiles, TheManualNamesEveryLayerLossOptimizerAndSetting) {
  const std::string manual =
      ReadText(start_folder_ / "docs/job-file.md") + ReadText(start_folder_ / "docs/models.md");
  ExpectDocumented<LayerDef>(manual);
  ExpectDocumented<LossDef>(manual);
  ExpectDocumented<OptimizerDef>(manual);
}

}  // namespace
}  // namespace lockstep::test
