#include "core/state/tensor_source.h"

#include <algorithm>
#include <cstring>

#include "core/tensor/convert.h"
#include "core/tensor/float_ptr.h"

namespace lockstep {
namespace {

template <typename T>
std::span<T> RoomFor(size_t count, std::string& buffer) {
  buffer.resize(count * sizeof(T));
  return {reinterpret_cast<T*>(buffer.data()), count};
}

template <typename Word>
bool NoneHasAllOf(std::string_view bytes, Word bits) {
  const char* const data = bytes.data();
  const size_t count = bytes.size() / sizeof(Word);
  int found = 0;
  for (size_t i = 0; i < count; ++i) {
    Word word = 0;
    std::memcpy(&word, data + i * sizeof(Word), sizeof(Word));
    found |= static_cast<int>((word & bits) == bits);
  }
  return found == 0;
}

}  // namespace

absl::Status ForEachPiece(const TensorSource& source,
                          absl::FunctionRef<absl::Status(Range, std::string_view)> use) {
  const int64_t count = source.spec.elements();
  std::string buffer;
  for (int64_t first = 0; first < count; first += TensorSource::kPieceElements) {
    const Range elements = {first, std::min(first + TensorSource::kPieceElements, count)};
    LS_TRY_ASSIGN(const std::string_view bytes, source.read(elements, buffer));
    LS_TRY(use(elements, bytes));
  }
  return absl::OkStatus();
}

TensorSource SourceOf(const TensorView& view) {
  return {view.spec,
          [data = view.data, size = SizeOf(view.spec.dtype)](Range elements, std::string&) {
            return std::string_view(data + elements.begin * size, elements.size() * size);
          }};
}

TensorSources SourcesOf(const NamedTensors& views) {
  TensorSources sources;
  for (const auto& [name, view] : views) sources[name] = SourceOf(view);
  return sources;
}

std::string_view ConvertPiece(std::string_view bytes, DType from, DType to, std::string& buffer) {
  if (from == to) return bytes;
  const size_t count = bytes.size() / SizeOf(from);
  const TensorView view = {{from, {static_cast<int64_t>(count)}}, std::span(bytes).data()};
  if (to == DType::kI64) {
    ReadElements(view, 0, RoomFor<int64_t>(count, buffer));
    return buffer;
  }
  std::string wide;
  const std::span floats = RoomFor<float>(count, to == DType::kF32 ? buffer : wide);
  ReadElements(view, 0, floats);
  if (to == DType::kBF16) {
    std::ranges::transform(floats, RoomFor<BFloat16>(count, buffer).data(),
                           [](float x) { return BFloat16::From(x); });
  } else if (to == DType::kF16) {
    std::ranges::transform(floats, RoomFor<_Float16>(count, buffer).data(),
                           [](float x) { return static_cast<_Float16>(x); });
  } else {
    CHECK(to == DType::kF32);
  }
  return buffer;
}

TensorSource Converted(TensorSource source, DType dtype) {
  if (source.spec.dtype == dtype) return source;
  TensorSpec spec = {dtype, source.spec.shape};
  return {std::move(spec),
          [source = std::move(source), dtype](
              Range elements, std::string& buffer) -> absl::StatusOr<std::string_view> {
            std::string stored;
            LS_TRY_ASSIGN(const std::string_view bytes, source.read(elements, stored));
            return ConvertPiece(bytes, source.spec.dtype, dtype, buffer);
          }};
}

TensorSource Watched(TensorSource source,
                     std::function<absl::Status(Range, std::string_view)> watch) {
  return {std::move(source.spec),
          [read = std::move(source.read), watch = std::move(watch)](
              Range elements, std::string& buffer) -> absl::StatusOr<std::string_view> {
            LS_TRY_ASSIGN(const std::string_view bytes, read(elements, buffer));
            LS_TRY(watch(elements, bytes));
            return bytes;
          }};
}

absl::StatusOr<bool> AreEqual(const TensorSource& first, const TensorSource& second) {
  if (first.spec != second.spec) return false;
  bool are_equal = true;
  std::string buffer;
  LS_TRY(ForEachPiece(first, [&](Range elements, std::string_view bytes) {
    LS_TRY_ASSIGN(const std::string_view other, second.read(elements, buffer));
    are_equal &= bytes == other;
    return absl::OkStatus();
  }));
  return are_equal;
}

bool AreAllFinite(std::string_view bytes, DType dtype) {
  CHECK(dtype == DType::kF32 || dtype == DType::kBF16);
  return dtype == DType::kF32 ? NoneHasAllOf<uint32_t>(bytes, 0x7F800000)
                              : NoneHasAllOf<uint16_t>(bytes, 0x7F80);
}

}  // namespace lockstep
