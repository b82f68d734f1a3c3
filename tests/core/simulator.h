// The base of the seeded simulations: a clock, a queue of actions, and an unreliable network.

#ifndef LOCKSTEP_TESTS_CORE_SIMULATOR_H_
#define LOCKSTEP_TESTS_CORE_SIMULATOR_H_

#include <functional>
#include <map>
#include <random>

#include "core/cluster/member.h"

namespace lockstep::test {

// A simulation first runs with faults and checks its invariants. It then heals and must make
// progress. Its seed decides everything.
class Simulator {
 protected:
  using Action = std::function<void()>;

  explicit Simulator(uint64_t seed) : random_(seed) {}

  int Draw(int limit) { return static_cast<int>(random_() % limit); }
  absl::Duration UpTo(int milliseconds) { return absl::Milliseconds(Draw(milliseconds)); }
  // Never true once the simulation has healed.
  bool Fault(int one_in) { return has_faults_ && Draw(one_in) == 0; }
  void Heal() { has_faults_ = false; }

  void Later(absl::Duration delay, const Action& action) { due_.emplace(now_ + delay, action); }
  void RunDueActions() {
    while (!due_.empty() && due_.begin()->first <= now_) due_.extract(due_.begin()).mapped()();
  }

  // Sends a message, which is lost, late or repeated, each about once in `one_in` times.
  void Transmit(int one_in, const Action& delivery) {
    if (Fault(one_in)) return;
    do {
      Later(Fault(one_in) ? UpTo(4000) : UpTo(20), delivery);
    } while (Fault(one_in));
  }

  std::mt19937_64 random_;
  Instant now_;

 private:
  bool has_faults_ = true;
  std::multimap<Instant, Action> due_;
};

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_CORE_SIMULATOR_H_
