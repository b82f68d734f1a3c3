// The depth is cut into *layers*, the columns into *bands* and the rows into *strips*. One layer of
// one band of b is packed so that it stays in the level 2 cache, while a *group* of strips of a is
// multiplied by it. Packing is also where float32 weights are rounded, so they have no bf16 copy.

#include "backends/cpu/gemm_bf16.h"

#include "backends/cpu/gemm.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kPackedElements = 256 << 10;
constexpr int64_t kDeepestLayer = 1536;
constexpr int64_t kWidestBand = 1024;
constexpr int64_t kStripRows = 96;  // AMX works on 32 rows at a time, and AVX-512 on 6.
constexpr int64_t kMostGroupRows = 2048;

UpcomingRows RowsOf(StoredMatrix b, Range layer, Range band) {
  if (band.size() == 0) return {};
  const int64_t size = b.data.is_bf16() ? sizeof(BFloat16) : sizeof(float);
  return {static_cast<const char*>(b.From(layer.begin, band.begin).data.data()), b.stride * size,
          (b.is_transposed ? layer : band).size() * size, (b.is_transposed ? band : layer).size()};
}

UpcomingRows ShareOf(const UpcomingRows& rows, int64_t parts, int64_t part) {
  const Range own = EvenShare(rows.count, parts, part);
  return {rows.first + own.begin * rows.stride, rows.stride, rows.bytes, own.size()};
}

}  // namespace

Bf16Gemm::Bf16Gemm(const Setup& setup)
    : setup_(setup), packs_a_(setup.a.is_transposed || !setup.a_is_bf16) {
  layers_ = Cuts::Of(setup.depth, kDeepestLayer, PackedLayout::kDepthStep);
  strips_ = Cuts::Of(setup.rows, kStripRows, kStripRows);
  // With few strips, narrow bands give the threads enough tiles to share.
  const int64_t widest =
      std::min({kWidestBand, kPackedElements / layers_.size, strips_.count() * kWidestBand / 4});
  bands_ = Cuts::Of(setup.columns, widest, PackedLayout::kWidestPanel);
  adds_in_tile_ = layers_.count() == 1 && TileProduct::TakesAddend() &&
                  setup.then.run == ElementwiseLoops().at("add").run;
  sums_in_c_ =
      adds_in_tile_ || (setup.then.run == nullptr && (!setup.c_is_bf16 || layers_.count() == 1));
  strips_in_group_ = std::min(strips_.count(), kMostGroupRows / kStripRows);

  packed_a_stride_ = LeftStride(layers_.size);
  sums_stride_ = PadToVectors(bands_.size) + kWidestVector;
  const int64_t summed_strips = layers_.count() > 1 ? strips_in_group_ : 1;
  packed_b_ = {PackedLayout{layers_.size, bands_.size}.elements(), products_at_};
  packed_a_ = {packs_a_ ? strips_.size * packed_a_stride_ : 0, products_at_};
  sums_ = {sums_in_c_ ? 0 : summed_strips * strips_.size * sums_stride_, products_at_};
}

absl::StatusOr<Bf16Gemm> Bf16Gemm::Create(const Setup& setup, int64_t threads) {
  Bf16Gemm gemm(setup);
  gemm.team_ = std::min(threads, gemm.bands_.count() * gemm.strips_.count());
  LS_TRY_ASSIGN(gemm.products_, TileProducts::Create(gemm.ListShapes(), gemm.team_));
  return gemm;
}

TileShape Bf16Gemm::ShapeOf(Range strip, Range band, Range layer) const {
  return {.rows = strip.size(),
          .columns = band.size(),
          .depth = layer.size(),
          .a_stride = packs_a_ ? packed_a_stride_ : setup_.a.stride,
          .c_stride = sums_in_c_ ? setup_.columns : sums_stride_,
          .adds = layer.begin > 0,
          .has_bias = setup_.has_bias && layer.begin == 0,
          .c_is_bf16 = sums_in_c_ && setup_.c_is_bf16};
}

