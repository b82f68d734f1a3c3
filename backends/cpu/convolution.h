// The CPU's ways to convolve. convolution.cc chooses among them.

#ifndef LOCKSTEP_BACKENDS_CPU_CONVOLUTION_H_
#define LOCKSTEP_BACKENDS_CPU_CONVOLUTION_H_

#include "backends/cpu/gemm.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/staging.h"
#include "ops/window.h"

namespace lockstep::cpu {

struct Convolution {
  enum class Pass { kForward, kInputGradient, kFilterGradient };

  int64_t pixels() const { return window.images * window.rows.output * window.columns.output; }
  int64_t taps() const { return window.rows.kernel * window.columns.kernel; }
  // A patch is the input under one window, in the order of a filter's elements.
  int64_t patch() const { return window.channels / groups * taps(); }
  Work work() const { return WorkOf({pixels(), out_channels, patch()}); }

  Pass pass;
  Window window;
  int64_t out_channels;
  int64_t groups;
  bool has_bias;
  Epilogue epilogue;  // Only PrepareTiledConvolution applies it.
};

// Uses oneDNN, which handles any convolution. The images that it reads have the type `dtype`. With
// bf16, the filters and the result have the setup's types, and the processor must have bf16
// instructions. Otherwise they are float32.
KernelOrError PrepareOneDnnConvolution(const KernelSetup& setup, const Convolution& c, DType dtype);

// These two multiply bf16 images in TileProducts, and round the filters. `groups` must be 1. The
// first is for the forward pass and the input's gradient.
KernelOrError PrepareTiledConvolution(const KernelSetup& setup, const Convolution& c);
KernelOrError PrepareTiledFilterGradient(const KernelSetup& setup, const Convolution& c);

// Each channel must be a group with one filter. The two images may be float32 or bf16, but alike.
KernelOrError PrepareDepthwiseFilterGradient(const KernelSetup& setup, const Convolution& c);

// The rest take only float32.

// Multiplies the matrix of patches by the filters, which keep their stored layout. `groups` must be
// 1.
KernelOrError PreparePatchConvolution(const KernelSetup& setup, const Convolution& c);

// Uses Winograd's algorithm, which takes 16 multiplications in place of 36. The filters must be 3 x
// 3, and `groups`, the stride and the dilation must be 1.
KernelOrError PrepareWinogradConvolution(const KernelSetup& setup, const Convolution& c);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_CONVOLUTION_H_
