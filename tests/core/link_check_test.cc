// Users have met this fault: in some device orders, copies under one PCIe switch read as zeros.

#include "core/collective/link_check.h"

#include <cstring>
#include <future>
#include <numeric>

#include "core/base/hash.h"
#include "core/collective/ladder.h"
#include "core/state/mirrored_variables.h"
#include "tests/sim/forwarding_communicator.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace lockstep::test {
namespace {

SimOptions ReportedMachine() {
  SimOptions options = {.visible = {1, 2, 3, 4, 5, 6, 7, 0},
                        .switches = {{1, 2, 3}, {4, 5}, {6, 7}}};
  for (const std::vector<int>& under : options.switches) {
    for (const int from : under) {
      for (const int to : under) {
        if (from != to) options.bad_links[{from, to}] = LinkFault::Kind::kZero;
      }
    }
  }
  return options;
}

// Mirrors x = [1, 2, 3] from rank 0, and sums x + 3 over the replicas.
absl::StatusOr<std::vector<float>> MirrorAndSum(const RankContext& rank) {
  std::vector<float> x = {1, 2, 3};
  const std::span<const char> bytes(reinterpret_cast<const char*>(x.data()),
                                    sizeof(float) * x.size());
  const auto stream = Must(rank.device.NewStream("test"));
  MirroredVariables variable(rank.device, *stream, bytes.size());
  LS_TRY(variable.Assign(bytes));
  const uint64_t hash = Must(variable.Hash());
  LS_TRY(variable.Mirror(rank, 0, hash, /*receives=*/rank.communicator.rank() != 0));
  LS_TRY(Download(*stream, x.data(), variable.region()));
  for (float& value : x) value += 3;
  LS_TRY(Upload(*stream, variable.region(), x.data()));
  LS_TRY(rank.communicator.AllReduce(variable.region().data(), 3, DType::kF32));
  LS_TRY(Download(*stream, x.data(), variable.region()));
  return x;
}

TEST(LinkCheck, TheSumIsRightAndTheBadPairsAreNamedInAnyDeviceOrder) {
  auto random = SeededRandom();
  SimOptions options = ReportedMachine();
  for (int order = 0; order < (IsLongRun() ? 60 : 3);
       ++order, std::ranges::shuffle(options.visible, random)) {
    const Registry registry = WithSim(options);
    RunRanks(8, [&](Rendezvous& group) {
      const auto device = OpenSim(registry, group.rank());
      const Strings ladder = CommunicatorLadder(registry, "sim");
      ASSERT_THAT(ladder, ElementsAre("sim_peer", "host", "tcp"));
      const LinkVerdict verdict = Must(
          CheckLinks(ConnectCommunicator(registry, ladder[0], group, *device), group, *device));
      EXPECT_EQ(verdict.bad_links.size(), options.bad_links.size());
      for (const auto& [link, kind] : options.bad_links) {
        EXPECT_THAT(
            verdict.ToStatus().message(),
            testing::ContainsRegex(absl::StrCat(SimBusId(link.first), "\\) to rank . \\(sim. at ",
                                                SimBusId(link.second), "\\) arrived as zeros")));
      }
      const auto staged = ConnectCommunicator(registry, ladder[1], group, *device);
      EXPECT_OK(Must(CheckLinks(staged, group, *device)).ToStatus());
      EXPECT_THAT(Must(MirrorAndSum({*device, **staged, group})), ElementsAre(32, 40, 48));
    });
  }
}

TEST(LinkCheck, WithoutItTheCopiesAreStillReadBack) {
  const Registry registry = WithSim(ReportedMachine());
  RunRanks(8, [&](Rendezvous& group) {
    const auto device = OpenSim(registry, group.rank());
    const auto direct = Must(ConnectCommunicator(registry, "sim_peer", group, *device));
    EXPECT_TRUE(FailsWith(MirrorAndSum({*device, *direct, group}).status(),
                          {"ranks 1, 2 did not arrive as sent"}));
  });
}

TEST(Mirror, SendsALargeStateInFewCollectives) {
  struct Counting : ForwardingCommunicator {
    using ForwardingCommunicator::ForwardingCommunicator;
    absl::Status Broadcast(void* data, size_t bytes, int root) override {
      ++broadcasts;
      return ForwardingCommunicator::Broadcast(data, bytes, root);
    }
    int broadcasts = 0;
  };
  std::vector<uint32_t> words((12 << 20) + 5);
  std::iota(words.begin(), words.end(), 0);
  const std::span<const char> bytes(reinterpret_cast<const char*>(words.data()), 4 * words.size());
  RunRanks(2, [&](Rendezvous& group) {
    const auto device = OpenCpu();
    const auto stream = Must(device->NewStream("test"));
    Counting counting(Must(ConnectCommunicator(Builtins(), "host", group, *device)));
    MirroredVariables state(*device, *stream, bytes.size());
    const bool receives = group.rank() == 1;
    ASSERT_OK(receives ? state.Clear() : state.Assign(bytes));
    ASSERT_OK(state.Mirror({*device, counting, group}, 0, HashBytes({bytes.data(), bytes.size()}),
                           receives));
    EXPECT_EQ(std::memcmp(state.region().data(), bytes.data(), bytes.size()), 0);
    EXPECT_EQ(counting.broadcasts, 17);
  });
}

TEST(LinkCheck, SaysWhatArrivedAndInWhichDirection) {
  using enum LinkFault::Kind;
  for (const auto& [kind, what] : {std::pair{kZero, "arrived as zeros"},
                                   {kDrop, "never arrived"},
                                   {kFlip, "1 of 3 words wrong"}}) {
    const Registry registry = WithSim({.visible = {0, 1, 2}, .bad_links = {{{2, 1}, kind}}});
    RunRanks(3, [&](Rendezvous& group) {
      const auto device = OpenSim(registry, group.rank());
      const LinkVerdict verdict = Must(
          CheckLinks(ConnectCommunicator(registry, "sim_peer", group, *device), group, *device));
      EXPECT_EQ(verdict.bad_links.size(), 1);
      EXPECT_TRUE(FailsWith(verdict.ToStatus(), {"from rank 2 (sim2", "to rank 1 (sim1", what}));
    });
  }
}

TEST(LinkCheck, ACommunicatorThatHangsFailsIt) {
  struct Hanging : ForwardingCommunicator {
    using ForwardingCommunicator::ForwardingCommunicator;
    void Abort(const absl::Status& reason) override {
      if (!std::exchange(is_aborted, true)) aborted.set_value(reason);
    }
    absl::Status Broadcast(void*, size_t, int) override { return aborted.get_future().get(); }
    bool is_aborted = false;
    std::promise<absl::Status> aborted;
  };
  RunRanks(2, [](Rendezvous& group) {
    const auto device = OpenCpu();
    const LinkVerdict verdict =
        Must(CheckLinks(std::make_unique<Hanging>(Connect("host", group, *device)), group, *device,
                        absl::Milliseconds(200)));
    EXPECT_TRUE(FailsWith(verdict.ToStatus(), {"hung for 200ms"}));
  });
}

TEST(SimDeathTest, TheHostCannotTouchDeviceMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Registry registry = WithSim({});
  const auto device = OpenSim(registry, 0);
  const Buffer buffer = Must(device->Allocate(8));
  EXPECT_DEATH(*buffer.as<volatile char>() = 1, "");
}

}  // namespace
}  // namespace lockstep::test
