// Tensors that are read a piece at a time, so that no whole copy of them has to be in memory.

#ifndef LOCKSTEP_CORE_STATE_TENSOR_SOURCE_H_
#define LOCKSTEP_CORE_STATE_TENSOR_SOURCE_H_

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "core/base/arithmetic.h"
#include "core/tensor/safetensors.h"

namespace lockstep {

struct TensorSource {
  static constexpr int64_t kPieceElements = 1 << 18;

  TensorSpec spec;
  // Gives the bytes of some elements, which it may put in `buffer`. Any thread may call it.
  std::function<absl::StatusOr<std::string_view>(Range elements, std::string& buffer)> read;
};

using TensorSources = std::map<std::string, TensorSource>;

// Gives `use` the whole tensor, in pieces that start at multiples of kPieceElements.
absl::Status ForEachPiece(
    const TensorSource& source,
    absl::FunctionRef<absl::Status(Range elements, std::string_view bytes)> use);

// The views' memory must outlive the sources.
TensorSource SourceOf(const TensorView& view);
TensorSources SourcesOf(const NamedTensors& views);

// Gives numbers of type `from` as numbers of type `to`, which is int64, float32 or a 16-bit float.
// The result is `bytes` itself, or lies in `buffer`.
std::string_view ConvertPiece(std::string_view bytes, DType from, DType to, std::string& buffer);
TensorSource Converted(TensorSource source, DType dtype);

// Shows each piece that is read to `watch`, whose error becomes the read's.
TensorSource Watched(TensorSource source,
                     std::function<absl::Status(Range elements, std::string_view bytes)> watch);

// Whether the two have the same type, shape and bytes.
absl::StatusOr<bool> AreEqual(const TensorSource& first, const TensorSource& second);

// `dtype` is float32 or bfloat16.
bool AreAllFinite(std::string_view bytes, DType dtype);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_TENSOR_SOURCE_H_
