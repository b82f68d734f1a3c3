#ifndef LOCKSTEP_COMM_CALL_TIMES_H_
#define LOCKSTEP_COMM_CALL_TIMES_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace lockstep::comm {

// Tells the time that a group's ranks wait for each other from the time that data moves.
class CallTimes {
 public:
  // One rank's nanoseconds in a transaction.
  struct Spent {
    int64_t waiting = 0;  // Until all ranks had made the call.
    int64_t working = 0;
  };

  explicit CallTimes(int ranks) : awaited_(ranks) {}

  void Add(std::span<const Spent> by_rank);
  // Whether the average rank has spent half a second in all.
  bool is_notable() const {
    return (total_.waiting + total_.working) / std::ssize(awaited_) >= 500'000'000;
  }
  std::string Summarize(int64_t calls) const;

 private:
  Spent total_;  // Over all ranks.
  std::vector<int64_t>
      awaited_;  // How long the first rank to come has waited for each as the last.
};

}  // namespace lockstep::comm

#endif  // LOCKSTEP_COMM_CALL_TIMES_H_
