// Winograd's F(2 x 2, 3 x 3), as in Lavin and Gray, "Fast Algorithms for Convolutional Neural
// Networks". A *tile* is 2 x 2 outputs, which depend on 4 x 4 inputs. Inputs and filters are
// transformed to 16 *points*, at each of which the convolution is a matrix product over channels.
// The transforms only add and halve, so the rounding error stays that of a direct sum.

#include <algorithm>
#include <array>

#include "backends/cpu/convolution.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/transpose.h"

#ifndef LOCKSTEP_BACKENDS_CPU_CONVOLUTION_WINOGRAD_ONCE_
#define LOCKSTEP_BACKENDS_CPU_CONVOLUTION_WINOGRAD_ONCE_
namespace lockstep::cpu {
namespace {

constexpr int kPoints = 16;
constexpr int64_t kTilesAtOnce = 48;

// The size of channels-last images, and where the tiles start in them.
struct Images {
  int64_t height, width, channels;
  int64_t top = 0, left = 0;  // The first tile's corner. Negative values lie in the padding.
};

// A matrix for each point, in a thread's scratch memory.
struct Planes {
  Planes(int64_t rows, int64_t channels, int64_t& used)
      : width(PadToVectors(channels)),
        // The extra vector keeps the planes from mapping to the same cache sets.
        stride(rows * width + kWidestVector),
        start(std::exchange(used, used + kPoints * stride)) {}

  int64_t width, stride, start;
};

// The input's gradient is also a convolution, of dy with the flipped filters.
struct Winograd {
  static Winograd For(const Convolution& c) {
    const auto& [images, channels, rows, columns] = c.window;
    if (c.pass == Convolution::Pass::kInputGradient) {
      return {
          images,
          {rows.output, columns.output, c.out_channels, rows.pad_begin - 2, columns.pad_begin - 2},
          {rows.input, columns.input, channels},
          /*turns_filters=*/true};
    }
    return {images,
            {rows.input, columns.input, channels, -rows.pad_begin, -columns.pad_begin},
            {rows.output, columns.output, c.out_channels}};
  }

  int64_t images;
  Images in;
  Images out;
  bool turns_filters = false;

  int64_t tile_rows = DivideRoundingUp(out.height, 2);
  int64_t tile_columns = DivideRoundingUp(out.width, 2);
  int64_t tiles = images * tile_rows * tile_columns;

  int64_t scratch_floats = 0;
  Planes filters{in.channels, out.channels, scratch_floats};
  Planes inputs{kTilesAtOnce, in.channels, scratch_floats};
  Planes outputs{kTilesAtOnce, out.channels, scratch_floats};
  // The offset of an intermediate copy of the filters, as [input channel, tap, output channel].
  int64_t taps = std::exchange(scratch_floats, scratch_floats + 9 * in.channels * out.channels);
};

}  // namespace
}  // namespace lockstep::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/convolution_winograd.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// These are the transforms along one axis. PointsToFilter is the transpose of FilterToPoints, and
// OutputToPoints that of PointsToOutput.
HWY_INLINE Reals<4> InputToPoints(const Reals<4>& d) {
  return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
}
HWY_INLINE Reals<4> FilterToPoints(const Reals<3>& g) {
  const Real ends = g[0] + g[2];
  return {g[0], (ends + g[1]) * Splat(0.5F), (ends - g[1]) * Splat(0.5F), g[2]};
}
HWY_INLINE Reals<2> PointsToOutput(const Reals<4>& m) {
  return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
}
HWY_INLINE Reals<3> PointsToFilter(const Reals<4>& u) {
  const Real middle = (u[1] + u[2]) * Splat(0.5F);
  return {u[0] + middle, (u[1] - u[2]) * Splat(0.5F), middle + u[3]};
}
HWY_INLINE Reals<4> OutputToPoints(const Reals<2>& y) {
  return {y[0], y[0] + y[1], y[0] - y[1], Splat(0) - y[1]};
}

