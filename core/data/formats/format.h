// The interface by which a source of any format is opened.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_
#define LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_

#include "core/data/data_record.h"
#include "core/data/dataset.h"

namespace lockstep {

struct FormatContext {
  const DataSpec& spec;
  const DataSource& source;
  // Identifies this source and the way in which it is read; see InputFiles::Derive.
  std::string cache_key;
  // Whether the schema (the classes and columns in `record`) is to be learned from this source, as
  // by scikit-learn's fit. Otherwise the source is read by the schema that `record` already has.
  bool fits_schema;
  DataRecord& record;
  InputFiles& files;
  Strings& notes;
};

// Each format has a function such as these. It gives the values as they are stored, and leaves
// `targets` null for a source that has or names none.
absl::StatusOr<Dataset> OpenArrays(const FormatContext& context);
absl::StatusOr<Dataset> OpenTokens(const FormatContext& context);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_
