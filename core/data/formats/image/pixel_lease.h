#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_PIXEL_LEASE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_PIXEL_LEASE_H_

#include <cstdint>
#include <utility>

namespace lockstep {

inline constexpr int64_t kMaxImagePixels = 250'000'000;

// The right to hold some decoded pixels. It bounds the memory of a process whose threads all meet
// huge images at once. A thread may hold only one lease at a time.
class PixelLease {
 public:
  // How many pixels the leases of this process may have in all. It is at least kMaxImagePixels.
  static int64_t Limit();

  // Waits until the other leases leave room for `pixels`.
  explicit PixelLease(int64_t pixels);
  PixelLease(PixelLease&& other) noexcept : pixels_(std::exchange(other.pixels_, 0)) {}
  ~PixelLease();

 private:
  int64_t pixels_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_PIXEL_LEASE_H_
