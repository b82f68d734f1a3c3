// The geometry of a window that slides over images, for convolution and pooling.

#ifndef LOCKSTEP_OPS_WINDOW_GEOMETRY_H_
#define LOCKSTEP_OPS_WINDOW_GEOMETRY_H_

#include <cstdint>

namespace lockstep {

struct WindowAxis {
  int64_t input;
  int64_t output;
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t pad_begin;
  int64_t pad_end;

  // Returns the input position under tap `k` of output `o`. Outside [0, input) it is padding.
  constexpr int64_t InputAt(int64_t o, int64_t k) const {
    return o * stride + k * dilation - pad_begin;
  }
  // Returns the output whose tap `k` falls on input `i`, or -1 if there is none.
  constexpr int64_t OutputAt(int64_t i, int64_t k) const {
    const int64_t start = i + pad_begin - k * dilation;
    return start >= 0 && start % stride == 0 && start / stride < output ? start / stride : -1;
  }
};

struct Window {
  int64_t images;
  int64_t channels;
  WindowAxis rows;
  WindowAxis columns;
};

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_WINDOW_GEOMETRY_H_
