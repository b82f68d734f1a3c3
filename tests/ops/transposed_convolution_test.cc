#include "ops/convolution.h"
#include "tests/ops/product_check.h"

namespace lockstep::test {
namespace {

struct TransposedCase {
  Shape x;  // [N, H, W, C]
  int64_t out_channels;
  Ints kernel;
  Ints stride = {1, 1};
  Ints padding = {0, 0};
  Ints output_padding = {0, 0};
  Ints dilation = {1, 1};
  int64_t groups = 1;

  Attrs attrs() const {
    return {{"kernel_size", kernel}, {"stride", stride},
            {"padding", padding},    {"output_padding", output_padding},
            {"dilation", dilation},  {"groups", groups}};
  }

  // Each input pixel adds its multiple of the filters to the result.
  Array operator()(reference::Operands in) const {
    const auto size = [&](size_t i) {
      return (x[1 + i] - 1) * stride[i] - 2 * padding[i] + dilation[i] * (kernel[i] - 1) +
             output_padding[i] + 1;
    };
    const int64_t height = size(0), width = size(1);
    const int64_t group_outputs = out_channels / groups, taps = kernel[0] * kernel[1];
    Array y = Array::Filled({x[0], height, width, out_channels}, 0);
    for (int64_t at = 0; at < NumElements(x); ++at) {
      const int64_t channel = at % x[3], pixel = at / x[3];
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t row =
            pixel / x[2] % x[1] * stride[0] + tap / kernel[1] * dilation[0] - padding[0];
        const int64_t column =
            pixel % x[2] * stride[1] + tap % kernel[1] * dilation[1] - padding[1];
        if (row < 0 || row >= height || column < 0 || column >= width) continue;
        double* const sums =
            &y.at({pixel / x[2] / x[1], row, column, channel / (x[3] / groups) * group_outputs});
        for (int64_t o = 0; o < group_outputs; ++o)
          sums[o] += in[0].values[at] * in[1].values[(channel * group_outputs + o) * taps + tap];
      }
    }
    return y;
  }

