#include "core/device/buffer.h"

#include <sys/mman.h>

#include <cstdint>

#include "core/base/arithmetic.h"
#include "core/base/text.h"

namespace lockstep {

absl::StatusOr<Buffer> AllocatePages(size_t bytes) {
  if (bytes == 0) return Buffer();
  constexpr size_t kHugePage = 2 << 20;
  const bool huge = bytes >= kHugePage;
  const size_t mapped = huge ? AlignUp(bytes, kHugePage) + kHugePage : bytes;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("out of memory: cannot allocate ", FormatBytes(bytes)));
  }
  char* data = static_cast<char*>(start);
  if (huge) {
    const auto address = reinterpret_cast<uintptr_t>(start);
    data += AlignUp(address, kHugePage) - address;
    madvise(data, AlignUp(bytes, kHugePage), MADV_HUGEPAGE);
  }
  return Buffer(std::shared_ptr<char>(data, [start, mapped](char*) { munmap(start, mapped); }),
                bytes);
}

}  // namespace lockstep
