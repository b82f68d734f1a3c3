// What opens each format, and what those have in common.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_
#define LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_

#include "core/data/data_record.h"
#include "core/data/dataset.h"

namespace lockstep {

struct FormatContext {
  const DataSpec& spec;
  const DataSource& source;
  // Tells this source, read in this way, from any other; see InputFiles::Derive.
  std::string recipe;
  // If the source teaches, its classes and columns go into the record. Otherwise it is read by
  // them.
  bool teaches;
  DataRecord& record;
  InputFiles& files;
  Strings& notes;
};

// The values are as stored. A source without targets gives none.
absl::StatusOr<Dataset> OpenArrays(const FormatContext& context);
absl::StatusOr<Dataset> OpenCsv(const FormatContext& context);
absl::StatusOr<Dataset> OpenImageFolder(const FormatContext& context);
absl::StatusOr<Dataset> OpenTokens(const FormatContext& context);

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

// For Column::Read: calls `write` with `out` as a pointer to its type.
template <typename Write>
void WithType(DType dtype, void* out, const Write& write) {
  if (dtype == DType::kF32) {
    write(static_cast<float*>(out));
  } else if (dtype == DType::kF64) {
    write(static_cast<double*>(out));
  } else {
    write(static_cast<int32_t*>(out));
  }
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_
