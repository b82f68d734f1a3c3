#include <atomic>
#include <thread>

#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "tests/support/ranks.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

constexpr absl::Duration kLong = absl::Minutes(1);

WorkerId Id(int slot) { return {"a", slot}; }

// The state machine, with time under the test's control.
class Group : public testing::Test {
 protected:
  void Form() {
    for (int slot = 0; slot < 3; ++slot) Must(group_.Join({Id(slot), 100 + slot}, now_));
  }

  // Lets time pass, with heartbeats from the given slots.
  void Pass(absl::Duration time, const std::vector<int>& beating) {
    for (const Instant end = now_ + time; now_ < end;) {
      now_ += absl::Milliseconds(100);
      for (const int slot : beating) group_.Heartbeat(Id(slot), 7, now_).IgnoreError();
      group_.Tick(now_);
    }
  }

  absl::Status Arrive(int slot, const std::string& name, int64_t sequence = 1) {
    return group_.Arrive(Id(slot), sequence, name, absl::StrCat("from ", slot), absl::Seconds(30),
                         now_);
  }

  Instant now_;
  Membership group_{{.ranks = 3}, now_};
};

TEST_F(Group, RanksFollowHostAndSlotWhateverTheOrderOfJoining) {
  ASSERT_OK(group_.Join({{"b", 0}, 1}, now_));
  ASSERT_OK(group_.Join({{"a", 1}, 2}, now_));
  ASSERT_OK(group_.Join({{"a", 1}, 2}, now_));
  EXPECT_EQ(group_.generation(), 0);
  EXPECT_TRUE(absl::IsAlreadyExists(group_.Join({{"a", 1}, 9}, now_)));
  ASSERT_OK(group_.Join({{"a", 0}, 3}, now_));
  EXPECT_EQ(group_.generation(), 1);
  EXPECT_EQ(group_.RankOf({"a", 0}), 0);
  EXPECT_EQ(group_.RankOf({"b", 0}), 2);
  EXPECT_TRUE(absl::IsResourceExhausted(group_.Join({{"c", 0}, 4}, now_)));
  EXPECT_TRUE(
      absl::IsNotFound(group_.Leave({"c", 0}, 0, absl::InternalError("a stranger's error"))));
  EXPECT_OK(group_.health());
}

TEST_F(Group, FailsIfWorkersNeverJoin) {
  ASSERT_OK(group_.Join({Id(0)}, now_));
  Pass(absl::Seconds(119), {});
  EXPECT_OK(group_.health());
  Pass(absl::Seconds(2), {});
  EXPECT_TRUE(FailsWith(group_.health(), {"only 1 of 3 workers joined"}));
}

TEST_F(Group, ASilentRankIsLostButASlowOneIsNot) {
  Form();
  Pass(absl::Minutes(5), {0, 1, 2});
  Pass(absl::Seconds(9), {0, 2});
  EXPECT_OK(group_.health());
  Pass(absl::Seconds(2), {0, 2});
  EXPECT_TRUE(FailsWith(group_.health(), {"at step 7", "rank 1 (pid 101", "no heartbeat for 10s"}));
  EXPECT_EQ(group_.failure()->kind, fault::kRankLost);
}

TEST_F(Group, APauseOfTheWholeJobLosesNobody) {
  Form();
  ASSERT_OK(Arrive(0, "x"));
  now_ += absl::Hours(1);
  Pass(absl::Seconds(1), {});
  EXPECT_OK(group_.health());
}

TEST_F(Group, ABarrierOpensForAllAndMayBeRetried) {
  Form();
  for (const int slot : {2, 0, 0}) ASSERT_OK(Arrive(slot, "x"));
  EXPECT_EQ(group_.BarrierValues(1), nullptr);
  for (const int slot : {1, 1}) ASSERT_OK(Arrive(slot, "x"));
  ASSERT_OK(Arrive(0, "y", 2));
  EXPECT_THAT(*group_.BarrierValues(1), ElementsAre("from 0", "from 1", "from 2"));
  EXPECT_EQ(group_.BarrierValues(2), nullptr);
}

