// Membership among simulated workers and a launcher, on a network that loses, delays and
// repeats messages.

#include <deque>
#include <map>

#include "core/cluster/membership.h"
#include "tests/core/simulator.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);

struct SimulatedWorker {
  Member member;
  bool alive = true;
  Instant frozen_until;
  Instant cut_off_until;  // Only from the coordinator, so it may still train with its peers.
  Assignment assignment;
  bool has_left = true;  // Whether it has left its latest group.
  int64_t barrier = 1;
  int64_t step = 0;            // Above 0 once it has passed a barrier, and so holds the state.
  bool has_told_step = false;  // To the coordinator.
  bool is_evicted = false;
  bool is_known_dead = false;
};

class GroupSimulation : private Simulator {
 public:
  explicit GroupSimulation(uint64_t seed)
      : Simulator(seed),
        ranks_(1 + Draw(5)),
        job_({.ranks = ranks_,
              .min_ranks = 1 + Draw(ranks_),
              .max_restarts = 1 << 30,
              .heartbeat_timeout = absl::Seconds(1)},
             now_) {
    for (int local_rank = 0; local_rank < ranks_; ++local_rank) Start({{"a", local_rank}});
  }

  testing::AssertionResult Run() {
    for (int tick = 0; tick < 1000; ++tick) {
      if (const auto result = Advance(); !result) return result;
    }
    Heal();
    int64_t target = 0;
    for (int tick = 0; tick < 400; ++tick) {
      if (const auto result = Advance(); !result) return result;
      if (tick == 300) target = full_barriers_ + 5;
    }
    if (full_barriers_ >= target) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "no group of all ranks made progress";
  }

  int64_t generations() const { return job_.generation(); }
  int evictions() const { return evictions_; }
  int awaited() const { return awaited_; }

 private:
  // Sends a message to or from a process.
  void Send(const SimulatedWorker& end, const Action& delivery) {
    if (now_ >= end.cut_off_until) Transmit(/*one_in=*/10, delivery);
  }

  void Start(Member member) {
    member.pid = static_cast<int>(processes_.size()) + 1;
    processes_.push_back({member});
  }

  void Kill(SimulatedWorker& process) {
    if (!std::exchange(process.alive, false)) return;
    Later(UpTo(300), [&] {
      process.is_known_dead = true;
      job_.Exited(process.member, "was killed", /*would_repeat=*/false, now_);
    });
  }

  void Act(SimulatedWorker& self) {
    if (Fault(400)) Kill(self);
    if (Fault(400)) self.frozen_until = now_ + UpTo(3000);
    if (Fault(400)) self.cut_off_until = now_ + UpTo(3000);
    if (Fault(400)) self.has_left = true;
    if (!self.alive || now_ < self.frozen_until) return;
    const int64_t generation = self.assignment.generation;
    Send(self, [this, &self, generation] {
      if (!job_.Heartbeat(self.member, self.step, now_).ok()) return;
      self.has_told_step = self.step > 0;
      if (!job_.HealthOf(generation).ok() || job_.newcomer_waits()) TellToLeave(self, generation);
    });
    self.has_left ? AskToJoin(self) : ArriveAtBarrier(self);
  }

  void TellToLeave(SimulatedWorker& self, int64_t generation) {
    Send(self, [this, &self, generation] {
      self.has_left |= self.assignment.generation == generation && now_ >= self.frozen_until;
    });
  }

  void AskToJoin(SimulatedWorker& self) {
    Send(self, [this, &self, after = self.assignment.generation] {
      if (!job_.Join(self.member, after, absl::OkStatus(), now_).ok()) return;
      const std::optional<Assignment> assignment = Must(job_.AssignmentOf(self.member, after));
      if (!assignment) return;
      Send(self, [&self, after, assignment] {
        if (self.assignment.generation != after) return;
        self.assignment = *assignment;
        self.has_left = false;
        self.barrier = 1;
      });
    });
  }

