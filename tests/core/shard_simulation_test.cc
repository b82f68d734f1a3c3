// The protocol of core/state/sharded_state.h among simulated ranks, with the real decisions of
// shard_deal.h. Any barrier may end the group: before any rank is through it, or after some are.
// Ranks and machines are lost and come new. A lost rank may also come back with what it held. The
// coordinator never allows that, so it may cost steps here, but even then none may mix.

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "core/base/arithmetic.h"
#include "core/base/random.h"
#include "core/state/shard_deal.h"
#include "tests/core/simulator.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

class ShardSimulation : public Simulator {
 public:
  using Counts = std::map<std::string, int>;

  // The first fault comes at barrier number `first_fault`.
  ShardSimulation(uint64_t seed, int first_fault, Counts& seen)
      : Simulator(seed), first_fault_(first_fault), seen_(seen) {
    machines_ = 1 + Draw(4);
    for (int count = 1 + Draw(9); count > 0; --count) AddRank();
  }

  void Run() {
    for (int groups = 0; groups < 12 && !testing::Test::HasFailure(); ++groups) RunGroup();
    Heal();
    RunGroup();
    for (const Rank& rank : ranks_) EXPECT_EQ(rank.steps, steps_);
  }

 private:
  static constexpr int kElements = 11;

  // Each element of the state is a hash of all the gradients that it has seen.
  struct Dealt {
    ShardClaim claim;
    std::map<int64_t, uint64_t> elements;
  };
  struct Rank {
    uint64_t machine;
    std::optional<int64_t> steps;
    int64_t skipped = 0;
    std::vector<Dealt> deals;
    std::optional<uint64_t> unconfirmed;  // The gradient.
    bool goes_on = true;                  // In the present group.
  };

  void AddRank() { ranks_.push_back({.machine = static_cast<uint64_t>(Draw(machines_))}); }

  auto Going() { return ranks_ | std::views::filter(&Rank::goes_on); }

  // Gives whether any rank comes through. Once one has failed, no later barrier is complete.
  bool Barrier(const std::string& name) {
    if (!std::ranges::all_of(ranks_, &Rank::goes_on)) return false;
    const int number = barriers_++;
    if (number < first_fault_ || (number > first_fault_ && !Fault(9))) return true;
    const bool is_complete = Draw(4) > 0;
    for (Rank& rank : ranks_) rank.goes_on = is_complete && Draw(2) == 0;
    ranks_[Draw(static_cast<int>(ranks_.size()))].goes_on = false;
    ++seen_["a fault at " + name];
    return is_complete;
  }

  void Commit(Rank& rank, uint64_t gradient, bool skips) {
    for (auto& [index, element] : rank.deals.front().elements)
      element = skips ? element : Derive(element, gradient);
    rank.skipped += skips ? 1 : 0;
    ++*rank.steps;
  }

  void Forget(Rank& rank) { rank = {.machine = rank.machine, .goes_on = rank.goes_on}; }

  void RunGroup() {
    for (Rank& rank : ranks_) rank.goes_on = true;
    if (Synchronize()) {
      for (int steps = Draw(4); steps > 0 && Step(); --steps) {
      }
    }
    ChangeMembers();
  }

  bool Synchronize() {
    std::vector<ShardOffer> offers(ranks_.size());
    for (size_t r = 0; r < ranks_.size(); ++r) {
      const Rank& rank = ranks_[r];
      EXPECT_LE(rank.deals.size(), 2);
      if (!rank.steps) continue;
      offers[r] = {*rank.steps, rank.skipped, rank.unconfirmed ? 1 : 0};
      std::ranges::transform(rank.deals, offers[r].claims.begin(), &Dealt::claim);
    }
    Describe(offers);
    if (!Barrier("the offers")) return false;
    const std::optional<ShardSource> source = ChooseSource(offers);
    CheckNothingIsLost(source);
    for (size_t r = 0; r < ranks_.size(); ++r) {
      Rank& rank = ranks_[r];
      if (!rank.goes_on) continue;
      if (!source || source->ClaimIn(offers[r]) == nullptr) {
        Forget(rank);
        if (source) rank.deals = {{{source->deal, std::ssize(source->owners)}}};
        continue;
      }
      std::erase_if(rank.deals, [&](const Dealt& old) { return old.claim.deal != source->deal; });
      const std::optional<uint64_t> gradient = std::exchange(rank.unconfirmed, std::nullopt);
      if (rank.steps == source->steps) continue;
      Commit(rank, gradient.value(), rank.skipped != source->skipped);
      ++seen_["a roll forward"];
    }
    if (!Barrier("the mirrored part")) return false;
    const uint64_t value = source ? ReadWhole(*source) : 1;
    for (Rank& rank : Going()) {
      rank.steps = source ? source->steps : 0;
      rank.skipped = source ? source->skipped : 0;
    }
    return Deal(source ? source->steps : 0, value);
  }

