// b is copied a *block* at a time into *panels* a few vectors wide, which stay in the level 2
// cache. A *strip* of a few rows of a is multiplied by each panel in turn, and the resulting *tile*
// of c is summed in registers. Between its multiplications, a tile prefetches *hints*, which are
// addresses that later tiles will read.

#include "backends/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <span>

#include "backends/cpu/transpose.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gemm.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"
#include "backends/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = kLanes >= 16 ? 4 : 2;  // AVX-512 has 32 registers, the others 16.
constexpr int64_t kPanel = kPanelVectors * kLanes;
constexpr int kTallestStrip = 8;
constexpr int64_t kBlockDepth = 256;
// Processors with AVX-512 have larger caches.
constexpr int64_t kBlockWidth = kLanes >= 16 ? 512 : 256;
constexpr int64_t kGroupRows = 48;  // This many rows of a transposed a are copied together.
constexpr int64_t kGroupStride = kBlockDepth + kWidestVector;
constexpr int64_t kLineFloats = 16;

// The parts of the scratch memory.
constexpr int64_t kGroupAt = kBlockDepth * kBlockWidth + kBlockWidth / kPanel * kLineFloats;
constexpr int64_t kTransposedAt = kGroupAt + kGroupRows * kGroupStride;
constexpr int64_t kTransposedFloats = 64 << 10;
static_assert(kTransposedAt + kTransposedFloats <= kGemmScratchFloats);

constexpr int kHintLines = 4;
constexpr int64_t kHintFloats = kHintLines * kLineFloats;

constexpr int64_t kMostHints = 128;  // The limit for one area in one strip.

// Prefetches into the level 2 cache. The address need not be valid.
HWY_INLINE void Fetch(const float* line) { __builtin_prefetch(line, /*rw=*/0, /*locality=*/2); }

// Lists the rows of an area of memory as hints.
class Area {
 public:
  Area() = default;
  Area(const float* start, int64_t rows, int64_t width, int64_t stride)
      : row_(start),
        rows_(width == stride ? std::min<int64_t>(rows, 1) : rows),
        width_(width == stride ? rows * width : width),
        stride_(stride) {}
  static Area Of(const Matrix& m, int64_t rows, int64_t columns) {
    if (m.is_gathered() || rows <= 0 || columns <= 0) return {};
    return m.column_stride == 1 ? Area(m.data, rows, columns, m.row_stride)
                                : Area(m.data, columns, rows, m.column_stride);
  }

  int64_t size() const { return rows_ * DivideRoundingUp(width_, kHintFloats); }

  // Moves up to `count` hints to `list`, and returns the list's new end.
  HWY_INLINE const float** Take(int64_t count, const float** list) {
    Area rest = *this;  // A local copy can stay in registers, as `list` cannot alias it.
    for (; count > 0 && rest.rows_ > 0; --count) {
      *list++ = rest.row_ + rest.at_;
      rest.at_ += kHintFloats;
      if (rest.at_ < rest.width_) continue;
      rest.at_ = 0;
      rest.row_ += rest.stride_;
      --rest.rows_;
    }
    *this = rest;
    return list;
  }

 private:
  const float* row_ = nullptr;
  int64_t rows_ = 0;
  int64_t width_ = 0;
  int64_t stride_ = 0;
  int64_t at_ = 0;
};

struct Tile {
  std::array<const float*, kTallestStrip> a;  // Rows past the end repeat the last.
  const int64_t* a_offsets;  // The offset in a row of a for each step of the depth.
  const float* b;
  int64_t b_stride;
  int depth;
  float* c;
  int64_t c_stride;
  bool adds;
  const float* bias;
  int64_t rows;
  int64_t columns;
  const float* const* hints;
  int num_hints;
};

HWY_NOINLINE void StoreRaggedTile(const Tile& t, const float* sums) {
  for (int64_t r = 0; r < t.rows; ++r) {
    float* c = t.c + r * t.c_stride;
    ForEachVector({0, t.columns}, [&](auto lanes) HWY_ATTR {
      Real sum = lanes.Load(sums + r * kPanel);
      if (t.adds) sum = sum + lanes.Load(c);
      lanes.Store(t.bias != nullptr ? sum + lanes.Load(t.bias) : sum, c);
    });
  }
}

