#ifndef LOCKSTEP_CORE_DATA_FORMATS_ARRAY_COLUMN_H_
#define LOCKSTEP_CORE_DATA_FORMATS_ARRAY_COLUMN_H_

#include <memory>
#include <string>

#include "core/data/dataset.h"
#include "core/data/formats/array_formats.h"

namespace lockstep {

// A column that reads `array`, which is not empty, straight from its mapped `file`.
std::unique_ptr<Column> MakeArrayColumn(std::string path, std::shared_ptr<const Mapping> file,
                                        StoredArray array);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_ARRAY_COLUMN_H_
