// The innermost bf16 product, on operands that fit in the cache. With AMX it is oneDNN's, and with
// AVX512-BF16 alone our own. A processor with neither widens the same operands and multiplies in
// float32.

#ifndef LOCKSTEP_BACKENDS_CPU_TILE_PRODUCT_H_
#define LOCKSTEP_BACKENDS_CPU_TILE_PRODUCT_H_

#include <compare>
#include <memory>

#include "backends/cpu/packing.h"
#include "core/base/status.h"

namespace lockstep::cpu {

class OneDnnKernel;

// Returns whether the processor has AMX or AVX512-BF16, and oneDNN may use it.
bool HasBf16Instructions();

// c [rows, columns] = bf16 a [rows, depth] b [depth, columns], summed in float32. b has a
// PackedLayout.
struct TileShape {
  PackedLayout b_layout() const { return {depth, columns}; }
  auto operator<=>(const TileShape&) const = default;

  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t a_stride;
  int64_t c_stride;
  bool adds = false;       // If true, the product is added to c.
  bool has_bias = false;   // If true, a float32 row is added to each row.
  bool c_is_bf16 = false;  // It rules out `adds`.
};

// Rows of memory that the caller will read soon. The units are bytes.
struct UpcomingRows {
  const char* first = nullptr;
  int64_t stride = 0;
  int64_t bytes = 0;
  int64_t count = 0;
};

struct TileExtras {
  const float* bias = nullptr;
  // It is laid out like c, which it may be, and is added last. It rules out `adds`.
  ConstFloatPtr addend;
  // These two are hints for prefetching.
  UpcomingRows upcoming;
  bool c_is_cold = false;
};

// It runs on the calling thread, and one thread at a time may use it. In oneDNN, a run has a fixed
// cost of about a quarter of a million multiplications and additions.
class TileProduct {
 public:
  static absl::StatusOr<TileProduct> Create(const TileShape& shape);

  static bool TakesAddend();

  size_t scratch_bytes() const;
  // `scratch` must be aligned to a cache line.
  void Run(const BFloat16* a, const BFloat16* packed_b, FloatPtr c, void* scratch,
           const TileExtras& extras = {}) const;

 private:
  TileShape shape_{};
  bool uses_dots_ = false;
  std::shared_ptr<OneDnnKernel> primitive_;  // Null unless the product is oneDNN's.
};

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_TILE_PRODUCT_H_