  void Describe(const std::vector<ShardOffer>& offers) {
    history_ += "\na group:";
    for (size_t r = 0; r < offers.size(); ++r) {
      absl::StrAppend(&history_, " [machine ", ranks_[r].machine, ", step ", offers[r].steps, "+",
                      offers[r].can_roll_forward);
      for (const ShardClaim& claim : offers[r].claims) {
        if (claim.deal != 0)
          absl::StrAppend(&history_, ", deal ", claim.deal % 1000, " ",
                          claim.shards.to_string().substr(kMostShards - claim.count));
      }
      history_ += "]";
    }
  }

  void CheckNothingIsLost(const std::optional<ShardSource>& source) {
    if (!source) ++seen_[is_dealt_ ? "a state that is lost" : "a first load"];
    if (!is_dealt_ || has_stale_rank_ || !MustSurvive()) return;
    ASSERT_TRUE(source.has_value()) << history_;
    EXPECT_GE(source->steps, steps_ - 1);
    for (const Rank& rank : ranks_) EXPECT_GE(source->steps, rank.steps.value_or(0));
    if (!lost_.empty()) ++seen_[lost_.size() == 1 ? "a rank survived" : "a machine survived"];
  }

  // Whether, since the last whole deal, only one rank was lost, or only ranks of one of several
  // machines. A deal that came about meanwhile must have had several too.
  bool MustSurvive() const {
    if (lost_.empty()) return true;
    if (lost_.size() == 1) return fewest_ranks_ > 1;
    return fewest_machines_ > 1 && std::set(lost_.begin(), lost_.end()).size() == 1;
  }

  // All copies of all elements must have seen the same gradients, and those must be a step's.
  uint64_t ReadWhole(const ShardSource& source) {
    std::set<uint64_t> values;
    for (int shard = 0; shard < std::ssize(source.owners); ++shard) {
      const Range part = EvenShare(kElements, std::ssize(source.owners), shard);
      for (const int owner : source.owners[shard]) {
        for (int64_t i = part.begin; i < part.end; ++i)
          values.insert(ranks_[owner].deals.front().elements.at(i));
      }
    }
    EXPECT_EQ(values.size(), 1);
    EXPECT_TRUE(committed_.contains({source.steps, *values.begin()}));
    return *values.begin();
  }

  bool Deal(int64_t steps, uint64_t value) {
    std::vector<uint64_t> machines;
    std::ranges::transform(ranks_, std::back_inserter(machines), &Rank::machine);
    const ShardOwners owners = DealShards(machines, /*fewest=*/1);
    const size_t distinct = std::set(machines.begin(), machines.end()).size();
    if (!Barrier("the balances")) return false;
    fewest_ranks_ = std::min(fewest_ranks_, ranks_.size());
    fewest_machines_ = std::min(fewest_machines_, distinct);
    const uint64_t deal = random_() | 1;
    for (int r = 0; r < std::ssize(ranks_); ++r) {
      if (!ranks_[r].goes_on) continue;
      Dealt& dealt = ranks_[r].deals.emplace_back(Dealt{{deal, std::ssize(owners)}});
      for (int shard = 0; shard < std::ssize(owners); ++shard) {
        if (std::ranges::count(owners[shard], r) == 0) continue;
        dealt.claim.shards.set(shard);
        const Range part = EvenShare(kElements, std::ssize(owners), shard);
        for (int64_t i = part.begin; i < part.end; ++i) dealt.elements[i] = value;
      }
    }
    if (!Barrier("the end of the deal")) return false;
    for (Rank& rank : Going()) rank.deals.erase(rank.deals.begin(), rank.deals.end() - 1);
    if (!std::ranges::all_of(ranks_, &Rank::goes_on)) return false;
    is_dealt_ = true;
    has_stale_rank_ = false;
    lost_.clear();
    fewest_ranks_ = ranks_.size();
    fewest_machines_ = distinct;
    steps_ = steps;
    value_ = value;
    return true;
  }

