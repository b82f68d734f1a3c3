// Gives the class folders their numbers. A name means the same in either of its Unicode forms.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CLASSES_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CLASSES_H_

#include <map>
#include <string>

#include "core/data/formats/format.h"

namespace lockstep {

using ClassNumbers = std::map<std::string, int64_t, std::less<>>;  // By a folder's own name.

// To fit the schema, it takes the order of the job's `classes`, else that of the published model's
// labels if they are the folders' names, else the sorted order.
absl::StatusOr<ClassNumbers> NumberClasses(const FormatContext& context);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CLASSES_H_
