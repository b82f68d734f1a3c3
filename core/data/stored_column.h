// Helpers for implementing a Column.

#ifndef LOCKSTEP_CORE_DATA_STORED_COLUMN_H_
#define LOCKSTEP_CORE_DATA_STORED_COLUMN_H_

#include "core/data/dataset.h"

namespace lockstep {

// A column that knows its own source and shape.
class StoredColumn : public Column {
 public:
  StoredColumn(std::string source, Shape shape)
      : source_(std::move(source)), shape_(std::move(shape)) {}

  const std::string& source() const override { return source_; }
  const Shape& shape() const override { return shape_; }

 private:
  std::string source_;
  Shape shape_;
};

// For Column::Read: calls `write` with `out` as a pointer to its type, and returns its result.
template <typename Write>
auto WithType(DType dtype, void* out, const Write& write) {
  if (dtype == DType::kF32) return write(static_cast<float*>(out));
  if (dtype == DType::kF64) return write(static_cast<double*>(out));
  return write(static_cast<int32_t*>(out));
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_STORED_COLUMN_H_
