// The coordinator and its client, over real gRPC.

#include <filesystem>
#include <thread>

#include "absl/time/clock.h"
#include "tests/support/ranks.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

constexpr absl::Duration kLong = absl::Minutes(1);

void RunCoordinated(int ranks, const std::function<void(Rendezvous&)>& body) {
  RunWorkers(*Must(Coordinator::Start({.ranks = ranks, .heartbeat_timeout = kLong})), ranks, body);
}

TEST(Coordinator, TakesAFreeLoopbackPortAndSharesItWithNobody) {
  const auto first = Must(Coordinator::Start({}));
  EXPECT_THAT(first->address(), testing::StartsWith("127.0.0.1:"));
  EXPECT_NE(Must(Coordinator::Start({}))->address(), first->address());
  EXPECT_TRUE(
      FailsWith(Coordinator::Start({}, {.listen = first->address()}).status(), {"cannot listen"}));
}

TEST(Coordinator, ExchangesValuesAtOneBarrierAfterAnother) {
  RunCoordinated(3, [](Rendezvous& group) {
    for (int barrier = 0; barrier < 20; ++barrier) {
      const auto value = [&](int rank) {
        return absl::StrCat(barrier, std::string_view("\0\xff", 2), rank);
      };
      EXPECT_THAT(Must(group.Exchange("barrier", value(group.rank()), kLong)),
                  ElementsAre(value(0), value(1), value(2)));
    }
  });
}

TEST(Coordinator, NeedsNoThreadForARankThatWaits) {
  static constexpr int kRanks = 128;
  RunCoordinated(kRanks, [](Rendezvous& group) {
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
  RunCoordinated(3, [](Rendezvous& group) {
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

TEST(Coordinator, AnswersOnlyThoseWithItsToken) {
  const auto coordinator = Must(Coordinator::Start({}, {.access = {"right"}}));
  const auto ask = [&](const Access& access) {
    return QueryStatus(coordinator->address(), access, kLong).status();
  };
  EXPECT_TRUE(absl::IsUnauthenticated(ask({"wrong"})));
  EXPECT_TRUE(absl::IsUnauthenticated(ask({""})));
  Must(ask({"right"}));
}

TEST(Coordinator, RefusesAMessageBeyondItsLimit) {
  RunCoordinated(1, [](Rendezvous& group) {
    Must(group.Exchange("large", std::string(3 << 20, 'x'), kLong));
    EXPECT_TRUE(FailsWith(group.Exchange("too large", std::string(5 << 20, 'x'), kLong).status(),
                          {"larger than max"}));
  });
}

}  // namespace
}  // namespace lockstep::test
