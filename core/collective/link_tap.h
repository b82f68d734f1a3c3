// Breaks links between ranks on purpose, for drills and simulated devices.

#ifndef LOCKSTEP_CORE_COLLECTIVE_LINK_TAP_H_
#define LOCKSTEP_CORE_COLLECTIVE_LINK_TAP_H_

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/device/device.h"

namespace lockstep {

// Intercepts the data that arrives at one rank, underneath all checks. A communicator calls it from
// one thread at a time.
class LinkTap {
 public:
  virtual ~LinkTap() = default;

  // Returns whether data from that rank must currently go through Deliver.
  virtual bool Taps(int from) const = 0;
  // Replaces the memcpy from `source` to `target`, and may corrupt the data.
  virtual void Deliver(int from, const char* source, char* target, size_t bytes) = 0;
};

// Passes bytes that have already arrived in host memory through `tap`, which may be null. This is
// for links that a tap cannot intercept, such as sockets.
inline void TapArrival(LinkTap* tap, int from, char* data, size_t bytes) {
  if (tap == nullptr || !tap->Taps(from)) return;
  const std::vector<char> sent(data, data + bytes);
  std::fill_n(data, bytes, '\x55');  // This is what remains if the tap drops the data.
  tap->Deliver(from, sent.data(), data, bytes);
}

// Passes data that has already arrived in device memory through a tap. This is for links inside a
// vendor's library. With a null tap it does nothing.
class DeviceTap {
 public:
  explicit DeviceTap(LinkTap* tap) : tap_(tap) {}

  // Call this before a collective, for each range that will receive data from a peer.
  absl::Status Expect(Stream& stream, int from, void* target, size_t bytes);
  // Call this after the collective has succeeded.
  absl::Status Deliver(Stream& stream);

 private:
  struct Arrival {
    int from;
    void* target;
    std::vector<char> contents;  // What the target held before the collective.
  };

  LinkTap* tap_;
  std::vector<Arrival> expected_;
};

// Corrupts transfers for a tap, in one of the ways in which a real link fails without an error.
class LinkFault {
 public:
  enum class Kind {
    kZero,   // Delivers zeros.
    kStale,  // Delivers the data of the previous transfer of that size.
    kDrop,   // Leaves the target as it was.
    kFlip,   // Flips one bit, `bit`, of one 32-bit word of each transfer.
  };

  // `name` is "zero", "stale", "drop" or "flip".
  static std::optional<Kind> KindNamed(std::string_view name);

  // kFlip takes the word number `at`, modulo the transfer's words, or else the one in the middle.
  explicit LinkFault(Kind kind, int bit = 30, std::optional<size_t> at = std::nullopt)
      : kind_(kind), bit_(bit), at_(at) {}

  // Returns whether what arrived differs from what was sent.
  bool Deliver(const char* source, char* target, size_t bytes);
  // Records a transfer that is not corrupted, so that kStale can deliver it again later.
  void Remember(const char* source, size_t bytes);

 private:
  Kind kind_;
  int bit_;
  std::optional<size_t> at_;
  std::map<size_t, std::vector<char>> earlier_;  // The latest transfer of each size.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_LINK_TAP_H_