template <int kRows, int kVectors>
HWY_NOINLINE HWY_FLATTEN void MultiplyTile(const Tile& t) {
  Reals<kRows * kVectors> sums;
  const auto for_each_sum = [&](const auto& body) HWY_ATTR {
    Unroll<kRows * kVectors>([&](int i)
                                 HWY_ATTR { body(sums[i], i / kVectors, i % kVectors * kLanes); });
  };
  for_each_sum([](Real& sum, int, int64_t) HWY_ATTR { sum = Splat(0); });

  std::array<const float*, kRows> a;
  std::copy_n(t.a.begin(), kRows, a.begin());
  const float* b = t.b;
  const int64_t b_stride = t.b_stride;
  const int64_t* offset = t.a_offsets;
  const int64_t* const end = offset + t.depth;
  const auto step = [&]() HWY_ATTR {
    Reals<kVectors> row;
    Unroll<kVectors>([&](int v) HWY_ATTR { row[v] = hn::LoadU(kReals, b + v * kLanes); });
    const int64_t at = *offset++;
    Unroll<kRows>([&](int r) HWY_ATTR {
      const Real factor = Splat(a[r][at]);
      Unroll<kVectors>([&](int v) HWY_ATTR {
        sums[r * kVectors + v] = hn::MulAdd(factor, row[v], sums[r * kVectors + v]);
      });
    });
    b += b_stride;
  };
  // Prefetch one line at every other step if that covers the hints, and otherwise at every step.
  const bool has_time = t.depth >= 2 * kHintLines * t.num_hints;
  const int paced = std::min(t.num_hints, t.depth / kHintLines);
  for (const float* hint : std::span(t.hints, t.num_hints).subspan(paced)) {
    Unroll<kHintLines>([&](int line) { Fetch(hint + line * kLineFloats); });
  }
  const auto step_through_hints = [&](auto steps_per_line) HWY_ATTR {
    for (const float* hint : std::span(t.hints, paced)) {
#pragma GCC unroll 1
      for (const float* line = hint; line != hint + kHintFloats; line += kLineFloats) {
        Fetch(line);
        Unroll<steps_per_line>([&](int) HWY_ATTR { step(); });
      }
    }
  };
  if (has_time) {
    step_through_hints(std::integral_constant<int, 2>());
  } else {
    step_through_hints(std::integral_constant<int, 1>());
  }
#pragma GCC unroll 2
  while (offset < end) step();

  if (t.rows < kRows || t.columns < kVectors * kLanes) {
    std::array<float, kRows * kPanel> spilled;
    for_each_sum([&](Real sum, int r, int64_t at)
                     HWY_ATTR { hn::StoreU(sum, kReals, &spilled[r * kPanel + at]); });
    return StoreRaggedTile(t, spilled.data());
  }
  float* const c = t.c;
  const int64_t stride = t.c_stride;
  if (t.adds) {
    for_each_sum([&](Real& sum, int r, int64_t at)
                     HWY_ATTR { sum = sum + hn::LoadU(kReals, c + r * stride + at); });
  }
  if (t.bias != nullptr) {
    for_each_sum([&](Real& sum, int, int64_t at)
                     HWY_ATTR { sum = sum + hn::LoadU(kReals, t.bias + at); });
  }
  for_each_sum([&](Real sum, int r, int64_t at)
                   HWY_ATTR { hn::StoreU(sum, kReals, c + r * stride + at); });
}

template <int kVectors = kPanelVectors>
HWY_INLINE void MultiplyAnyTile(const Tile& t) {
  if constexpr (kVectors > 1) {
    if (t.columns <= (kVectors - 1) * kLanes) return MultiplyAnyTile<kVectors - 1>(t);
  }
  if constexpr (kVectors < kPanelVectors) {
    if (t.rows > 6) return MultiplyTile<kTallestStrip, kVectors>(t);
  }
  if (t.rows > 4) return MultiplyTile<6, kVectors>(t);
  t.rows > 2 ? MultiplyTile<4, kVectors>(t) : MultiplyTile<2, kVectors>(t);
}

// Narrow tiles leave registers for more rows.
int64_t StripRows(int64_t columns) { return columns <= kPanel - kLanes ? kTallestStrip : 6; }

// A block of b that is packed into panels.
struct Panels {
  const float* data;
  int64_t row_stride;
  int64_t panel_stride;
};