// Applies a transform along both axes of a square. Its elements are numbered row by row.
template <int kFrom, int kTo, typename Load, typename Store>
HWY_INLINE void TransformSquare(Reals<kTo> (&transform)(const Reals<kFrom>&), const Load& load,
                                const Store& store) {
  Reals<kFrom * kTo> half_done;
  Unroll<kFrom>([&](int r) HWY_ATTR {
    Reals<kFrom> row;
    Unroll<kFrom>([&](int c) HWY_ATTR { row[c] = load(r * kFrom + c); });
    const Reals<kTo> done = transform(row);
    Unroll<kTo>([&](int c) HWY_ATTR { half_done[r * kTo + c] = done[c]; });
  });
  Unroll<kTo>([&](int c) HWY_ATTR {
    Reals<kFrom> column;
    Unroll<kFrom>([&](int r) HWY_ATTR { column[r] = half_done[r * kTo + c]; });
    const Reals<kTo> done = transform(column);
    Unroll<kTo>([&](int r) HWY_ATTR { store(r * kTo + c, done[r]); });
  });
}

// Locates the kSide x kSide pixels of a tile in `images`.
template <int kSide>
class TilePixels {
 public:
  HWY_INLINE TilePixels(const Winograd& w, const Images& images, int64_t tile)
      : images_(images),
        row_stride_(images.width * images.channels),
        tile_rows_(w.tile_rows),
        tile_columns_(w.tile_columns),
        image_(tile / (w.tile_rows * w.tile_columns)),
        row_(tile / w.tile_columns % w.tile_rows),
        column_(tile % w.tile_columns) {}

  HWY_INLINE void Advance() {
    if (++column_ < tile_columns_) return;
    column_ = 0;
    if (++row_ < tile_rows_) return;
    row_ = 0;
    ++image_;
  }

  HWY_INLINE bool Has(int pixel) const {
    return static_cast<uint64_t>(Top() + pixel / kSide) < static_cast<uint64_t>(images_.height) &&
           static_cast<uint64_t>(Left() + pixel % kSide) < static_cast<uint64_t>(images_.width);
  }
  HWY_INLINE int64_t At(int pixel) const {
    return (image_ * images_.height + Top() + pixel / kSide) * row_stride_ +
           (Left() + pixel % kSide) * images_.channels;
  }

 private:
  HWY_INLINE int64_t Top() const { return images_.top + 2 * row_; }
  HWY_INLINE int64_t Left() const { return images_.left + 2 * column_; }

  Images images_;
  int64_t row_stride_, tile_rows_, tile_columns_;
  int64_t image_, row_, column_;
};

template <int kSide, Reals<4> (&kTransform)(const Reals<kSide>&)>
HWY_NOINLINE HWY_FLATTEN void TilesToPoints(const Winograd& w, const Images& images,
                                            const float* data, Range tiles, Planes planes,
                                            float* scratch) {
  TilePixels<kSide> pixels(w, images, tiles.begin);
  float* points = scratch + planes.start;
  for (int64_t tile = tiles.begin; tile < tiles.end;
       ++tile, pixels.Advance(), points += planes.width) {
    ForEachVector({0, images.channels}, [&](auto lanes) HWY_ATTR {
      TransformSquare(
          kTransform,
          [&](int i)
              HWY_ATTR { return pixels.Has(i) ? lanes.Load(data + pixels.At(i)) : Splat(0); },
          [&](int i, Real value)
              HWY_ATTR { hn::Store(value, kReals, points + i * planes.stride + lanes.at); });
    });
  }
}