  // Each attempt has its own gradient, as outside reproducible mode.
  bool Step() {
    if (!Barrier("the gather") || !Barrier("the reduction")) return false;
    const uint64_t gradient = random_();
    const bool skips = Draw(5) == 0;
    for (Rank& rank : Going()) rank.unconfirmed = gradient;
    if (!Barrier("the ballot") || std::ranges::empty(Going())) return false;
    value_ = skips ? value_ : Derive(value_, gradient);
    committed_.emplace(++steps_, value_);
    for (Rank& rank : Going()) Commit(rank, *std::exchange(rank.unconfirmed, std::nullopt), skips);
    return true;
  }

  void ChangeMembers() {
    const auto lose = [&](size_t r) {
      lost_.push_back(ranks_[r].machine);
      away_.push_back(ranks_[r]);
      ranks_.erase(ranks_.begin() + static_cast<int>(r));
    };
    if (Fault(2)) lose(Draw(static_cast<int>(ranks_.size())));
    if (!ranks_.empty() && Fault(12)) lose(Draw(static_cast<int>(ranks_.size())));
    if (Fault(6)) {
      const uint64_t machine = Draw(machines_);
      for (size_t r = ranks_.size(); r-- > 0;) {
        if (ranks_[r].machine == machine) lose(r);
      }
    }
    while (ranks_.empty() || (ranks_.size() < 10 && Fault(2))) AddRank();
    if (!away_.empty() && ranks_.size() < 10 && Fault(15)) {
      std::swap(away_[Draw(static_cast<int>(away_.size()))], away_.back());
      ranks_.push_back(away_.back());
      away_.pop_back();
      has_stale_rank_ = true;
    }
  }

  const int first_fault_;
  Counts& seen_;
  int machines_;
  int barriers_ = 0;
  std::string history_;
  std::vector<Rank> ranks_;
  std::vector<Rank> away_;
  // Every state that any rank has reached, with its step.
  std::set<std::pair<int64_t, uint64_t>> committed_ = {{0, 1}};
  // The furthest that a rank of the last whole deal has come.
  int64_t steps_ = 0;
  uint64_t value_ = 1;
  bool is_dealt_ = false;
  // These four tell what has happened since that deal.
  std::vector<uint64_t> lost_;  // The machines of the lost ranks.
  bool has_stale_rank_ = false;
  size_t fewest_ranks_ = 0;
  size_t fewest_machines_ = 0;
};

TEST(ShardSimulation, NoLossOfARankOrAMachineLosesOrMixesSteps) {
  auto random = SeededRandom();
  ShardSimulation::Counts seen;
  for (int schedule = 0; schedule < 10'000 && !HasFailure(); ++schedule) {
    const uint64_t seed = random();
    SCOPED_TRACE(absl::StrCat("seed ", seed, ", schedule ", schedule));
    ShardSimulation(seed, schedule % 20, seen).Run();
  }
  for (const auto& [what, count] : seen) std::cout << count << "\t" << what << "\n";
  EXPECT_EQ(seen.size(), 7 + 5);
}

TEST(ShardDeal, TwinsAreOnDifferentMachinesUnlessTheShardsWouldBeTooLarge) {
  auto random = SeededRandom();
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<uint64_t> machines(1 + random() % (trial % 10 == 0 ? 300 : 12));
    const uint64_t kinds = 1 + random() % 4;
    for (uint64_t& machine : machines) machine = std::min(random() % kinds, random() % kinds);
    const int ranks = static_cast<int>(machines.size());
    const int fewest = trial % 2 == 0 ? 1 : 1 + static_cast<int>(random() % ranks);
    const ShardOwners owners = DealShards(machines, fewest);
    ASSERT_GE(std::ssize(owners), std::min(fewest, kMostShards));
    const bool has_several = std::ranges::count(machines, machines[0]) < ranks;
    if (!has_several) {
      ASSERT_EQ(std::ssize(owners), std::min(ranks, kMostShards));
    }
    std::set<int> firsts;
    std::set<int> twins;
    for (const std::vector<int>& pair : owners) {
      ASSERT_EQ(std::set(pair.begin(), pair.end()).size(), std::min(ranks, 2));
      ASSERT_TRUE(firsts.insert(pair.front()).second && twins.insert(pair.back()).second);
      if (has_several && fewest == 1) {
        ASSERT_NE(machines[pair.front()], machines[pair.back()]);
      }
    }
    ASSERT_EQ(firsts, twins);
  }
}

}  // namespace
}  // namespace lockstep::test
