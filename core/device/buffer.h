#ifndef LOCKSTEP_CORE_DEVICE_BUFFER_H_
#define LOCKSTEP_CORE_DEVICE_BUFFER_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "core/base/status.h"

namespace lockstep {

// A share in some memory, on the host or a device. The last copy or slice to go frees it.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::shared_ptr<char> data, size_t size) : data_(std::move(data)), size_(size) {}

  char* data() const { return data_.get(); }
  size_t size() const { return size_; }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

  Buffer Slice(size_t offset, size_t size) const {
    CHECK_LE(offset + size, size_);
    return {std::shared_ptr<char>(data_, data() + offset), size};
  }

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

// Zeroed, page-aligned host memory, on huge pages where the system offers them.
absl::StatusOr<Buffer> AllocatePages(size_t bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_BUFFER_H_
