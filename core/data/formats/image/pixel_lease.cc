#include "core/data/formats/image/pixel_lease.h"

#include <algorithm>
#include <atomic>

#include "core/base/resources.h"

namespace lockstep {
namespace {

std::atomic<int64_t> leased_pixels = 0;

}  // namespace

int64_t PixelLease::Limit() {
  constexpr int64_t kPixelsPerCore = 16'000'000;  // Every core can decode a phone's photograph.
  return std::max(kMaxImagePixels, kPixelsPerCore * ShareOfCores());
}

PixelLease::PixelLease(int64_t pixels) : pixels_(pixels) {
  while (true) {
    int64_t leased = leased_pixels;
    if (leased + pixels > Limit()) {
      leased_pixels.wait(leased);
    } else if (leased_pixels.compare_exchange_weak(leased, leased + pixels)) {
      return;
    }
  }
}

PixelLease::~PixelLease() {
  if (pixels_ == 0) return;
  leased_pixels -= pixels_;
  leased_pixels.notify_all();
}

}  // namespace lockstep