HWY_NOINLINE HWY_FLATTEN void PointsToTiles(const Winograd& w, const float* scratch,
                                            const float* bias, Range tiles, float* y) {
  const Planes planes = w.outputs;
  TilePixels<2> pixels(w, w.out, tiles.begin);
  const float* points = scratch + planes.start;
  for (int64_t tile = tiles.begin; tile < tiles.end;
       ++tile, pixels.Advance(), points += planes.width) {
    ForEachVector({0, w.out.channels}, [&](auto lanes) HWY_ATTR {
      const Real shift = bias != nullptr ? lanes.Load(bias) : Splat(0);
      TransformSquare(
          PointsToOutput,
          [&](int i) HWY_ATTR { return hn::Load(kReals, points + i * planes.stride + lanes.at); },
          [&](int i, Real value) HWY_ATTR {
            if (pixels.Has(i)) lanes.Store(value + shift, y + pixels.At(i));
          });
    });
  }
}

HWY_NOINLINE HWY_FLATTEN void FiltersToPoints(const Winograd& w, const float* stored,
                                              float* scratch) {
  const int64_t width = w.out.channels;
  if (!w.turns_filters)
    Transpose(stored, 9 * w.in.channels, width, 9 * w.in.channels, scratch + w.taps, width);
  for (int64_t channel = 0; channel < w.in.channels; ++channel) {
    float* const taps = scratch + w.taps + channel * 9 * width;
    float* const points = scratch + w.filters.start + channel * w.filters.width;
    if (w.turns_filters)
      Transpose(stored + channel * 9 * width, 9, width, 9, taps + 8 * width, -width);
    ForEachVector({0, width}, [&](auto lanes) HWY_ATTR {
      TransformSquare(
          FilterToPoints, [&](int i) HWY_ATTR { return lanes.Load(taps + i * width); },
          [&](int i, Real value)
              HWY_ATTR { hn::Store(value, kReals, points + i * w.filters.stride + lanes.at); });
    });
  }
}

HWY_FLATTEN void PointsToFilters(const Winograd& w, float* scratch, float* stored) {
  const int64_t width = w.out.channels;
  for (int64_t channel = 0; channel < w.in.channels; ++channel) {
    float* const taps = scratch + w.taps + channel * 9 * width;
    const float* const points = scratch + w.filters.start + channel * w.filters.width;
    ForEachVector({0, width}, [&](auto lanes) HWY_ATTR {
      TransformSquare(
          PointsToFilter, [&](int i) HWY_ATTR { return lanes.Load(points + i * w.filters.stride); },
          [&](int i, Real value) HWY_ATTR { lanes.Store(value, taps + i * width); });
    });
  }
  Transpose(scratch + w.taps, width, 9 * w.in.channels, width, stored, 9 * w.in.channels);
}

// Returns the whole rows of pixels that `tiles` touch, for prefetching.
std::span<const float> MemoryOf(const Winograd& w, const Images& images, const float* data,
                                Range tiles) {
  const auto start_of = [&](int64_t tile_row, int64_t further) {
    const int64_t row = tile_row / w.tile_rows * images.height + tile_row % w.tile_rows * 2;
    return data + std::clamp<int64_t>(row + images.top + further, 0, w.images * images.height) *
                      images.width * images.channels;
  };
  const float* begin = start_of(tiles.begin / w.tile_columns, 0);
  return {begin, std::max(begin, start_of((tiles.end - 1) / w.tile_columns, 2 - 2 * images.top))};
}

// Computes product_at(point) for each point, and meanwhile prefetches both `upcoming` areas.
template <typename ProductAt>
void MultiplyPoints(std::array<std::span<const float>, 2> upcoming, const ProductAt& product_at) {
  constexpr int kEach = kPoints / 2;
  for (int point = 0; point < kPoints; ++point) {
    const std::span<const float> area = upcoming[point / kEach];
    const Range part = EvenShare(std::ssize(area), kEach, point % kEach);
    MultiplyInCache(product_at(point), area.subspan(part.begin, part.size()));
  }
}

Matrix MatrixAt(const float* scratch, const Planes& planes, int point) {
  return {scratch + planes.start + point * planes.stride, planes.width};
}

