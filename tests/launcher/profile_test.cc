#include <sstream>

#include "launcher/profile/summary.h"
#include "launcher/protocol/encoding.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

using testing::ContainsRegex;
using Kind = Timeline::Kind;

// Steps of 10 ms: an op of 2 GFLOP, then a collective that ends with the step. An evaluation's op
// comes between them.
RankProfile RankOf(const std::string& clock, int64_t clock_start, int64_t op_ms, int steps) {
  RankProfile rank = {
      clock,
      clock,
      4,
      {{{Kind::kStep, "step"}, {Kind::kOp, "matmul", "", 2e9}, {Kind::kCollective, "all_reduce"}}}};
  for (int64_t start = 0; start < 20 * steps; start += 20) {
    const auto add = [&](int label, int64_t from, int64_t to) {
      rank.recording.spans.push_back({label, clock_start + (start + from) * 1'000'000,
                                      clock_start + (start + to) * 1'000'000});
    };
    add(1, 0, op_ms);
    add(2, op_ms, 10);
    add(0, 0, 10);
    add(1, 11, 19);
  }
  return Must(DecodeMessage<RankProfile>(EncodeMessage(rank)));
}

TEST(Profile, TellsWaitingFromCommunicationOnMachinesWhoseClocksDiffer) {
  const Profile profile =
      Must(CombineProfiles({RankOf("a", 1'000'000'000'000, 4, 3), RankOf("b", 77, 8, 5)}));
  for (const RankProfile& rank : profile.ranks)
    EXPECT_EQ(rank.SpansOf(Kind::kStep).back().start, 40'000'000);
  std::ostringstream table;
  PrintProfile(table, profile);
  for (const char* row :
       {"steps 4 to 6", "step +10.000 +100.0% +200.0", "matmul +6.000 +60.0% +1 +333.3",
        "0 +a +4.000 +2.000 +4.000 +0.000 +0.000", "1 +b +8.000 +2.000 +0.000 +0.000 +0.000"}) {
    EXPECT_THAT(table.str(), ContainsRegex(row));
  }
}

TEST(Profile, NeedsAWholeStepOfEveryRank) {
  EXPECT_TRUE(FailsWith(CombineProfiles({RankOf("a", 0, 4, 3), RankOf("a", 0, 4, 0)}).status(),
                        {"more ops than a profile holds"}));
}

}  // namespace
}  // namespace lockstep::test
