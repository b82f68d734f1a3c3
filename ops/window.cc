#include "ops/window.h"

#include <algorithm>

namespace lockstep {
namespace {

absl::Status SetPadding(WindowAxis& axis, const Attr& padding, size_t index) {
  if (const auto* sizes = std::get_if<Ints>(&padding)) {
    axis.pad_begin = axis.pad_end = sizes->at(index);
  } else if (std::get<std::string>(padding) == "same") {
    if (axis.stride != 1) {
      return Invalid("padding: same needs stride 1; give the padding in pixels");
    }
    const int64_t total = axis.dilation * (axis.kernel - 1);
    axis.pad_begin = total / 2;
    axis.pad_end = total - axis.pad_begin;
  }
  return absl::OkStatus();
}

absl::StatusOr<WindowAxis> MakeAxis(const Shape& input, const Attrs& attrs, size_t index) {
  WindowAxis axis = {.input = input[1 + index],
                     .kernel = attrs.GetInts("kernel_size").at(index),
                     .stride = attrs.GetInts("stride").at(index),
                     .dilation = attrs.Has("dilation") ? attrs.GetInts("dilation").at(index) : 1};
  LS_TRY(SetPadding(axis, attrs.Get("padding"), index));
  const bool rounds_up = attrs.Has("ceil_mode") && attrs.GetBool("ceil_mode");
  const int64_t span = axis.dilation * (axis.kernel - 1) + 1;
  const int64_t room =
      axis.input + axis.pad_begin + axis.pad_end - span + (rounds_up ? axis.stride - 1 : 0);
  if (room < 0) {
    return Invalid(
        "its window spans ", span, " pixels but its input is only ", input[1], "x", input[2],
        "; shrink kernel_size, add padding, or check that images are stored as [N, C, H, W]");
  }
  axis.output = room / axis.stride + 1;
  // Rounding up never adds a window that starts beyond the image.
  if (rounds_up && axis.InputAt(axis.output - 1, 0) >= axis.input) --axis.output;
  return axis;
}

}  // namespace

absl::Status CheckPair(const Attrs& attrs, std::string_view name, int64_t least) {
  const Ints& pair = attrs.GetInts(name);
  if (pair.size() == 2 && std::ranges::min(pair) >= least && std::ranges::max(pair) <= INT32_MAX)
    return absl::OkStatus();
  return Invalid(name, " is ", FormatShape(pair), ", but must be two numbers from ", least, " to ",
                 INT32_MAX);
}

absl::StatusOr<Window> MakeWindow(const Shape& input, const Attrs& attrs) {
  if (input.size() != 4) return Invalid("expected images [N, H, W, C], not ", FormatShape(input));
  for (const char* name : {"kernel_size", "stride", "dilation"}) {
    if (attrs.Has(name)) LS_TRY(CheckPair(attrs, name, 1));
  }
  if (std::holds_alternative<Ints>(attrs.Get("padding"))) LS_TRY(CheckPair(attrs, "padding", 0));
  Window window = {.images = input[0], .channels = input[3]};
  LS_TRY_ASSIGN(window.rows, MakeAxis(input, attrs, 0));
  LS_TRY_ASSIGN(window.columns, MakeAxis(input, attrs, 1));
  return window;
}

}  // namespace lockstep
