// Seeded faults on links and in weights. Each run must end with the healthy run's file, or stop and
// name the fault. `./dev campaign` runs the long version.

#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

class Campaign : public ReproducibleJob {
 protected:
  struct Trial {
    int ranks;
    std::string arguments;
    std::string drill;
    bool is_curable = true;
    bool may_pass = false;  // It may be too small to see.
    int victim = 0;
  };

  int Draw(int limit) { return static_cast<int>(random_() % limit); }

  Trial DrawTrial() {
    Trial trial = {.ranks = 2 + Draw(3)};
    trial.victim = Draw(trial.ranks);
    const int device = Draw(4);
    const bool is_staged = device == 1;
    if (device < 2)
      trial.arguments = UseSim(absl::StrCat("seed=", Draw(1000), is_staged ? ";no_peer" : ""));
    if (Draw(8) == 0) {
      const int bit = Draw(32);
      trial.may_pass = bit < 12;  // Rounding may merge the copies again before they are compared.
      trial.drill =
          absl::StrCat("flip-weight:rank=", trial.victim, ",step=", 1 + Draw(25), ",bit=", bit);
      absl::StrAppend(&trial.arguments, " --set checks.replicas_every_steps=", 1 + Draw(30));
      return trial;
    }
    const std::string kind = std::array{"zero", "stale", "drop", "flip"}[Draw(4)];
    trial.drill =
        absl::StrCat(kind, "-link:from=", (trial.victim + 1 + Draw(trial.ranks - 1)) % trial.ranks,
                     ",to=", trial.victim);
    if (kind == "flip") absl::StrAppend(&trial.drill, ",bit=", Draw(32));
    const int when = Draw(4);  // From the start; from a step on; for one step; for one transfer.
    if (when > 0) absl::StrAppend(&trial.drill, ",step=", 2 + Draw(24));
    if (when > 1) absl::StrAppend(&trial.drill, ",for=1");
    if (when > 2) absl::StrAppend(&trial.drill, ",transfer=", 1 + Draw(6));
    const int path = Draw(6);
    if (path == 0) {
      absl::StrAppend(&trial.drill, ",path=all");
    } else if (path == 1) {
      absl::StrAppend(&trial.drill, ",path=tcp");
      absl::StrAppend(&trial.arguments, " --set cluster.communicator=tcp");
    } else if (is_staged) {
      absl::StrAppend(&trial.drill, ",path=host");
    }
    trial.is_curable = when > 1 || path > 1;
    trial.may_pass = kind == "flip" && when > 2 && path != 1;
    return trial;
  }

  std::mt19937_64 random_ = SeededRandom();
};

TEST_F(Campaign, EveryFaultIsRepairedOrNamed) {
  const Arrays healthy = Train(1);
  const std::string healthy_file = ReadText("run/model.safetensors");
  std::map<std::string, int> outcomes;
  for (int fired = 0; fired < (IsLongRun() ? 600 : 30);) {
    const Trial trial = DrawTrial();
    const std::string arguments = absl::StrCat(trial.arguments, " --drill ", trial.drill);
    SCOPED_TRACE(absl::StrCat("-n ", trial.ranks, arguments));
    std::filesystem::remove_all("run");
    const Result result = Process(Resume(trial.ranks, arguments)).Wait();
    if (!Mentions(ReadText(absl::StrCat("run/logs/rank-", trial.victim, ".log")),
                  {"drill fired"})) {
      // One transfer may be absent, or hold just what the fault delivers. It does not count.
      ASSERT_THAT(trial.drill, HasSubstr("transfer="));
      EXPECT_THAT(Faults(), ElementsAre());
      continue;
    }
    ++fired;
    ASSERT_EQ(result.code, trial.is_curable ? 0 : 1) << result.err;
    if (!trial.is_curable) {
      EXPECT_THAT(Faults().back(), HasSubstr("bad_link stop"));
      EXPECT_THAT(result.err, HasSubstr(absl::StrCat("to rank ", trial.victim)));
      EXPECT_FALSE(std::filesystem::exists("run/model.safetensors"));
      ++outcomes["stopped"];
    } else if (ReadText("run/model.safetensors") == healthy_file) {
      ++outcomes[Events("fault").empty() ? "harmless" : Events("fault").back().at("action")];
    } else {
      EXPECT_TRUE(trial.may_pass && Events("fault").empty()) << result.err;
      Arrays weights = ParseArrays(ReadText("run/model.safetensors"));
      // Adam turns the rounding noise that is this bias's whole gradient into full steps.
      for (const char* noise : {"conv.bias", "norm.running_mean"})
        weights[noise] = healthy.at(noise);
      EXPECT_TRUE(Close(weights, healthy, 1e-4));
      ++outcomes["too small to see"];
    }
  }
  std::cout << "outcomes: " << Json(outcomes) << "\n";
}

}  // namespace
}  // namespace lockstep::test
