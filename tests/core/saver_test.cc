// The saver and the snapshot that a machine's ranks share, with ranks as threads.

#include "core/state/saver.h"

#include <unistd.h>

#include "tests/core/training.h"

namespace lockstep::test {
namespace {

class Savers : public Training {
 protected:
  struct Rank {
    Rendezvous& group;
    Communicator& peers;
    Replica& replica;
    Saver& saver;

    void Attach() const { saver.Attach({{std::shared_ptr<Rendezvous>(), &group}}); }
    // Ranks in real groups meet like this before they use what Inspect has found.
    void Inspect() const {
      Must(group.Exchange("left", "", kSetupTimeout));
      saver.Inspect();
      Must(group.Exchange("inspected", "", kSetupTimeout));
    }
    absl::Status Save(std::span<const char> state, const SaveOrder& order) const {
      Must(replica.Restore(order.position, state));
      LS_TRY(saver.Save(replica, order, &peers));
      return saver.Wait();
    }
    std::vector<char> State() const {
      std::vector<char> state(replica.variables().region().size());
      Must(Download(replica.stream(), state.data(), replica.variables().region()));
      return state;
    }
  };

  // The state has three pieces, of which the last is short.
  Savers() {
    job_.model.layers = {
        {"flatten"}, {"linear", {{"out_features", 10'000}}}, {"linear", {{"out_features", 5}}}};
    job_.optimizer = {"adam"};
    plan_ = Must(JobPlan::Create(Builtins(), job_, {3}, files_));
    for (int i = 0; i < 2; ++i) machines_.push_back(Must(SnapshotMemory::Create(plan_->layout())));
    auto random = SeededRandom();
    for (std::vector<char>* state : {&first_, &second_}) {
      state->resize(plan_->layout().bytes());
      for (uint64_t& word :
           std::span(reinterpret_cast<uint64_t*>(state->data()), state->size() / 8))
        word = random();
    }
  }

  // Rank r is on the machine `places[r]`. Its device's memory is out of the host's reach.
  void OnRanks(const std::vector<int>& places, const std::function<void(const Rank&)>& body) {
    const Registry registry = WithSim({});
    RunRanks(static_cast<int>(places.size()), [&](Rendezvous& group) {
      const auto host = OpenCpu();
      const auto peers = Connect("host", group, *host);
      const auto device = OpenSim(registry, 0);
      const auto replica = Must(Replica::Create(plan_->layout(), plan_->frozen(), *device));
      const auto saver =
          Must(Saver::Create(plan_->layout(), machines_[places[group.rank()]], *device,
                             [&](const Snapshot& snapshot) { return write_(snapshot); }));
      body({group, *peers, *replica, *saver});
    });
  }

  static bool Same(std::span<const char> a, std::span<const char> b) {
    return std::string_view(a.data(), a.size()) == std::string_view(b.data(), b.size());
  }

  InputFiles files_;
  std::unique_ptr<JobPlan> plan_;
  std::vector<SnapshotMemory> machines_;
  std::vector<char> first_;
  std::vector<char> second_;
  std::vector<int64_t> written_;  // The steps.
  Saver::Write write_ = [this](const Snapshot& snapshot) {
    written_.push_back(snapshot.order.position.steps);
    return snapshot.check();
  };
};

TEST_F(Savers, GiveEachMachineAWholeCopyHoweverManyRanksItHas) {
  ASSERT_EQ(machines_[0].pieces(), 3);
  for (const std::vector<int>& places : {std::vector{0, 1, 0}, {0, 0, 1, 0, 0}}) {
    OnRanks(places, [&](const Rank& rank) {
      rank.Attach();
      Must(rank.Save(first_, {.position = {1}, .checkpoint = true}));
    });
    for (const SnapshotMemory& machine : machines_) EXPECT_TRUE(Same(machine.arena(), first_));
    std::swap(first_, second_);
  }
  EXPECT_THAT(written_, ElementsAre(1, 1));
}

// The two flips cancel in the running checksum.
TEST_F(Savers, NeitherWriteNorKeepAStateThatRanksDisagreeOn) {
  OnRanks({0, 0, 0}, [&](const Rank& rank) {
    rank.Attach();
    Must(rank.Save(first_, {.position = {1}, .checkpoint = true}));
    std::vector<char> own = second_;
    for (const size_t byte : {3, 7})
      own[byte] ^= static_cast<char>(rank.group.rank() == 2 ? 128 : 0);
    EXPECT_TRUE(FailsWith(rank.Save(own, {.position = {2}, .checkpoint = true}),
                          {"rank 2", "differ from the other ranks'"}));
    rank.Inspect();
    Must(rank.saver.RollBack(rank.replica));
    EXPECT_EQ(rank.replica.position().steps, 1);
    EXPECT_TRUE(Same(rank.State(), first_));
  });
  EXPECT_THAT(written_, ElementsAre(1));
}

TEST_F(Savers, RollBackOnlyToAnAuditedState) {
  OnRanks({0, 0}, [&](const Rank& rank) {
    rank.Attach();
    Must(rank.Save(first_, {.position = {1}}));
    Must(rank.Save(second_, {.position = {.steps = 2, .audited = false}}));
    EXPECT_EQ(rank.saver.agreed_step(), 1);
    EXPECT_TRUE(Same(machines_[0].arena(), first_));
    Must(rank.Save(second_, {.position = {.steps = 2, .audited = false}, .checkpoint = true}));
    rank.Inspect();
    EXPECT_EQ(rank.saver.agreed_step(), std::nullopt);
    Must(rank.saver.RollBack(rank.replica));
    EXPECT_FALSE(rank.replica.position_if_any());
  });
  EXPECT_THAT(written_, ElementsAre(2));
}

TEST_F(Savers, NeverRollBackToAFlippedBitWheneverItFlips) {
  OnRanks({0}, [&](const Rank& rank) {
    rank.Attach();
    for (const bool is_after_inspection : {false, true}) {
      for (char* byte : {&machines_[0].arena().front(), &machines_[0].arena().back()}) {
        Must(rank.Save(first_, {.position = {1}}));
        if (is_after_inspection) rank.Inspect();
        *byte ^= 1;
        if (!is_after_inspection) rank.Inspect();
        EXPECT_EQ(rank.saver.agreed_step().has_value(), is_after_inspection);
        Must(rank.saver.RollBack(rank.replica));
        EXPECT_FALSE(rank.replica.position_if_any());
      }
    }
  });
}

TEST_F(Savers, ThatAreNewFinishAnInterruptedSaveOnceUnlessItWasDiscarded) {
  const Fd file = Must(CreateMemoryFile("snapshot"));
  machines_[0] = Must(SnapshotMemory::In(Fd(dup(file.get())), plan_->layout()));
  const auto interrupt = [&](int64_t step) {
    const Saver::Write sound =
        std::exchange(write_, [](const Snapshot&) { return absl::AbortedError("lost"); });
    OnRanks({0}, [&](const Rank& rank) {
      rank.Attach();
      EXPECT_TRUE(FailsWith(rank.Save(first_, {.position = {step}, .best = true}), {"lost"}));
    });
    write_ = sound;
  };
  const auto regroup = [&](bool is_unsaved) {
    OnRanks({1, 0}, [&](const Rank& rank) {
      rank.Inspect();
      EXPECT_EQ(rank.saver.holds_unsaved_best(), is_unsaved && rank.group.rank() == 1);
      rank.Attach();
      Must(rank.saver.Wait());
    });
  };
  interrupt(1);
  regroup(true);
  regroup(false);
  interrupt(2);
  Must(SnapshotMemory::Discard(file));
  regroup(false);
  EXPECT_THAT(written_, ElementsAre(1));
}

TEST_F(Savers, TakeAFirstCopyOnlyOnAMachineThatHasNone) {
  OnRanks({0}, [&](const Rank& rank) {
    rank.Attach();
    Must(rank.Save(first_, {.position = {1}}));
  });
  OnRanks({0, 1, 1}, [&](const Rank& rank) {
    rank.Inspect();
    Must(rank.replica.Restore({2}, second_));
    Must(rank.saver.KeepFirstCopy(rank.replica, &rank.peers));
    rank.Inspect();
    EXPECT_EQ(rank.saver.agreed_step(), rank.group.rank() == 0 ? 1 : 2);
  });
}

}  // namespace
}  // namespace lockstep::test
