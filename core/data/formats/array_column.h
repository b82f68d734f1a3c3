#ifndef LOCKSTEP_CORE_DATA_FORMATS_ARRAY_COLUMN_H_
#define LOCKSTEP_CORE_DATA_FORMATS_ARRAY_COLUMN_H_

#include <memory>
#include <string>

#include "core/data/dataset.h"
#include "core/data/formats/file_elements.h"

namespace lockstep {

// A column that reads an array, which is not empty, straight from its file. A `column_major` array
// has each sample scattered over the file, so samples are read from a copy that `files` derives.
absl::StatusOr<std::shared_ptr<const Column>> OpenArrayColumn(const std::string& path, Shape shape,
                                                              FileElements stored,
                                                              bool column_major, InputFiles& files);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_ARRAY_COLUMN_H_
