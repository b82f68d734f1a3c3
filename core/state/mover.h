#ifndef LOCKSTEP_CORE_STATE_MOVER_H_
#define LOCKSTEP_CORE_STATE_MOVER_H_

#include <deque>
#include <map>
#include <vector>

#include "core/collective/rank_context.h"

namespace lockstep {

// Copies many ranges of bytes between ranks at once, through buffers of a fixed size, so that a
// collective that fails spoils nothing. It takes checksums where the bytes come from and where they
// end up, which thus also cover the copies to and from those buffers.
class Mover {
 public:
  static constexpr size_t kBoxBytes = 32 << 20;  // The size of each of its two buffers.

  // Targets are in device memory, and this rank's sources may be in host memory. All other work on
  // them must be on `stream`. `most_bytes` only keeps the buffers small for a small state.
  static absl::StatusOr<Mover> Create(const RankContext& rank, Stream& stream,
                                      bool sources_are_on_host, size_t most_bytes);

  // All ranks plan all moves, in one order. `source` counts only on rank `from`, and `target` only
  // on rank `to`. A source on the device must stay as it is until Balance.
  void Plan(int from, const char* source, int to, char* target, size_t bytes);
  // A collective call, which makes the moves that are planned.
  absl::Status Flush();

  // Reads the sources and the targets. The ranks' balances add up to 0 if all has arrived right.
  absl::StatusOr<uint64_t> Balance();

 private:
  // This rank's end of a move.
  struct End {
    char* data;
    size_t bytes;
    uint64_t move;  // Its number among all the moves.
    bool is_source;
  };
  using Queue = std::deque<std::span<char>>;

  Mover(Communicator& communicator, Device& device, Stream& stream)
      : communicator_(communicator),
        device_(device),
        stream_(stream),
        outgoing_(communicator.size()),
        incoming_(communicator.size()) {}
  // Takes at most one round's bytes from the front of each peer's queue, and gives their numbers.
  // `parts` gets those bytes' places, in order.
  std::vector<size_t> TakeRound(std::vector<Queue>& queues,
                                std::vector<std::span<char>>& parts) const;

  Communicator& communicator_;
  Device& device_;
  Stream& stream_;
  bool sources_are_on_host_ = false;
  size_t round_bytes_ = 0;  // Between any two ranks.
  Buffer outbox_;
  Buffer inbox_;
  std::vector<Queue> outgoing_;  // These two are indexed by peer.
  std::vector<Queue> incoming_;
  std::map<std::pair<int, int>, size_t> planned_;  // The bytes between each pair of all ranks.
  std::vector<End> on_device_;
  uint64_t moves_ = 0;
  uint64_t balance_ = 0;  // Of the sources in host memory.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_MOVER_H_