// Packs a block of b into panels. Lanes past the last column are zero.
HWY_NOINLINE HWY_FLATTEN Panels Pack(const Matrix b, int64_t depth, int64_t columns,
                                     float* target) {
  const int64_t width = std::min(kPanel, DivideRoundingUp(columns, kLanes) * kLanes);
  if (!b.is_gathered() && b.column_stride == 1 && b.row_stride == width && columns == width) {
    return {b.data, width, 0};
  }
  const int64_t panel_stride = depth * width + kLineFloats;
  const auto place = [=](int64_t k, uint64_t n) {
    return target + n / kPanel * panel_stride + k * width + n % kPanel;
  };
  if (b.is_gathered()) {
    for (int64_t n = 0; n < columns; n += kLanes) {
      const int64_t count = std::min(kLanes, columns - n);
      for (int64_t k = 0; k < depth; ++k) {
        float* to = place(k, n);
        const float* row = b.data + b.row_offsets[k];
        if (count < kLanes) hn::StoreU(Splat(0), kReals, to);
        for (int64_t i = 0; i < count; ++i) to[i] = row[b.column_offsets[n + i]];
      }
    }
  } else if (b.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      ForEachVector({0, columns}, [&](auto lanes) HWY_ATTR {
        hn::StoreU(lanes.Load(b.data + k * b.row_stride), kReals, place(k, lanes.at));
      });
    }
  } else {
    ForEachColumnVector(b.data, b.column_stride, columns, depth,
                        [&](Real values, int64_t k, auto lanes)
                            HWY_ATTR { hn::StoreU(values, kReals, place(k, lanes.at)); });
  }
  return {target, width, panel_stride};
}

// Computes the rows [first, first + rows) of `p`. `panels` holds the packed b.
HWY_INLINE void MultiplyStrip(const Product& p, const Matrix& a, const int64_t* a_offsets,
                              const Panels& panels, int64_t first, int64_t rows,
                              std::span<const float* const> hints) {
  Tile t = {.a_offsets = a_offsets,
            .b = panels.data,
            .b_stride = panels.row_stride,
            .depth = static_cast<int>(p.depth),
            .c_stride = p.c_stride,
            .adds = p.adds,
            .rows = rows,
            .hints = hints.data()};
  for (int r = 0; r < kTallestStrip; ++r) t.a[r] = a.data + a.RowAt(std::min<int64_t>(r, rows - 1));
  auto hints_left = static_cast<int>(hints.size());
  auto tiles_left = static_cast<int>(DivideRoundingUp(p.columns, kPanel));
  for (int64_t n = 0; n < p.columns; n += kPanel, t.b += panels.panel_stride) {
    t.c = p.c + first * p.c_stride + n;
    t.bias = p.bias != nullptr ? p.bias + n : nullptr;
    t.columns = std::min(kPanel, p.columns - n);
    t.num_hints = hints_left > 0 ? hints_left / tiles_left-- : 0;
    MultiplyAnyTile(t);
    t.hints += t.num_hints;
    hints_left -= t.num_hints;
  }
}

// Multiplies all the rows of a by one block of b.
class BlockProduct {
 public:
  // `next` is the block of b that comes after this one.
  BlockProduct(const Product& p, Area next, float* scratch)
      : p_(p),
        panels_(Pack(p.b, p.depth, p.columns, scratch)),
        group_(scratch + kGroupAt),
        strip_rows_(StripRows(p.columns)),
        copies_a_(!p.a.is_gathered() && p.a.column_stride > kGroupRows),
        next_b_(next),
        next_b_share_(DivideRoundingUp(next.size(), DivideRoundingUp(p.rows, strip_rows_))) {
    for (int64_t k = 0; k < p.depth; ++k) a_offsets_[k] = copies_a_ ? k : p.a.ColumnAt(k);
  }

  void Run(const Finisher* finish) {
    for (int64_t first = 0; first < p_.rows; first += strip_rows_) {
      const int64_t rows = RowsFrom(first, strip_rows_);
      if (copies_a_ && first % kGroupRows == 0) CopyGroup(first);
      const Matrix a = copies_a_ ? Matrix{group_, kGroupStride}.From(first % kGroupRows, 0)
                                 : p_.a.From(first, 0);
      MultiplyStrip(p_, a, a_offsets_.data(), panels_, first, rows, ListHints(first + rows));
      for (int64_t r = first; finish != nullptr && r < first + rows; ++r) {
        (*finish)(p_.c + r * p_.c_stride, p_.columns);
      }
    }
  }