// Only an axis's first two pieces and its last can differ.
std::set<TileShape> Bf16Gemm::ListShapes() const {
  const auto kinds = [](const Cuts& cuts) {
    const int64_t last = cuts.count() - 1;
    return std::array{cuts.At(0), cuts.At(std::min<int64_t>(1, last)), cuts.At(last)};
  };
  std::set<TileShape> shapes;
  for (const Range strip : kinds(strips_)) {
    for (const Range band : kinds(bands_)) {
      for (const Range layer : kinds(layers_)) shapes.insert(ShapeOf(strip, band, layer));
    }
  }
  return shapes;
}

// The threads share out the tiles band by band, so that few of them pack the same part of b.
void Bf16Gemm::Run(const Operands& operands, Teammate own) const {
  const int64_t strips = strips_.count();
  const Range tiles = EvenShare(bands_.count() * strips, own.team, own.index);
  for (int64_t tile = tiles.begin; tile < tiles.end;) {
    const int64_t first = tile % strips;
    const int64_t count = std::min({strips_in_group_, strips - first, tiles.end - tile});
    const Range band = bands_.At(tile / strips);
    tile += count;
    RunBlock(operands, {first, first + count}, band,
             tile < tiles.end ? bands_.At(tile / strips) : Range(), own);
  }
}

void Bf16Gemm::RunBlock(const Operands& operands, Range strips, Range band, Range next_band,
                        Teammate own) const {
  const StoredMatrix a = {operands.a, setup_.a.stride, setup_.a.is_transposed};
  const StoredMatrix b = {operands.b, setup_.b.stride, setup_.b.is_transposed};
  BFloat16* const packed_b = packed_b_.In(own.scratch);
  BFloat16* const packed_a = packed_a_.In(own.scratch);
  const int64_t strip_floats = layers_.count() > 1 ? strips_.size * sums_stride_ : 0;
  for (int64_t l = 0; l < layers_.count(); ++l) {
    const Range layer = layers_.At(l);
    PackRight(b.From(layer.begin, band.begin), {layer.size(), band.size()}, packed_b);
    const UpcomingRows upcoming = layer.end < setup_.depth ? RowsOf(b, layers_.At(l + 1), band)
                                                           : RowsOf(b, layers_.At(0), next_band);
    for (int64_t s = strips.begin; s < strips.end; ++s) {
      const Range strip = strips_.At(s);
      const TileShape shape = ShapeOf(strip, band, layer);
      const StoredMatrix left = a.From(strip.begin, layer.begin);
      if (packs_a_) PackLeft(left, shape.rows, shape.depth, packed_a, shape.a_stride);
      const int64_t at = strip.begin * setup_.columns + band.begin;
      const FloatPtr sums =
          sums_in_c_ ? operands.c + at
                     : FloatPtr(sums_.In(own.scratch) + (s - strips.begin) * strip_floats);
      products_.For(own, shape)
          .Run(packs_a_ ? packed_a : left.data.bf16(), packed_b, sums, own.scratch + products_at_,
               {shape.has_bias ? operands.bias + band.begin : nullptr,
                adds_in_tile_ ? operands.second + at : ConstFloatPtr(),
                ShareOf(upcoming, strips.size(), s - strips.begin), sums_in_c_});
      if (sums_in_c_ || layer.end < setup_.depth) continue;
      for (int64_t row = 0; row < shape.rows; ++row)
        Finish(sums.f32() + row * shape.c_stride, operands, at + row * setup_.columns,
               shape.columns);
    }
  }
}

void Bf16Gemm::Finish(const float* sums, const Operands& operands, int64_t at,
                      int64_t count) const {
  if (setup_.then.run == nullptr) return CastFloats(sums, operands.c + at, count);
  setup_.then.run(sums, operands.second ? operands.second + at : sums, operands.c + at, count);
}

}  // namespace lockstep::cpu
