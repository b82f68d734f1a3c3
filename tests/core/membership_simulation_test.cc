// The state machine among simulated workers and a launcher, on a network that loses, delays and
// repeats messages.

#include <deque>
#include <functional>
#include <map>

#include "core/cluster/membership.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);

struct Process {
  Member member;
  bool alive = true;
  Instant frozen_until;
  Instant cut_off_until;  // From the coordinator. It may still train with its peers.
  Assignment place;
  bool has_left = true;  // Its latest group.
  int64_t barrier = 1;
};

class Simulation {
 public:
  explicit Simulation(uint64_t seed)
      : random_(seed),
        ranks_(1 + Draw(5)),
        job_({.ranks = ranks_,
              .min_ranks = 1 + Draw(ranks_),
              .max_restarts = 1 << 30,
              .heartbeat_timeout = absl::Seconds(1)},
             now_) {
    for (int slot = 0; slot < ranks_; ++slot) Start({{"a", slot}});
  }

  testing::AssertionResult Run() {
    for (int tick = 0; tick < 1000; ++tick) {
      if (const auto result = Advance(); !result) return result;
    }
    has_faults_ = false;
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

 private:
  int Draw(int limit) { return static_cast<int>(random_() % limit); }
  bool Fault(int one_in) { return has_faults_ && Draw(one_in) == 0; }
  absl::Duration UpTo(int milliseconds) { return absl::Milliseconds(Draw(milliseconds)); }

  void Later(absl::Duration delay, const std::function<void()>& action) {
    due_.emplace(now_ + delay, action);
  }

  // In either direction.
  void Send(const Process& end, const std::function<void()>& delivery) {
    if (now_ < end.cut_off_until || Fault(10)) return;
    do {
      Later(Fault(10) ? UpTo(4000) : UpTo(20), delivery);
    } while (Fault(10));
  }

  void Start(Member member) {
    member.pid = static_cast<int>(processes_.size()) + 1;
    processes_.push_back({member});
  }

  void Kill(Process& process) {
    if (!std::exchange(process.alive, false)) return;
    Later(UpTo(300),
          [&] { job_.Exited(process.member, "was killed", /*would_repeat=*/false, now_); });
  }

  void Act(Process& self) {
    if (Fault(400)) Kill(self);
    if (Fault(400)) self.frozen_until = now_ + UpTo(3000);
    if (Fault(400)) self.cut_off_until = now_ + UpTo(3000);
    if (Fault(400)) self.has_left = true;
    if (!self.alive || now_ < self.frozen_until) return;
    const int64_t generation = self.place.generation;
    Send(self, [this, &self, generation] {
      if (!job_.Heartbeat(self.member, 0, now_).ok()) return;
      if (!job_.HealthOf(generation).ok() || job_.newcomer_waits()) TellToLeave(self, generation);
    });
    self.has_left ? AskToJoin(self) : ArriveAtBarrier(self);
  }

  void TellToLeave(Process& self, int64_t generation) {
    Send(self, [this, &self, generation] {
      self.has_left |= self.place.generation == generation && now_ >= self.frozen_until;
    });
  }

  void AskToJoin(Process& self) {
    Send(self, [this, &self, after = self.place.generation] {
      if (!job_.Join(self.member, after, absl::OkStatus(), now_).ok()) return;
      const std::optional<Assignment> place = Must(job_.AssignmentOf(self.member, after));
      if (!place) return;
      Send(self, [&self, after, place] {
        if (self.place.generation != after) return;
        self.place = *place;
        self.has_left = false;
        self.barrier = 1;
      });
    });
  }

  void ArriveAtBarrier(Process& self) {
    const Arrival arrival = {self.place.generation,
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
        if (self.place.generation != arrival.generation || self.barrier != arrival.sequence) return;
        ++self.barrier;
        if (self.place.size == ranks_ && self.place.rank == 0) ++full_barriers_;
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
        Later(UpTo(2000), [this, pid = evict->member.pid] { Kill(processes_.at(pid - 1)); });
      }
    }
  }

  // Its collectives could still complete: no member is dead, and none has turned its back on it.
  bool IsLive(int64_t generation, const std::vector<int>& pids) const {
    return std::ranges::all_of(pids, [&](int pid) {
      const Process& process = processes_.at(pid - 1);
      return process.alive && (process.place.generation < generation ||
                               (process.place.generation == generation && !process.has_left));
    });
  }

  testing::AssertionResult Advance() {
    now_ += Fault(500) ? UpTo(5000) : kTick;  // The whole job is paused now and then.
    job_.Tick(now_);
    for (Process& process : processes_) {
      if (process.alive) Act(process);
    }
    while (!due_.empty() && due_.begin()->first <= now_) due_.extract(due_.begin()).mapped()();
    CarryOutDecisions();
    if (job_.ending()) return testing::AssertionFailure() << "the job ended";
    const auto live = std::ranges::count_if(
        groups_, [&](const auto& group) { return IsLive(group.first, group.second); });
    if (live > 1) return testing::AssertionFailure() << live << " groups are live at " << now_;
    return testing::AssertionSuccess();
  }

  std::mt19937_64 random_;
  const int ranks_;
  Instant now_;
  Membership job_;
  bool has_faults_ = true;
  std::deque<Process> processes_;  // By pid, from 1.
  std::multimap<Instant, std::function<void()>> due_;
  std::map<int64_t, std::vector<int>> groups_;  // Their pids, by generation.
  int64_t full_barriers_ = 0;
  int evictions_ = 0;
};

TEST(MembershipSimulation, NeverTwoLiveGroupsAndProgressOnceFaultsEnd) {
  auto random = SeededRandom();
  int64_t generations = 0;
  int evictions = 0;
  for (int run = 0; run < 150; ++run) {
    Simulation simulation(random());
    ASSERT_TRUE(simulation.Run()) << "run " << run;
    generations += simulation.generations();
    evictions += simulation.evictions();
  }
  EXPECT_GT(generations, 1000);
  EXPECT_GT(evictions, 200);
}

}  // namespace
}  // namespace lockstep::test
