#ifndef LOCKSTEP_CORE_DATA_FORMATS_FILE_ELEMENTS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_FILE_ELEMENTS_H_

#include <span>

#include "core/base/arithmetic.h"
#include "core/files/input_file.h"
#include "core/tensor/convert.h"

namespace lockstep {

// Numbers of one type that lie end to end in a file.
struct FileElements {
  InputFile file;
  size_t offset;  // Of the first, in bytes.
  DType dtype;
  bool big_endian = false;

  absl::Status ReadBytes(Range elements, ByteSink use) const {
    return file.Read(offset + elements.begin * SizeOf(dtype), elements.size() * SizeOf(dtype), use);
  }

  // As ReadElements.
  template <typename T>
  absl::Status Read(int64_t first, std::span<T> out) const {
    const size_t size = SizeOf(dtype);
    return file.Read(offset + first * size, out.size() * size, [&](std::string_view bytes) {
      const size_t count = bytes.size() / size;
      ReadElements({{dtype}, std::span(bytes).data(), big_endian}, 0, out.first(count));
      out = out.subspan(count);
      return absl::OkStatus();
    });
  }
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_FILE_ELEMENTS_H_
