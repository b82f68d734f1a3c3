#include <algorithm>

#include "backends/cpu/onednn.h"

namespace lockstep::cpu {
namespace {

void BuildTranspose(OneDnnKernel& kernel, const KernelSetup& setup) {
  const Shape& shape = setup.inputs[0].shape;
  kernel.AppendReorder(Operand::Input(0, F32Desc(shape, Tag::abc)),
                       Operand::Output(0, F32Desc(shape, Tag::acb)));
}

KernelOrError PrepareConcat(const KernelSetup& setup) {
  Ints widths;
  for (const TensorSpec& input : setup.inputs) widths.push_back(input.shape[1]);
  const Shape& shape = setup.outputs[0].shape;
  return ParallelKernel(setup, {shape[0], shape[1]},
                        [widths, total = shape[1]](const KernelArgs& args, Range rows) {
                          float* out = args.out(0) + rows.begin * total;
                          for (int64_t row = rows.begin; row < rows.end; ++row) {
                            for (size_t i = 0; i < widths.size(); ++i) {
                              out = std::copy_n(args.in(i) + row * widths[i], widths[i], out);
                            }
                          }
                        });
}

KernelOrError PrepareSlice(const KernelSetup& setup) {
  const int64_t begin = setup.attrs.GetInt("begin");
  const int64_t total = setup.inputs[0].shape[1];
  const int64_t width = setup.outputs[0].shape[1];
  return ParallelKernel(
      setup, {setup.inputs[0].shape[0], width}, [=](const KernelArgs& args, Range rows) {
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          std::copy_n(args.in(0) + row * total + begin, width, args.out(0) + row * width);
        }
      });
}

}  // namespace

void RegisterLayout(Registry& registry) {
  AddOneDnnKernel(registry, "transpose", BuildTranspose);
  AddKernel(registry, "concat_columns", PrepareConcat);
  AddKernel(registry, "slice_columns", PrepareSlice);
}

}  // namespace lockstep::cpu