  ProductCase With(const Attrs& settings) const {
    return {{x, {x[3], out_channels / groups, kernel[0], kernel[1]}},
            [=](Graph& graph, const std::vector<ValueId>& in) {
              return ApplyTransposedConvolution(graph, in[0], in[1], settings);
            },
            *this,
            /*operand_scale=*/0.5};
  }
};

void CheckTransposed(const std::vector<TransposedCase>& cases) {
  for (const TransposedCase& c : cases) {
    SCOPED_TRACE(absl::StrCat(FormatShape(c.x), " with a kernel of ", FormatShape(c.kernel)));
    CheckProduct(c.With(c.attrs()));
  }
}

// The CPU has one method for many pixels, and one for few.
TEST(OneDnnTransposedConvolution, UpsamplesAsInAUNet) {
  for (const Shape& x : {Shape{2, 7, 6, 32}, Shape{1, 2, 3, 19}}) {
    CheckTransposed({{x, 16, {2, 2}, {2, 2}},
                     {x, 5, {4, 4}, {2, 2}, {1, 1}},
                     {x, 16, {3, 3}, {2, 2}, {1, 1}, /*output_padding=*/{1, 1}},
                     {x, 16, {3, 3}, {1, 1}, {1, 1}}});
  }
}

TEST(OneDnnTransposedConvolution, TakesGroupsOneRowAndPatches) {
  CheckTransposed({{{2, 4, 5, 6}, 6, {3, 3}, {2, 2}, {1, 1}, {1, 0}, {1, 1}, /*groups=*/6},
                   {{2, 3, 4, 6}, 4, {2, 3}, {3, 1}, {0, 1}, {2, 0}, {1, 2}, /*groups=*/2},
                   {{3, 1, 17, 8}, 5, {1, 5}, {1, 3}, {0, 2}, {0, 2}},
                   {{2, 2, 2, 24}, 3, {16, 16}, {16, 16}}});
}

// The filters' gradient is that of a depthwise convolution. In the last case, some taps meet only
// padding.
TEST(OneDnnTransposedConvolution, TakesDepthwiseFiltersOfEverySize) {
  CheckTransposed({{{2, 6, 5, 101}, 101, {7, 7}, {1, 1}, {3, 3}, {0, 0}, {1, 1}, /*groups=*/101},
                   {{2, 3, 4, 64}, 64, {4, 3}, {2, 3}, {1, 0}, {1, 2}, {1, 2}, /*groups=*/64},
                   {{3, 1, 40, 9}, 9, {1, 15}, {1, 1}, {0, 7}, {0, 0}, {1, 1}, /*groups=*/9},
                   {{2, 2, 2, 3}, 3, {5, 5}, {1, 1}, {2, 2}, {0, 0}, {1, 1}, /*groups=*/3}});
}

TEST(OneDnnTransposedConvolution, TakesGapsAndWidePadding) {
  CheckTransposed({{{2, 3, 4, 3}, 4, {1, 2}, {3, 4}, {0, 0}, {2, 3}},
                   {{1, 2, 2, 20}, 4, {1, 2}, {3, 4}, {0, 0}, {2, 3}},
                   {{2, 7, 8, 16}, 16, {3, 3}, {1, 1}, {3, 2}},
                   {{1, 3, 3, 5}, 2, {2, 2}, {4, 4}, {4, 3}}});
}

TEST(OneDnnTransposedConvolution, OutputPaddingMayReachTheStrideBelowTheDilation) {
  CheckTransposed({{{2, 4, 3, 3}, 4, {2, 3}, {1, 2}, {0, 1}, {2, 3}, /*dilation=*/{3, 4}},
                   {{2, 2, 3, 4}, 2, {3, 2}, {2, 1}, {2, 0}, {0, 1}, {1, 2}, /*groups=*/2}});
}

TEST(TransposedConvolution, RefusesWhatDoesNotFit) {
  const TransposedCase valid = {{2, 3, 3, 4}, 6, {2, 2}, {2, 2}};
  EXPECT_OK(InferProduct(valid.With(valid.attrs())));
  const auto with = [&](const char* name, const Attr& value) {
    return InferProduct(valid.With(valid.attrs().With(name, value)));
  };
  EXPECT_TRUE(FailsWith(with("output_padding", Ints{0, 2}), {"smaller than either"}));
  EXPECT_TRUE(FailsWith(with("padding", Ints{3, 0}), {"leaves nothing"}));
  EXPECT_TRUE(FailsWith(with("kernel_size", Ints{2, 3}), {"expected inputs"}));
  EXPECT_TRUE(FailsWith(with("stride", Ints{INT32_MAX, INT32_MAX}), {"too many elements"}));
  for (const int64_t groups : {int64_t{-1}, int64_t{0}, int64_t{3}, INT64_MAX})
    EXPECT_TRUE(FailsWith(with("groups", groups), {"groups"}));
  for (const char* name : {"kernel_size", "stride", "padding", "output_padding", "dilation"}) {
    for (const Ints& pair : {Ints{}, Ints{1}, Ints{1, -1}, Ints{INT64_MAX, 1}})
      EXPECT_TRUE(FailsWith(with(name, pair), {name, "two numbers"}));
  }
  ProductCase c = valid.With(valid.attrs());
  for (const std::vector<Shape>& operands :
       std::vector<std::vector<Shape>>{{{2, 3, 4}, {4, 6, 2, 2}},
                                       {{2, 3, 3, 4}, {4}},
                                       {{2, 3, 3, 5}, {4, 6, 2, 2}},
                                       {{2, 0, 3, 4}, {4, 6, 2, 2}},
                                       {{2, 3, 3, 4}, {4, 0, 2, 2}}}) {
    c.operands = operands;
    EXPECT_TRUE(absl::IsInvalidArgument(InferProduct(c))) << testing::PrintToString(operands);
  }
}

}  // namespace
}  // namespace lockstep::test