  void ArriveAtBarrier(SimulatedWorker& self) {
    const Arrival arrival = {self.assignment.generation,
                             0,
                             self.barrier,
                             "step",
                             absl::StrCat(self.member.pid, "@", self.barrier),
                             absl::Hours(1)};
    Send(self, [this, &self, arrival] {
      if (absl::IsAborted(job_.Arrive(self.member, arrival, now_)))
        TellToLeave(self, arrival.generation);
      const Strings* values = job_.BarrierValues(arrival);
      if (values == nullptr) return;
      CarryOutDecisions();
      Strings expected;
      for (const int pid : groups_.at(arrival.generation))
        expected.push_back(absl::StrCat(pid, "@", arrival.sequence));
      EXPECT_EQ(*values, expected);
      Send(self, [this, &self, arrival] {
        if (self.assignment.generation != arrival.generation || self.barrier != arrival.sequence)
          return;
        ++self.barrier;
        ++self.step;
        if (self.assignment.size == ranks_ && self.assignment.rank == 0) ++full_barriers_;
      });
    });
  }

  void CarryOutDecisions() {
    for (const Decision& next : job_.TakeDecisions()) {
      if (const auto* formed = std::get_if<decision::Formed>(&next.what)) {
        for (const Member& member : formed->members)
          groups_[formed->generation].push_back(member.pid);
      } else if (const auto* start = std::get_if<decision::Start>(&next.what)) {
        Later(UpTo(300), [this, member = start->member] { Start(member); });
      } else if (const auto* evict = std::get_if<decision::Evict>(&next.what)) {
        ++evictions_;
        SimulatedWorker& evicted = processes_.at(evict->member.pid - 1);
        evicted.is_evicted = true;
        if (evicted.has_told_step && evicted.alive) {
          EXPECT_TRUE(std::ranges::any_of(processes_, [](const SimulatedWorker& other) {
            return other.has_told_step && !other.is_evicted && !other.is_known_dead;
          })) << "the last holder of the state was evicted";
        }
        Later(UpTo(2000), [this, pid = evict->member.pid] { Kill(processes_.at(pid - 1)); });
      }
    }
  }

  // A group is live if its collectives could still complete: no member has died or left it.
  bool IsLive(int64_t generation, const std::vector<int>& pids) const {
    return std::ranges::all_of(pids, [&](int pid) {
      const SimulatedWorker& process = processes_.at(pid - 1);
      return process.alive && (process.assignment.generation < generation ||
                               (process.assignment.generation == generation && !process.has_left));
    });
  }

  testing::AssertionResult Advance() {
    now_ += Fault(500) ? UpTo(5000) : kTick;  // The whole job is paused now and then.
    job_.Tick(now_);
    CarryOutDecisions();
    awaited_ += job_.SilenceOfHolders() ? 1 : 0;
    for (SimulatedWorker& process : processes_) {
      if (process.alive) Act(process);
    }
    RunDueActions();
    CarryOutDecisions();
    if (job_.ending()) return testing::AssertionFailure() << "the job ended";
    const auto live = std::ranges::count_if(
        groups_, [&](const auto& group) { return IsLive(group.first, group.second); });
    if (live > 1) return testing::AssertionFailure() << live << " groups are live at " << now_;
    return testing::AssertionSuccess();
  }

  const int ranks_;
  Membership job_;
  std::deque<SimulatedWorker> processes_;       // By pid, from 1.
  std::map<int64_t, std::vector<int>> groups_;  // Their pids, by generation.
  int64_t full_barriers_ = 0;
  int evictions_ = 0;
  int awaited_ = 0;  // Ticks at which all holders of the state were overdue.
};

TEST(MembershipSimulation, NeverTwoLiveGroupsAndProgressOnceFaultsEnd) {
  auto random = SeededRandom();
  int64_t generations = 0;
  int evictions = 0;
  int awaited = 0;
  for (int run = 0; run < 150; ++run) {
    GroupSimulation simulation(random());
    ASSERT_TRUE(simulation.Run()) << "run " << run;
    generations += simulation.generations();
    evictions += simulation.evictions();
    awaited += simulation.awaited();
  }
  EXPECT_GT(generations, 1000);
  EXPECT_GT(evictions, 200);
  EXPECT_GT(awaited, 200);
}

}  // namespace
}  // namespace lockstep::test
