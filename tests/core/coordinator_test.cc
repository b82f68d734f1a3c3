// The coordinator and its client, over real gRPC.

#include <filesystem>
#include <thread>

#include "absl/time/clock.h"
#include "tests/support/ranks.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

constexpr absl::Duration kLong = absl::Minutes(1);

TEST(Coordinator, TakesAFreeLoopbackPortAndSharesItWithNobody) {
  const auto first = Must(Coordinator::Start({}));
  EXPECT_THAT(first->address(), testing::StartsWith("127.0.0.1:"));
  EXPECT_NE(Must(Coordinator::Start({}))->address(), first->address());
  EXPECT_TRUE(FailsWith(Coordinator::Start({}, first->address()).status(), {"cannot listen"}));
}

TEST(Coordinator, ExchangesValuesRoundAfterRound) {
  RunRanks(3, [](Rendezvous& group) {
    for (int round = 0; round < 20; ++round) {
      const auto value = [&](int rank) {
        return absl::StrCat(round, std::string_view("\0\xff", 2), rank);
      };
      EXPECT_THAT(Must(group.Exchange("round", value(group.rank()), kLong)),
                  ElementsAre(value(0), value(1), value(2)));
    }
  });
}

TEST(Coordinator, NeedsNoThreadForARankThatWaits) {
  static constexpr int kRanks = 128;
  RunRanks(kRanks, [](Rendezvous& group) {
    if (group.rank() == 0) {
      absl::SleepFor(absl::Milliseconds(500));  // The others reach the barrier.
      const auto threads =
          std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
      EXPECT_LT(threads - 2 * kRanks, kRanks * 3 / 4)
          << "beyond each rank's own and its heartbeat's";
    }
    EXPECT_EQ(Must(group.Exchange("all", "", kLong)).size(), kRanks);
  });
}

TEST(Coordinator, ABarriersDeadlineNamesWhoIsMissing) {
  RunRanks(3, [](Rendezvous& group) {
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
  const auto client = CoordinatorClient::Connect(address, {});
  EXPECT_TRUE(
      FailsWith(client->Join(absl::OkStatus(), absl::Milliseconds(100)).status(), {address}));
}

TEST(Coordinator, KeepsEachRecordOnceAndInOrderThoughRank0IsLost) {
  NoteRanks(3);
  const auto coordinator = Must(Coordinator::Start({.ranks = 3}));
  Strings expected;  // More than one message holds.
  expected.reserve(61);
  for (int i = 0; i < 60; ++i) expected.push_back(absl::StrCat(i, std::string(100'000, '.')));
  const auto work = [&](int slot) {
    const auto [client, first] = JoinAs(coordinator->address(), slot);
    if (slot == 0)
      return coordinator->ReportExit({{"test", 0}}, "was killed", /*would_repeat=*/false);
    for (const std::string& record : expected) client->AddRecord(record);
    EXPECT_TRUE(FailsWith(first.background->Exchange("x", "", kLong).status(), {}));
    const Group second = Must(client->Join(absl::OkStatus(), kLong));
    EXPECT_EQ(second.rendezvous->rank(), slot - 1);
    EXPECT_TRUE(absl::IsAborted(first.rendezvous->health()));
    client->AddRecord("later");
    Must(second.rendezvous->Exchange("y", "", kLong));
    Must(client->Leave(absl::OkStatus()));
  };
  {
    const std::array threads = {std::jthread(work, 0), std::jthread(work, 1),
                                std::jthread(work, 2)};
  }
  Strings records;
  for (const News& news : coordinator->TakeNews()) {
    if (const auto* record = std::get_if<News::Record>(&news.what)) records.push_back(record->text);
  }
  expected.emplace_back("later");
  EXPECT_TRUE(records == expected);
}

}  // namespace
}  // namespace lockstep::test
