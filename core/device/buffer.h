#ifndef LOCKSTEP_CORE_DEVICE_BUFFER_H_
#define LOCKSTEP_CORE_DEVICE_BUFFER_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "core/base/status.h"

namespace lockstep {

// A reference-counted range of host or device memory. The memory is freed with its last copy or
// slice.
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

// Allocates zeroed, page-aligned host memory, on huge pages where the system allows that.
absl::StatusOr<Buffer> AllocatePages(size_t bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_BUFFER_H_
