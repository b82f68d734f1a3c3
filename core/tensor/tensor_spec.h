// Element types and shapes. Every tensor is dense and row-major.

#ifndef LOCKSTEP_CORE_TENSOR_TENSOR_SPEC_H_
#define LOCKSTEP_CORE_TENSOR_TENSOR_SPEC_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

// Graphs compute in kF32 or kBF16, index in kI32 and keep totals in kF64. Files may hold any type.
enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kF16,
  kBF16,
  kF32,
  kF64
};

size_t SizeOf(DType dtype);
std::string_view DTypeName(DType dtype);  // As in NumPy: "float32".
bool IsFloating(DType dtype);

using Shape = std::vector<int64_t>;

// Limits every tensor, so that sizes in bytes and their sums cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

// Fails on a negative dimension or more than kMaxElements. Other functions assume that it passed.
absl::Status CheckShape(const Shape& shape);

int64_t NumElements(const Shape& shape);
std::string FormatShape(const Shape& shape);  // "[2, 3]"
Shape Squeezed(Shape shape);                  // Drops the axes of size 1.
// Gives the shape to which NumPy would broadcast the two.
absl::StatusOr<Shape> BroadcastShape(Shape a, Shape b);

// Batched adds a leading dimension of `count` to a sample's shape, and SampleOf removes it.
Shape Batched(int64_t count, const Shape& sample);
Shape SampleOf(const Shape& batch);
std::string FormatSampleShape(const Shape& sample);  // "[N, 2, 3]"

struct TensorSpec {
  DType dtype = DType::kF32;
  Shape shape;

  int64_t elements() const { return NumElements(shape); }
  size_t bytes() const { return elements() * SizeOf(dtype); }
  bool operator==(const TensorSpec&) const = default;
};

std::string FormatSpec(const TensorSpec& spec);  // "float32 [2, 3]"

// Host memory that someone else owns. It need not be aligned.
struct TensorView {
  TensorSpec spec;
  const char* data = nullptr;
  bool big_endian = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TENSOR_TENSOR_SPEC_H_
