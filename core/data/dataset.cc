#include "core/data/dataset.h"

#include <limits>

namespace lockstep {

absl::Status Dataset::CheckFields() const {
  const ValueRule whole = {.dtype = DType::kI32,
                           .min = std::numeric_limits<int32_t>::min(),
                           .max = std::numeric_limits<int32_t>::max(),
                           .explanation = "this input is read as whole numbers of 32 bits"};
  for (const Field& field : fields)
    LS_TRY(field.column->Check(field.dtype == DType::kI32 ? whole : ValueRule()));
  return absl::OkStatus();
}

}  // namespace lockstep
