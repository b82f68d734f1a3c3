#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_VALUES_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_VALUES_H_

#include "core/data/data_record.h"
#include "core/data/formats/csv/table.h"
#include "core/files/input_files.h"

namespace lockstep {

// Reads the table by the record's columns, and gives the sink one row of float64 at a time: its
// line, a value for each feature, then any targets. A class or a category is its index. A category
// that the record lacks is -1. A missing number is NaN, if the job fills it in and `has_means` says
// that the training data's means are known or will be measured.
absl::Status WriteTableValues(const Table& table, const DataRecord& record, bool has_means,
                              Strings& notes, ByteSink write);

// The rows of float64 that WriteTableValues wrote.
struct ValueRows {
  std::shared_ptr<const Mapping> file;
  int64_t width;

  int64_t rows() const { return std::ssize(ValuesIn<double>(*file)) / width; }
  const double* Row(int64_t index) const { return &ValuesIn<double>(*file)[index * width]; }
  int64_t LineOf(int64_t index) const { return static_cast<int64_t>(*Row(index)); }
};

// Gives the sink each row's cell of the id column. NOT_FOUND if the file has none.
absl::Status WriteTableIds(const Table& table, ByteSink write);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_VALUES_H_
