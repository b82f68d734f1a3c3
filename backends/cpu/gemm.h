// Matrix products on one thread. Unlike oneDNN's, they prefetch the next block while they work on
// this one, read patches of images in place, and let the caller finish each part of the result
// while it is in the cache.
//
// The bits of an element of the result never depend on which other rows and columns are computed in
// the same call to Multiply.

#ifndef LOCKSTEP_BACKENDS_CPU_GEMM_H_
#define LOCKSTEP_BACKENDS_CPU_GEMM_H_

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "backends/cpu/kernels.h"

namespace lockstep::cpu {

// Element (r, c) is data[RowAt(r) + ColumnAt(c)]. Either both offset tables are set, or one of the
// two strides is 1.
struct Matrix {
  int64_t RowAt(int64_t r) const { return is_gathered() ? row_offsets[r] : r * row_stride; }
  int64_t ColumnAt(int64_t c) const {
    return is_gathered() ? column_offsets[c] : c * column_stride;
  }
  bool is_gathered() const { return row_offsets != nullptr; }

  Matrix Transposed() const {
    return {data, column_stride, row_stride, column_offsets, row_offsets};
  }
  // Returns the submatrix that starts at element (r, c).
  Matrix From(int64_t r, int64_t c) const {
    if (is_gathered()) return {data, 0, 0, row_offsets + r, column_offsets + c};
    return {data + RowAt(r) + ColumnAt(c), row_stride, column_stride};
  }

  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  const int64_t* row_offsets = nullptr;
  const int64_t* column_offsets = nullptr;
};

// c [rows, columns] = a [rows, depth] b [depth, columns]
struct Product {
  // Splits this product into `parts` independent products, and returns the `part`th.
  Product Part(int64_t parts, int64_t part) const;

  int64_t rows;
  int64_t columns;
  int64_t depth;
  Matrix a;
  Matrix b;
  float* c = nullptr;
  int64_t c_stride = 0;
  bool adds = false;            // If true, the product is added to c.
  const float* bias = nullptr;  // Added to each row.
  // An array that the Finisher will read, laid out like c. Multiply only prefetches it.
  const float* finishing_operand = nullptr;
};

// A Finisher is called once for each contiguous run of c's elements, as soon as they are final.
using Finisher = absl::FunctionRef<void(float* run, int64_t count)>;

inline constexpr int64_t kGemmScratchFloats = 208 << 10;

// `scratch` must have kGemmScratchFloats floats, and be aligned to a cache line.
void Multiply(const Product& product, float* scratch);
void Multiply(const Product& product, float* scratch, Finisher finish);

// Rows that are padded to a multiple of this hold whole vectors on any processor.
inline constexpr int64_t kWidestVector = 16;
constexpr int64_t PadToVectors(int64_t floats) {
  return DivideRoundingUp(floats, kWidestVector) * kWidestVector;
}

// The work items are the units that Product::Part divides. The cost is scaled so that 16
// multiply-adds of a product count as one element of a plain loop.
constexpr Work WorkOf(const Product& p) {
  return {DivideRoundingUp(std::max(p.rows, p.columns), kWidestVector),
          std::min(p.rows, p.columns) * p.depth};
}

// Multiplies small operands that are already in the cache, and meanwhile prefetches `upcoming`. The
// rows of b must be contiguous and padded.
void MultiplyInCache(const Product& product, std::span<const float> upcoming);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_GEMM_H_
