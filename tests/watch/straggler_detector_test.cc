// Time per rank.

#include "launcher/worker/straggler_detector.h"

#include "core/base/fault.h"
#include "tests/support/ranks.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

// Calls `check` on each rank with what it gets for steps 1 to 9. Rank r works for 260 + r ms of
// each, but the third for 300; the ballots claim `error` microseconds more.
void KeepTime(int ranks, int64_t error,
              const std::function<void(const absl::StatusOr<std::vector<PaceReport>>&)>& check) {
  const auto work = [](int rank) { return int64_t{1000} * (rank == 2 ? 300 : 260 + rank); };
  Votes sum = {.microseconds = error, .samples = ranks};
  for (int rank = 0; rank < ranks; ++rank) sum.microseconds += work(rank);
  RunRanks(ranks, [&](Rendezvous& group) {
    const auto device = Must(Must(Builtins().Find<DeviceDef>("cpu"))->open({}));
    const auto communicator = Connect("host", group, *device);
    StragglerDetector detector;
    EXPECT_FALSE(Must(detector.Tally(0, {}, {}, *communicator)));
    check([&]() -> absl::StatusOr<std::vector<PaceReport>> {
      std::vector<PaceReport> reports;
      for (int step = 1; step <= 9; ++step) {
        LS_TRY_ASSIGN(const auto report,
                      detector.Tally(step, {.microseconds = work(group.rank()), .samples = 1}, sum,
                                     *communicator));
        if (report) reports.push_back(*report);
      }
      return reports;
    }());
  });
}

TEST(StragglerDetector, AllRanksGetEveryRanksTimeAfterEachSecond) {
  KeepTime(3, 0, [](const auto& reports) {
    ASSERT_EQ(Must(reports).size(), 2);
    EXPECT_EQ(reports->front().step, 4);
    EXPECT_EQ(reports->back().step, 8);
    EXPECT_EQ(reports->back().steps, 4);
    EXPECT_THAT(reports->back().work, ElementsAre(0.26, 0.261, 0.3));
  });
}

TEST(StragglerDetector, ALargeGroupGetsOnlyItsSpread) {
  KeepTime(9, 0, [](const auto& reports) {
    Json event = Json::parse(FormatEvent(PaceEvent(Must(reports).at(0))));
    event.erase("time");
    EXPECT_EQ(event, Json::parse(R"({"event": "pace", "step": 4, "steps": 4, "fastest": 0.26,
                                     "median": 0.265, "slowest": 0.3, "slowest_rank": 2})"));
  });
}

TEST(StragglerDetector, ASumThatDiffersFromTheBallotsIsAFault) {
  KeepTime(2, 1, [](const auto& reports) {
    EXPECT_EQ(FaultKindOf(reports.status()), fault::kBadReduction);
  });
}

using TimePerRank = Scenario;

TEST_F(TimePerRank, ASlowRankShowsInTheMetrics) {
  WriteClassifier(10);
  Train(2, "--set train.steps=6 --drill slow:rank=1,ms=500");
  const Json pace = Events("pace").at(0);
  EXPECT_EQ(pace.at("steps"), pace.at("step"));
  EXPECT_GE(pace.at("work").at(1), 0.5);
  EXPECT_EQ(pace.at("slowest_rank"), 1);
}

}  // namespace
}  // namespace lockstep::test
