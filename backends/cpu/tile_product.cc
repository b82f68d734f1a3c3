#include "backends/cpu/tile_product.h"

#include <array>

#include "backends/cpu/elementwise.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/onednn.h"
#include "backends/cpu/tile_dots.h"

namespace lockstep::cpu {
namespace {

void AppendTileProduct(OneDnnKernel& kernel, const TileShape& s) {
  using Type = dnnl::memory::data_type;
  constexpr std::array kPanelTags = {Tag::BA16a16b2a, Tag::BA16a32b2a, Tag::BA16a48b2a,
                                     Tag::BA16a64b2a};
  const Desc a({s.rows, s.depth}, Type::bf16, dnnl::memory::dims{s.a_stride, 1});
  const Desc b({s.depth, s.columns}, Type::bf16, kPanelTags[s.b_layout().panel_width() / 16 - 1]);
  const Desc bias = s.has_bias ? F32Desc({1, s.columns}, Tag::ab) : Desc();
  const Desc c({s.rows, s.columns}, s.c_is_bf16 ? Type::bf16 : Type::f32,
               dnnl::memory::dims{s.c_stride, 1});
  dnnl::primitive_attr attr = kernel.attr();
  if (s.adds) {
    dnnl::post_ops then;
    then.append_sum();
    attr.set_post_ops(then);
  }
  OneDnnKernel::Arguments arguments = {{DNNL_ARG_SRC, Operand::Input(0, a)},
                                       {DNNL_ARG_WEIGHTS, Operand::Input(1, b)},
                                       {DNNL_ARG_DST, Operand::Output(0, c)}};
  if (s.has_bias) arguments.emplace_back(DNNL_ARG_BIAS, Operand::Input(2, bias));
  kernel.Append(dnnl::matmul::primitive_desc(kernel.engine(), a, b, bias, c, attr), arguments);
}

// The scratch memory holds a panel of b, the sums for that panel, and a.
void MultiplyWidened(const TileShape& s, const BFloat16* a, const BFloat16* packed_b,
                     const float* bias, FloatPtr c, float* scratch) {
  const PackedLayout layout = s.b_layout();
  const int64_t width = layout.panel_width();
  float* const wide_b = scratch;
  float* const sums = wide_b + layout.panel_elements();
  float* const wide_a = sums + s.rows * width;
  for (int64_t row = 0; row < s.rows; ++row)
    CastFloats(a + row * s.a_stride, wide_a + row * s.depth, s.depth);
  for (int64_t first = 0; first < s.columns; first += width) {
    const int64_t columns = std::min(width, s.columns - first);
    WidenPanel(packed_b + first * layout.padded_depth(), layout, wide_b);
    MultiplyInCache({s.rows, columns, s.depth, Matrix{wide_a, s.depth}, Matrix{wide_b, width},
                     s.c_is_bf16 ? sums : c.f32() + first, s.c_is_bf16 ? width : s.c_stride, s.adds,
                     s.has_bias ? bias + first : nullptr},
                    {});
    for (int64_t row = 0; s.c_is_bf16 && row < s.rows; ++row)
      CastFloats(sums + row * width, c + (row * s.c_stride + first), columns);
  }
}

bool OneDnnMayUse(dnnl_cpu_isa_t isa) {
  const auto needed = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl_get_effective_cpu_isa()) & needed) == needed;
}

// It heeds Highway's choice of instructions, by which tests reach oneDNN's product without AMX.
bool UsesDots() {
  return HasBf16Instructions() && !OneDnnMayUse(dnnl_cpu_isa_avx512_core_amx) &&
         FloatsInVector() == kWidestVector;
}

}  // namespace

bool HasBf16Instructions() { return OneDnnMayUse(dnnl_cpu_isa_avx512_core_bf16); }

bool TileProduct::TakesAddend() { return UsesDots(); }

absl::StatusOr<TileProduct> TileProduct::Create(const TileShape& shape) {
  TileProduct product;
  product.shape_ = shape;
  product.uses_dots_ = UsesDots();
  if (product.uses_dots_ || !HasBf16Instructions()) return product;
  LS_TRY_ASSIGN(product.primitive_, OneDnnKernel::Create(/*threads=*/1, [&](OneDnnKernel& kernel) {
                  AppendTileProduct(kernel, shape);
                }));
  return product;
}

size_t TileProduct::scratch_bytes() const {
  if (uses_dots_) return 0;
  if (primitive_) return primitive_->scratch_bytes();
  const PackedLayout b = shape_.b_layout();
  return AlignUp((b.panel_elements() + shape_.rows * (b.panel_width() + b.depth)) * sizeof(float));
}

void TileProduct::Run(const BFloat16* a, const BFloat16* packed_b, FloatPtr c, void* scratch,
                      const TileExtras& extras) const {
  CHECK_EQ(c.is_bf16(), shape_.c_is_bf16);
  if (uses_dots_) return MultiplyByDots(shape_, a, packed_b, c, extras);
  CHECK(!extras.addend);
  if (!primitive_)
    return MultiplyWidened(shape_, a, packed_b, extras.bias, c, static_cast<float*>(scratch));
  const std::array<void*, 3> inputs = {const_cast<BFloat16*>(a), const_cast<BFloat16*>(packed_b),
                                       const_cast<float*>(extras.bias)};
  CHECK_OK(primitive_->Execute(inputs, std::array<void*, 1>{c.data()}, scratch));
}

}  // namespace lockstep::cpu