 private:
  int64_t RowsFrom(int64_t first, int64_t most) const { return std::min(most, p_.rows - first); }

  // Copies a group of rows of a transposed a. Their elements lie far apart, and would otherwise
  // evict each other from the level 1 cache.
  HWY_NOINLINE HWY_FLATTEN void CopyGroup(int64_t first) {
    ForEachColumnVector(
        p_.a.data + first, p_.a.column_stride, p_.depth, RowsFrom(first, kGroupRows),
        [group = group_](Real values, int64_t row, auto lanes)
            HWY_ATTR { hn::StoreU(values, kReals, group + row * kGroupStride + lanes.at); });
    const int64_t next = first + kGroupRows;
    next_a_ = Area::Of(p_.a.From(next, 0), RowsFrom(next, kGroupRows), p_.depth);
    next_a_share_ = DivideRoundingUp(next_a_.size(), kGroupRows / strip_rows_);
  }

  // Lists the hints for the current strip. The following strip starts at row `next`.
  std::span<const float* const> ListHints(int64_t next) {
    const int64_t rows = RowsFrom(next, strip_rows_);
    const float** end = hints_.data();
    for (const float* like_c : {static_cast<const float*>(p_.c), p_.finishing_operand}) {
      if (like_c == nullptr) continue;
      end = Area(like_c + next * p_.c_stride, rows, p_.columns, p_.c_stride).Take(kMostHints, end);
    }
    if (!copies_a_) next_a_ = Area::Of(p_.a.From(next, 0), rows, p_.depth);
    end = next_a_.Take(std::min(next_a_share_, kMostHints), end);
    end = next_b_.Take(std::min(next_b_share_, kMostHints), end);
    return {hints_.data(), end};
  }

  const Product& p_;
  const Panels panels_;
  float* const group_;
  const int64_t strip_rows_;
  const bool copies_a_;
  Area next_a_;
  int64_t next_a_share_ = kMostHints;
  Area next_b_;
  const int64_t next_b_share_;
  std::array<int64_t, kBlockDepth> a_offsets_;
  std::array<const float*, 4 * kMostHints> hints_;
};

// Returns the part of `p` that covers `columns` and the range `depth`.
Product Slice(const Product& p, Range columns, Range depth) {
  const bool is_last = depth.end == p.depth;
  const auto shifted = [&](const float* row) {
    return row != nullptr && is_last ? row + columns.begin : nullptr;
  };
  return {p.rows,
          columns.size(),
          depth.size(),
          p.a.From(0, depth.begin),
          p.b.From(depth.begin, columns.begin),
          p.c + columns.begin,
          p.c_stride,
          p.adds || depth.begin > 0,
          shifted(p.bias),
          shifted(p.finishing_operand)};
}

void MultiplyBlocks(const Product& p, float* scratch, const Finisher* finish) {
  const int64_t layers = DivideRoundingUp(p.depth, kBlockDepth);
  const int64_t thickness =
      DivideRoundingUp(DivideRoundingUp(p.depth, layers), kLineFloats) * kLineFloats;
  const int64_t panels = DivideRoundingUp(p.columns, kPanel);
  const int64_t bands = DivideRoundingUp(p.columns, kBlockWidth);
  const auto block = [&](int64_t index) {
    const Range band = EvenShare(panels, bands, index / layers);
    const int64_t top = index % layers * thickness;
    return Slice(p, {band.begin * kPanel, std::min(band.end * kPanel, p.columns)},
                 {top, std::min(top + thickness, p.depth)});
  };
  for (int64_t index = 0; index < bands * layers; ++index) {
    Area next;
    if (index + 1 < bands * layers) {
      const Product later = block(index + 1);
      next = Area::Of(later.b, later.depth, later.columns);
    }
    const Product own = block(index);
    BlockProduct(own, next, scratch).Run((index + 1) % layers == 0 ? finish : nullptr);
  }
}

