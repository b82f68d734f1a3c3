// The transactions of comm/, with faults at every point of them.

#include <numeric>

#include "comm/sum.h"
#include "core/base/fault.h"
#include "core/cluster/access.h"
#include "tests/support/ranks.h"

namespace lockstep::test {
namespace {

// Spoils rank 1's results above the communicator's own checksums, in the sums that `spoils` picks.
class Spoiling : public Communicator {
 public:
  using Pick = std::function<bool(DType)>;

  Spoiling(std::unique_ptr<Communicator> inner, Pick spoils)
      : inner_(std::move(inner)), spoils_(std::move(spoils)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  absl::Status ProbePeers() const override { return inner_->ProbePeers(); }
  void Abort(const absl::Status& reason) override { inner_->Abort(reason); }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return inner_->Allocate(bytes); }
  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    return inner_->Broadcast(data, bytes, root);
  }
  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    return inner_->AllGather(source, target, bytes);
  }
  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    return inner_->AllToAll(source, send_bytes, target, receive_bytes);
  }
  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    LS_TRY(inner_->AllReduce(data, count, dtype));
    // Only the link check sums int32.
    if (rank() == 1 && dtype != DType::kI32 && spoils_(dtype))
      std::memset(data, 0, count * SizeOf(dtype));
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<Communicator> inner_;
  Pick spoils_;
};

class CommGroup : public testing::Test {
 protected:
  static constexpr int kRanks = 3;
  static constexpr int64_t kCount = 400'001;  // Two windows.

  void SpoilHost(const Spoiling::Pick& spoils) {
    CommunicatorDef def = *Must(Builtins().Find<CommunicatorDef>("host"));
    def.connect = [spoils, connect = def.connect](
                      Rendezvous& group, Device& device,
                      LinkTap* tap) -> absl::StatusOr<std::unique_ptr<Communicator>> {
      LS_TRY_ASSIGN(auto inner, connect(group, device, tap));
      return std::make_unique<Spoiling>(std::move(inner), spoils);
    };
    registry_.Replace("host", std::move(def));
  }

  // Runs `body` on every rank, and gives what rank 0 has reported.
  std::string RunGroup(const std::vector<Drill>& drills,
                       const std::function<void(comm::Group&)>& body) {
    std::string reported;
    RunRanks(kRanks, [&](Rendezvous& ranks) {
      comm::Group group(registry_, {.rank = ranks.rank(),
                                    .size = kRanks,
                                    .location = ranks.location(),
                                    .timeout = absl::Seconds(60),
                                    .drills = drills,
                                    .share =
                                        [&](const std::string& text) {
                                          return ranks.Exchange("", text, kSetupTimeout);
                                        },
                                    .report =
                                        [&](std::string_view line) {
                                          if (ranks.rank() == 0)
                                            absl::StrAppend(&reported, line, "\n");
                                        }});
      Must(group.Connect());
      body(group);
    });
    return reported;
  }

  // A window that was summed twice, or not at all, would show.
  static void SumInPlace(comm::Group& group) {
    std::vector<float> values(kCount);
    std::iota(values.begin(), values.end(), group.options().rank);
    char* const data = reinterpret_cast<char*>(values.data());
    group.Begin("sum");
    Must(comm::Run(group, {data, data, kCount, DType::kF32}));
    int64_t wrong = 0;
    for (int64_t i = 0; i < kCount; ++i)
      wrong += values[i] == static_cast<float>(3 * i + 3) ? 0 : 1;
    EXPECT_EQ(wrong, 0);
  }

  static void SumTwice(comm::Group& group) {
    SumInPlace(group);
    SumInPlace(group);
  }

  Registry registry_ = Builtins();
};

// The first call has an announcement, and for each window its claims, its sum and its ballot.
constexpr int kSumsInCall = 7;

TEST_F(CommGroup, RepairsAWrongResultAtEveryPointOfACall) {
  for (int spoiled = 1; spoiled <= kSumsInCall; ++spoiled) {
    int sums = 0;
    SpoilHost([&](DType) { return ++sums == spoiled; });
    EXPECT_TRUE(Mentions(RunGroup({}, SumTwice), {"wrong on rank 1", "try again"})) << spoiled;
  }
}

TEST_F(CommGroup, GivesUpACommunicatorThatPassesTheLinkCheckButSumsWrongly) {
  SpoilHost([](DType dtype) { return dtype == DType::kF32; });
  EXPECT_TRUE(Mentions(RunGroup({}, SumTwice), {"came out wrong", "tcp takes over from host"}));
}

TEST_F(CommGroup, RepairsAFlippedBitInAnyTransfer) {
  for (int transfer = 1; transfer <= 9; ++transfer) {
    const Drill drill =
        Must(ParseDrill(absl::StrCat("flip-link:from=2,to=1,step=1,transfer=", transfer), kRanks));
    EXPECT_TRUE(Mentions(RunGroup({drill}, SumTwice), {"from rank 2 to rank 1"})) << transfer;
  }
}

// The others have come through the last ballot, and make no further call until rank 1 is done.
TEST_F(CommGroup, IdleRanksHelpOneWhoseBallotFailed) {
  int sums = 0;
  SpoilHost([&](DType) { return ++sums == kSumsInCall; });
  std::atomic<bool> is_done = false;
  const std::string reported = RunGroup({}, [&](comm::Group& group) {
    SumInPlace(group);
    if (group.options().rank == 1) is_done = true;
    for (; !is_done; absl::SleepFor(absl::Milliseconds(1))) group.Tend(" here");
    SumInPlace(group);
  });
  EXPECT_TRUE(Mentions(reported, {"a ballot arrived wrong on rank 1"}));
}

TEST_F(CommGroup, KeepsARightResultIfThePeersHaveEnded) {
  int sums = 0;
  SpoilHost([&](DType) { return ++sums == kSumsInCall; });
  RunGroup({}, [](comm::Group& group) {
    SumInPlace(group);
    if (group.options().rank != 1) return;
    group.Begin("barrier");
    EXPECT_TRUE(FailsWith(group.Barrier(), {"has ended", "rank 1 is in barrier"}));
  });
}

TEST(StoreEncryption, HidesTheTextAndNoticesAnyChange) {
  const std::string message = Encrypt("token", "keys", "a secret");
  EXPECT_THAT(message, Not(HasSubstr("secret")));
  EXPECT_NE(message, Encrypt("token", "keys", "a secret"));
  EXPECT_EQ(Decrypt("token", "keys", message), "a secret");
  EXPECT_EQ(Decrypt("other", "keys", message), std::nullopt);
  EXPECT_EQ(Decrypt("token", "other", message), std::nullopt);
  for (size_t i = 0; i < message.size(); ++i) {
    std::string changed = message;
    changed[i] ^= 1;
    EXPECT_EQ(Decrypt("token", "keys", changed), std::nullopt);
    EXPECT_EQ(Decrypt("token", "keys", message.substr(0, i)), std::nullopt);
  }
}

}  // namespace
}  // namespace lockstep::test
