#include "core/tensor/tensor_spec.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "absl/strings/str_join.h"

namespace lockstep {
namespace {

struct DTypeInfo {
  std::string_view name;
  size_t size;
};

// In the order of DType.
constexpr std::array<DTypeInfo, 13> kDTypes = {{{"bool", 1},
                                                {"uint8", 1},
                                                {"int8", 1},
                                                {"uint16", 2},
                                                {"int16", 2},
                                                {"uint32", 4},
                                                {"int32", 4},
                                                {"uint64", 8},
                                                {"int64", 8},
                                                {"float16", 2},
                                                {"bfloat16", 2},
                                                {"float32", 4},
                                                {"float64", 8}}};

}  // namespace

size_t SizeOf(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).size; }
std::string_view DTypeName(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }
bool IsFloating(DType dtype) { return dtype >= DType::kF16; }

absl::Status CheckShape(const Shape& shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size < 0) return Invalid("the shape ", FormatShape(shape), " has a negative size");
    if (size > kMaxElements / elements) {
      return Invalid("the shape ", FormatShape(shape), " has too many elements");
    }
    elements *= std::max<int64_t>(size, 1);
  }
  return absl::OkStatus();
}

int64_t NumElements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string FormatShape(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

Shape Squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

absl::StatusOr<Shape> BroadcastShape(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = shape[a.size() - b.size() + i];
    if (size != b[i] && size != 1 && b[i] != 1)
      return Invalid("the shapes ", FormatShape(a), " and ", FormatShape(b), " do not broadcast");
    if (size == 1) size = b[i];
  }
  LS_TRY(CheckShape(shape));
  return shape;
}

Shape Batched(int64_t count, const Shape& sample) {
  Shape batch(sample.size() + 1, count);
  std::ranges::copy(sample, batch.begin() + 1);
  return batch;
}

Shape SampleOf(const Shape& batch) { return {batch.begin() + 1, batch.end()}; }

std::string FormatSampleShape(const Shape& sample) {
  return absl::StrCat("[N", sample.empty() ? "" : ", ", absl::StrJoin(sample, ", "), "]");
}

std::string FormatSpec(const TensorSpec& spec) {
  return absl::StrCat(DTypeName(spec.dtype), " ", FormatShape(spec.shape));
}

}  // namespace lockstep