// Computes c' = b' a', which reads a large transposed b in place and packs only the few rows of a.
void MultiplyTransposed(const Product& p, float* scratch, const Finisher* finish) {
  float* const transposed = scratch + kTransposedAt;
  const int64_t stride = PadToVectors(p.rows);
  const int64_t bands = DivideRoundingUp(p.columns, kTransposedFloats / stride);
  for (int64_t index = 0; index < bands; ++index) {
    const Product band = Slice(p, EvenShare(p.columns, bands, index), {0, p.depth});
    MultiplyBlocks(
        {band.columns, p.rows, p.depth, band.b.Transposed(), p.a.Transposed(), transposed, stride},
        scratch, nullptr);
    Transpose(transposed, stride, band.columns, p.rows, band.c, p.c_stride);
    for (float* row = band.c; row < band.c + p.rows * p.c_stride; row += p.c_stride) {
      if (p.bias != nullptr) std::transform(row, row + band.columns, band.bias, row, std::plus<>());
      if (finish != nullptr) (*finish)(row, band.columns);
    }
  }
}

void MultiplyAny(const Product& p, float* scratch, const Finisher* finish) {
  if (p.rows == 0) return;
  const bool has_few_rows = p.rows <= 128 && 2 * p.rows <= p.columns;
  const bool fills_lanes = p.rows <= kLanes || 6 * p.rows >= 5 * PadToVectors(p.rows);
  if (has_few_rows && fills_lanes && !p.adds && !p.a.is_gathered() && p.b.row_stride == 1) {
    return MultiplyTransposed(p, scratch, finish);
  }
  MultiplyBlocks(p, scratch, finish);
}

void MultiplyUnpacked(const Product& whole, std::span<const float> upcoming) {
  const int64_t strip_rows = StripRows(whole.columns);
  Area area(upcoming.data(), upcoming.empty() ? 0 : 1, std::ssize(upcoming), 0);
  const int64_t share =
      std::min(DivideRoundingUp(area.size(), DivideRoundingUp(whole.rows, strip_rows)), kMostHints);
  std::array<const float*, kMostHints> hints;
  std::array<int64_t, kBlockDepth> a_offsets;
  for (int64_t top = 0; top < whole.depth; top += kBlockDepth) {
    const Product p =
        Slice(whole, {0, whole.columns}, {top, std::min(top + kBlockDepth, whole.depth)});
    for (int64_t k = 0; k < p.depth; ++k) a_offsets[k] = p.a.ColumnAt(k);
    for (int64_t first = 0; first < p.rows; first += strip_rows) {
      MultiplyStrip(p, p.a.From(first, 0), a_offsets.data(), {p.b.data, p.b.row_stride, kPanel},
                    first, std::min(strip_rows, p.rows - first),
                    {hints.data(), area.Take(share, hints.data())});
    }
  }
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(MultiplyAny);
HWY_EXPORT(MultiplyUnpacked);

// Every part reads all of one operand, so the larger operand is the one that is divided.
Product Product::Part(int64_t parts, int64_t part) const {
  const bool by_rows = rows > columns;
  const int64_t total = by_rows ? rows : columns;
  const Range vectors = EvenShare(DivideRoundingUp(total, kWidestVector), parts, part);
  const int64_t first = std::min(vectors.begin * kWidestVector, total);
  const int64_t count = std::min(vectors.end * kWidestVector, total) - first;
  Product own = *this;
  const int64_t offset = by_rows ? first * c_stride : first;
  own.c += offset;
  if (finishing_operand != nullptr) own.finishing_operand += offset;
  if (by_rows) {
    own.rows = count;
    own.a = a.From(first, 0);
  } else {
    own.columns = count;
    own.b = b.From(0, first);
    if (bias != nullptr) own.bias += first;
  }
  return own;
}

void Multiply(const Product& product, float* scratch) {
  HWY_DYNAMIC_DISPATCH(MultiplyAny)(product, scratch, nullptr);
}

void Multiply(const Product& product, float* scratch, Finisher finish) {
  HWY_DYNAMIC_DISPATCH(MultiplyAny)(product, scratch, &finish);
}

void MultiplyInCache(const Product& product, std::span<const float> upcoming) {
  HWY_DYNAMIC_DISPATCH(MultiplyUnpacked)(product, upcoming);
}

}  // namespace lockstep::cpu
#endif
