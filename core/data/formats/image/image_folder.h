#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_FOLDER_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_FOLDER_H_

#include "core/data/formats/format.h"

namespace lockstep {

absl::StatusOr<Dataset> OpenImageFolder(const FormatContext& context);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_FOLDER_H_
