// The geometry of a window that slides over images, for convolution and pooling.

#ifndef LOCKSTEP_OPS_WINDOW_H_
#define LOCKSTEP_OPS_WINDOW_H_

#include "core/train/layer.h"

namespace lockstep {

struct WindowAxis {
  int64_t input;
  int64_t output;
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t pad_begin;
  int64_t pad_end;

  // Where tap `k` of output `o` falls. Outside [0, input) it is padding.
  constexpr int64_t InputAt(int64_t o, int64_t k) const {
    return o * stride + k * dilation - pad_begin;
  }
};

struct Window {
  int64_t images;
  int64_t channels;
  WindowAxis rows;
  WindowAxis columns;

  Shape InputShape() const { return {images, rows.input, columns.input, channels}; }
  Shape OutputShape(int64_t depth) const { return {images, rows.output, columns.output, depth}; }
};

// `input` is [N, H, W, C]. `attrs` has PyTorch's kernel_size, stride and padding, and perhaps
// dilation and ceil_mode.
absl::StatusOr<Window> MakeWindow(const Shape& input, const Attrs& attrs);

// The layer's input as [N, H, W, C].
absl::StatusOr<ValueId> ImageInput(const LayerContext& layer);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_WINDOW_H_
