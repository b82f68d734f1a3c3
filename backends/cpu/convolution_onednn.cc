// Images stay channels-last. Filters are stored as in PyTorch, and each run reorders them to or
// from the blocked layout that oneDNN chooses.

#include "backends/cpu/convolution.h"
#include "backends/cpu/onednn.h"

namespace lockstep::cpu {
namespace {

constexpr dnnl::algorithm kDirect = dnnl::algorithm::convolution_direct;

struct Descriptors {
  explicit Descriptors(const Convolution& c) {
    const auto& [images, channels, rows, columns] = c.window;
    const int64_t out_channels = c.out_channels;
    const int64_t groups = c.groups;
    if (c.has_bias) bias = F32Desc({out_channels}, Tag::a);
    dnnl::memory::dims dims = {out_channels / groups, channels / groups, rows.kernel,
                               columns.kernel};
    if (groups > 1) dims.insert(dims.begin(), groups);
    input = F32Desc({images, channels, rows.input, columns.input}, Tag::nhwc);
    output = F32Desc({images, out_channels, rows.output, columns.output}, Tag::nhwc);
    stored_filters = F32Desc(dims, groups > 1 ? Tag::goihw : Tag::oihw);
    any_filters = F32Desc(dims, Tag::any);
    strides = {rows.stride, columns.stride};
    gaps = {rows.dilation - 1, columns.dilation - 1};
    pad_begin = {rows.pad_begin, columns.pad_begin};
    pad_end = {rows.pad_end, columns.pad_end};
  }

  dnnl::convolution_forward::primitive_desc Forward(const OneDnnKernel& kernel) const {
    return {kernel.engine(),
            dnnl::prop_kind::forward_training,
            kDirect,
            input,
            any_filters,
            bias,
            output,
            strides,
            gaps,
            pad_begin,
            pad_end,
            kernel.attr()};
  }

  Desc input, output, bias, stored_filters, any_filters;
  dnnl::memory::dims strides, gaps, pad_begin, pad_end;
};

void BuildConvolution(OneDnnKernel& kernel, const Descriptors& c) {
  OneDnnKernel::Arguments arguments = {{DNNL_ARG_SRC, Operand::Input(0, c.input)},
                                       {DNNL_ARG_DST, Operand::Output(0, c.output)}};
  if (!c.bias.is_zero()) arguments.emplace_back(DNNL_ARG_BIAS, Operand::Input(2, c.bias));
  const auto primitive = c.Forward(kernel);
  arguments.emplace_back(DNNL_ARG_WEIGHTS, kernel.InLayout(Operand::Input(1, c.stored_filters),
                                                           primitive.weights_desc()));
  kernel.Append(primitive, arguments);
}

void BuildInputGradient(OneDnnKernel& kernel, const Descriptors& c) {
  const dnnl::convolution_backward_data::primitive_desc primitive(
      kernel.engine(), kDirect, c.input, c.any_filters, c.output, c.strides, c.gaps, c.pad_begin,
      c.pad_end, c.Forward(kernel), kernel.attr());
  const Operand filters =
      kernel.InLayout(Operand::Input(1, c.stored_filters), primitive.weights_desc());
  kernel.Append(primitive, {{DNNL_ARG_DIFF_DST, Operand::Input(0, c.output)},
                            {DNNL_ARG_WEIGHTS, filters},
                            {DNNL_ARG_DIFF_SRC, Operand::Output(0, c.input)}});
}

void BuildFilterGradient(OneDnnKernel& kernel, const Descriptors& c) {
  const dnnl::convolution_backward_weights::primitive_desc primitive(
      kernel.engine(), kDirect, c.input, c.any_filters, c.output, c.strides, c.gaps, c.pad_begin,
      c.pad_end, c.Forward(kernel), kernel.attr());
  const Operand blocked = kernel.Temporary(primitive.diff_weights_desc());
  kernel.Append(primitive, {{DNNL_ARG_DIFF_DST, Operand::Input(0, c.output)},
                            {DNNL_ARG_SRC, Operand::Input(1, c.input)},
                            {DNNL_ARG_DIFF_WEIGHTS, blocked}});
  kernel.AppendReorder(blocked, Operand::Output(0, c.stored_filters));
}

}  // namespace

KernelOrError PrepareOneDnnConvolution(const KernelSetup& setup, const Convolution& c) {
  return PrepareOneDnnKernel(setup, [&](OneDnnKernel& kernel) {
    const Descriptors descriptors(c);
    if (c.pass == Convolution::Pass::kForward) BuildConvolution(kernel, descriptors);
    if (c.pass == Convolution::Pass::kInputGradient) BuildInputGradient(kernel, descriptors);
    if (c.pass == Convolution::Pass::kFilterGradient) BuildFilterGradient(kernel, descriptors);
  });
}

}  // namespace lockstep::cpu
