#include <algorithm>

#include "backends/cpu/elementwise.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/transpose.h"

namespace lockstep::cpu {
namespace {

KernelOrError PrepareTranspose(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[0].shape[1];
  const int64_t columns = setup.inputs[0].shape[2];
  const int64_t size = rows * columns;
  return ParallelKernel(
      setup, {setup.inputs[0].shape[0], size}, [=](const KernelArgs& args, Range own) {
        for (int64_t at = own.begin * size; at < own.end * size; at += size) {
          Transpose(args.floats_in(0) + at, columns, rows, columns, args.floats_out(0) + at, rows);
        }
      });
}

KernelOrError PrepareConcat(const KernelSetup& setup) {
  Ints widths;
  for (const TensorSpec& input : setup.inputs) widths.push_back(input.shape[1]);
  const Shape& shape = setup.outputs[0].shape;
  return ParallelKernel(setup, {shape[0], shape[1]},
                        [widths, total = shape[1]](const KernelArgs& args, Range rows) {
                          FloatPtr out = args.floats_out(0) + rows.begin * total;
                          for (int64_t row = rows.begin; row < rows.end; ++row) {
                            for (size_t i = 0; i < widths.size(); ++i) {
                              CastFloats(args.floats_in(i) + row * widths[i], out, widths[i]);
                              out = out + widths[i];
                            }
                          }
                        });
}

KernelOrError PrepareSlice(const KernelSetup& setup) {
  const int64_t begin = setup.attrs.GetInt("begin");
  const int64_t total = setup.inputs[0].shape[1];
  const int64_t width = setup.outputs[0].shape[1];
  return ParallelKernel(setup, {setup.inputs[0].shape[0], width},
                        [=](const KernelArgs& args, Range rows) {
                          for (int64_t row = rows.begin; row < rows.end; ++row) {
                            CastFloats(args.floats_in(0) + row * total + begin,
                                       args.floats_out(0) + row * width, width);
                          }
                        });
}

// The loader runs this beside the step, so it is one item and leaves the step's threads alone.
KernelOrError PrepareLookUpLevels(const KernelSetup& setup) {
  return ParallelKernel(setup, {1}, [shape = setup.inputs[0].shape](const KernelArgs& args, Range) {
    const auto* levels = args.in<uint8_t>(0);
    float* values = args.out(0);
    for (int64_t run = 0; run < shape[0] * shape[1]; ++run, levels += shape[2]) {
      const float* table = args.in(1) + run % shape[1] * (UINT8_MAX + 1);
      values = std::transform(levels, levels + shape[2], values,
                              [&](uint8_t level) { return table[level]; });
    }
  });
}

}  // namespace

void RegisterLayout(Registry& registry) {
  AddKernel(registry, "transpose", PrepareTranspose, KernelTypes::kMixed);
  AddKernel(registry, "concat_columns", PrepareConcat, KernelTypes::kMixed);
  AddKernel(registry, "slice_columns", PrepareSlice, KernelTypes::kMixed);
  AddKernel(registry, "look_up_levels", PrepareLookUpLevels);
}

}  // namespace lockstep::cpu
