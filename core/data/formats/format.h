// What opens each format.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_
#define LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_

#include "core/data/data_record.h"
#include "core/data/dataset.h"

namespace lockstep {

struct FormatContext {
  const DataSpec& spec;
  const DataSource& source;
  // Tells this source, read in this way, from any other; see InputFiles::Derive.
  std::string cache_key;
  // If so, the source's classes and columns go into the record. Otherwise it is read by them.
  bool fits_schema;
  DataRecord& record;
  InputFiles& files;
  Strings& notes;
};

// Each format has a function such as these. The values are as stored, and a source without targets
// gives none.
absl::StatusOr<Dataset> OpenArrays(const FormatContext& context);
absl::StatusOr<Dataset> OpenTokens(const FormatContext& context);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_FORMAT_H_