TEST_F(Group, DifferentBarriersFailAtOnceWithBothNames) {
  Form();
  ASSERT_OK(Arrive(0, "save"));
  EXPECT_TRUE(
      FailsWith(Arrive(2, "eval"), {"rank 0 is in barrier 'save'", "rank 2 is in barrier 'eval'"}));
}

TEST_F(Group, ABarrierFailsWhenARankThatItNeedsFinishes) {
  Form();
  ASSERT_OK(Arrive(0, "x"));
  ASSERT_OK(group_.Leave(Id(1), 3, absl::OkStatus()));
  EXPECT_TRUE(FailsWith(group_.health(), {"rank 1", "finished while others wait in barrier 'x'"}));
}

TEST_F(Group, TheCauseWinsOverSymptomsInAnyOrder) {
  Form();
  const Membership formed = group_;
  std::vector<int> order = {0, 1, 2};
  do {
    Membership group = formed;
    for (const int slot : order) {
      Must(group.Leave(Id(slot), 40 + slot,
                       slot == 1 ? absl::ResourceExhaustedError("out of memory")
                                 : absl::UnavailableError("lost a peer")));
      group.Exited(Id(slot), "exited with status 1");
    }
    EXPECT_EQ(group.failure()->status.message(),
              "at step 41, rank 1 (pid 101 on a) failed: out of memory");
    EXPECT_THAT(group.failure()->ranks, ElementsAre(1));
  } while (std::ranges::next_permutation(order).found);
}

TEST_F(Group, AnErrorOnEveryRankBlamesNone) {
  Form();
  for (const int slot : {1, 0, 2}) Must(group_.Leave(Id(slot), 5, NonFinite("the loss is NaN")));
  EXPECT_EQ(group_.failure()->status.message(), "at step 5, the loss is NaN");
  EXPECT_EQ(group_.failure()->kind, fault::kNonFinite);
}

TEST(Coordinator, TakesAFreeLoopbackPortAndSharesItWithNobody) {
  const auto first = Must(Coordinator::Start({}));
  EXPECT_THAT(first->address(), testing::StartsWith("127.0.0.1:"));
  EXPECT_NE(Must(Coordinator::Start({}))->address(), first->address());
  EXPECT_TRUE(FailsWith(Coordinator::Start({}, first->address()).status(), {"cannot listen"}));
}

TEST(Coordinator, ExchangesValuesRoundAfterRound) {
  RunRanks(3, [](CoordinatorClient& group) {
    for (int round = 0; round < 20; ++round) {
      const auto value = [&](int rank) {
        return absl::StrCat(round, std::string_view("\0\xff", 2), rank);
      };
      EXPECT_THAT(Must(group.Exchange("round", value(group.rank()), kLong)),
                  ElementsAre(value(0), value(1), value(2)));
    }
  });
}

TEST(Coordinator, ABarriersDeadlineNamesWhoIsMissing) {
  RunRanks(3, [](CoordinatorClient& group) {
    if (group.rank() == 0) {
      EXPECT_TRUE(FailsWith(group.Exchange("late", "", absl::Milliseconds(100)).status(),
                            {"ranks 1, 2 did not reach barrier 'late'"}));
    }
    while (group.health().ok()) absl::SleepFor(absl::Milliseconds(10));
    EXPECT_TRUE(FailsWith(group.health(), {"barrier 'late'"}));
  });
}

TEST(Coordinator, JoinGivesUpOnAnAbsentCoordinator) {
  const std::string address = Must(Coordinator::Start({}))->address();
  EXPECT_TRUE(
      FailsWith(CoordinatorClient::Join(address, {}, absl::Milliseconds(100)).status(), {address}));
}

TEST(Coordinator, KeepsEachRecordOnceEvenIfRank0IsLost) {
  const auto coordinator = Must(Coordinator::Start({.ranks = 3}));
  std::vector<std::string> records;  // More than one message holds.
  records.reserve(60);
  for (int i = 0; i < 60; ++i) records.push_back(absl::StrCat(i, std::string(100'000, '.')));
  RunWorkers(*coordinator, 3, [&](CoordinatorClient& group) {
    for (const std::string& record : records) group.AddRecord(record);
    if (group.rank() != 0) Must(group.Leave(absl::OkStatus()));
  });
  EXPECT_TRUE(coordinator->TakeRecords() == records);
}

}  // namespace
}  // namespace lockstep::test
