// Arrays of images whose values are not stored as the model takes them.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_ARRAY_PIXELS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_ARRAY_PIXELS_H_

#include <memory>

#include "core/data/data_record.h"
#include "core/model/column.h"

namespace lockstep {

// Shows `stored`, which has four axes, as [N, C, H, W]. If the record scales arrays, the pixels run
// from 0 to 1 and grey stands for each colour, as in an image file.
std::shared_ptr<const Column> ViewAsPixels(std::shared_ptr<const Column> stored, DType dtype,
                                           bool is_channels_last, const DataRecord& record);

// Refuses inputs for a convolution that look like [N, H, W, C], unless `settings` say which they
// are.
absl::Status CheckChannelAxis(const Column& inputs, const Attrs& settings);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_ARRAY_PIXELS_H_
