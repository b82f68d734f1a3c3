// Memory that remembers its last use, so that nobody writes a cross-stream wait by hand.

#ifndef LOCKSTEP_CORE_DEVICE_REGION_H_
#define LOCKSTEP_CORE_DEVICE_REGION_H_

#include <memory>

#include "core/device/device.h"

namespace lockstep {

// All work on a region is bracketed by BeginUse and EndUse, and therefore runs in the order in
// which it was queued, on whichever streams. One thread at a time may use a region.
class Region {
 public:
  static absl::StatusOr<Region> Over(Device& device, Buffer buffer);
  static absl::StatusOr<Region> OnDevice(Device& device, size_t bytes);
  static absl::StatusOr<Region> Pinned(Device& device, size_t bytes);

  Region() = default;

  const Buffer& buffer() const { return buffer_; }
  char* data() const { return buffer_.data(); }
  size_t size() const { return buffer_.size(); }

  absl::Status BeginUse(Stream& stream);
  absl::Status EndUse(Stream& stream);

  // Blocks until no queued work uses the region. The host, or a communicator, may then touch it.
  absl::Status AwaitIdle();

 private:
  Buffer buffer_;
  std::unique_ptr<Event> last_use_;
  const Stream* last_stream_ = nullptr;  // Null while idle.
};

// Copy and Zero queue their work and return at once.
absl::Status Copy(Stream& stream, Region& target, Region& source, size_t bytes);
absl::Status Zero(Stream& stream, Region& target);

// Upload and Download copy a whole region from or to ordinary host memory, and wait for the copy.
absl::Status Upload(Stream& stream, Region& target, const void* source);
absl::Status Download(Stream& stream, void* target, Region& source);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_REGION_H_
