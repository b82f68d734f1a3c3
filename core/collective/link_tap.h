#ifndef LOCKSTEP_CORE_COLLECTIVE_LINK_TAP_H_
#define LOCKSTEP_CORE_COLLECTIVE_LINK_TAP_H_

#include <cstddef>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

// Stands for the links that lead into one rank, underneath all checks, so that drills and simulated
// devices can break them. A communicator calls it from one thread at a time.
class LinkTap {
 public:
  virtual ~LinkTap() = default;

  // Whether data from that rank has to go through Deliver just now.
  virtual bool Taps(int from) const = 0;
  // In place of a memcpy.
  virtual void Deliver(int from, const char* source, char* target, size_t bytes) = 0;
};

// The bad_link fault for a transfer that its own checksum has caught.
absl::Status ChecksumMismatch(int from, int to);

// The ways in which a link fails while every call reports success.
class LinkFault {
 public:
  enum class Kind {
    kZero,
    kStale,  // It delivers what it was given in the previous transfer of that size.
    kDrop,   // It leaves the target as it was.
    kFlip,   // It flips one bit, `bit`, of the 32-bit word in the middle of each transfer.
  };

  // "zero", "stale", "drop" or "flip".
  static std::optional<Kind> KindNamed(std::string_view name);

  explicit LinkFault(Kind kind, int bit = 30) : kind_(kind), bit_(bit) {}

  // Gives whether what arrived differs from what was sent.
  bool Deliver(const char* source, char* target, size_t bytes);
  // For a transfer that is sound, but may come again stale.
  void Remember(const char* source, size_t bytes);

 private:
  Kind kind_;
  int bit_;
  std::map<size_t, std::vector<char>> earlier_;  // By size.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_LINK_TAP_H_