Range BatchFrom(int64_t first, Range tiles) {
  return {first, std::min(first + kTilesAtOnce, tiles.end)};
}

void Convolve(const Winograd& w, const KernelArgs& args, const float* bias, Range tiles,
              float* scratch) {
  FiltersToPoints(w, args.in(1), scratch);
  for (Range own = BatchFrom(tiles.begin, tiles); own.size() > 0; own = BatchFrom(own.end, tiles)) {
    TilesToPoints<4, InputToPoints>(w, w.in, args.in(0), own, w.inputs, scratch);
    MultiplyPoints({MemoryOf(w, w.out, args.out(0), own),
                    MemoryOf(w, w.in, args.in(0), BatchFrom(own.end, tiles))},
                   [&](int point) {
                     return Product{own.size(),
                                    w.outputs.width,
                                    w.in.channels,
                                    MatrixAt(scratch, w.inputs, point),
                                    MatrixAt(scratch, w.filters, point),
                                    scratch + w.outputs.start + point * w.outputs.stride,
                                    w.outputs.width};
                   });
    PointsToTiles(w, scratch, bias, own, args.out(0));
  }
}

// Leaves the filters' gradient in `scratch`, in transformed form. PointsToFilters finishes it.
void SumFilterGradient(const Winograd& w, const float* dy, const float* x, Range tiles,
                       float* scratch) {
  std::fill_n(scratch + w.filters.start, kPoints * w.filters.stride, 0.0F);
  for (Range own = BatchFrom(tiles.begin, tiles); own.size() > 0; own = BatchFrom(own.end, tiles)) {
    TilesToPoints<4, InputToPoints>(w, w.in, x, own, w.inputs, scratch);
    TilesToPoints<2, OutputToPoints>(w, w.out, dy, own, w.outputs, scratch);
    const Range next = BatchFrom(own.end, tiles);
    MultiplyPoints({MemoryOf(w, w.out, dy, next), MemoryOf(w, w.in, x, next)}, [&](int point) {
      return Product{w.in.channels,
                     w.filters.width,
                     own.size(),
                     MatrixAt(scratch, w.inputs, point).Transposed(),
                     MatrixAt(scratch, w.outputs, point),
                     scratch + w.filters.start + point * w.filters.stride,
                     w.filters.width,
                     /*adds=*/true};
    });
  }
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(Convolve);
HWY_EXPORT(SumFilterGradient);
HWY_EXPORT(PointsToFilters);

KernelOrError PrepareWinogradConvolution(const KernelSetup& setup, const Convolution& c) {
  const Winograd w = Winograd::For(c);
  // Every thread transforms the filters, so each needs enough tiles to be worth that.
  const int64_t team =
      TeamSize(setup, {w.tiles / kPoints, kPoints * w.in.channels * w.out.channels});
  const auto convolve = [=](const KernelArgs& args, Teammate own) {
    HWY_DYNAMIC_DISPATCH(Convolve)(w, args, c.has_bias ? args.in(2) : nullptr,
                                   EvenShare(w.tiles, team, own.index), own.scratch);
  };
  if (c.pass != Convolution::Pass::kFilterGradient)
    return TeamKernel(setup, {team, w.scratch_floats, convolve});
  const auto sum = [=](const KernelArgs& args, Teammate own) {
    HWY_DYNAMIC_DISPATCH(SumFilterGradient)(w, args.in(0), args.in(1),
                                            EvenShare(w.tiles, team, own.index), own.scratch);
  };
  const auto store = [=](const KernelArgs& args, float* scratch) {
    HWY_DYNAMIC_DISPATCH(PointsToFilters)(w, scratch, args.out(0));
  };
  const Range points = {w.filters.start, w.filters.start + kPoints * w.filters.stride};
  return TeamKernel(setup, {team, w.scratch_floats, sum, points, store});
}

}  // namespace lockstep::cpu
#endif
