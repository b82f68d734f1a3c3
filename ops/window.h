#ifndef LOCKSTEP_OPS_WINDOW_H_
#define LOCKSTEP_OPS_WINDOW_H_

#include "core/base/attrs.h"
#include "core/base/status.h"
#include "core/tensor/tensor_spec.h"
#include "ops/window_geometry.h"

namespace lockstep {

// Checks that the attribute `name` has two numbers of at least `least`, which fit in 32 bits.
absl::Status CheckPair(const Attrs& attrs, std::string_view name, int64_t least);

// `input` is [N, H, W, C]. `attrs` has PyTorch's kernel_size, stride and padding, and perhaps
// dilation and ceil_mode.
absl::StatusOr<Window> MakeWindow(const Shape& input, const Attrs& attrs);

inline Shape InputShape(const Window& w) {
  return {w.images, w.rows.input, w.columns.input, w.channels};
}
inline Shape OutputShape(const Window& w, int64_t depth) {
  return {w.images, w.rows.output, w.columns.output, depth};
}

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_WINDOW_H_
