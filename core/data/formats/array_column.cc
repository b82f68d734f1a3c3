#include "core/data/formats/array_column.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

// For each element of a sample in row-major order, its distance from the sample's first element
// in a column-major array.
std::vector<int64_t> ColumnMajorOffsets(const Shape& shape) {
  std::vector<int64_t> offsets = {0};
  int64_t stride = shape.front();
  for (const int64_t size : SampleOf(shape)) {
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < size; ++i) longer.push_back(offset + i * stride);
    }
    offsets = std::move(longer);
    stride *= size;
  }
  return offsets;
}

absl::Status WriteInRowMajorOrder(const FileElements& stored, const Shape& shape, ByteSink write) {
  constexpr size_t kBufferBytes = 4 << 20;
  const std::vector<int64_t> offsets = ColumnMajorOffsets(shape);
  const size_t size = SizeOf(stored.dtype);
  const size_t row_bytes = offsets.size() * size;
  const int64_t at_once = std::max<int64_t>(kBufferBytes / row_bytes, 1);
  std::string rows;
  for (int64_t first = 0; first < shape.front(); first += at_once) {
    const int64_t end = std::min(first + at_once, shape.front());
    rows.resize((end - first) * row_bytes);
    for (size_t element = 0; element < offsets.size(); ++element) {
      size_t place = element * size;
      const auto spread = [&](std::string_view bytes) {
        for (size_t at = 0; at < bytes.size(); at += size, place += row_bytes)
          std::memcpy(&rows[place], &bytes[at], size);
        return absl::OkStatus();
      };
      LS_TRY(stored.ReadBytes({offsets[element] + first, offsets[element] + end}, spread));
    }
    LS_TRY(write(rows));
  }
  return absl::OkStatus();
}

class ArrayColumn : public StoredColumn {
 public:
  ArrayColumn(std::string path, Shape shape, FileElements stored, bool column_major,
              FileElements rows)
      : StoredColumn(std::move(path), std::move(shape)),
        stored_(std::move(stored)),
        column_major_(column_major),
        rows_(std::move(rows)),
        sample_elements_(sample_elements()) {}

  absl::Status Check(const ValueRule& rule) const override {
    const int64_t total = NumElements(shape());
    const bool takes_any_integer = rule.min <= -0x1p63 && rule.max >= 0x1p64;
    if (takes_any_integer && !IsFloating(stored_.dtype)) {
      // The bytes are still read, so that they have their first hashes.
      return stored_.ReadBytes({0, total}, [](std::string_view) { return absl::OkStatus(); });
    }
    constexpr int64_t kBlock = 4096;
    std::vector<double> block;
    for (int64_t first = 0; first < total; first += kBlock) {
      block.resize(std::min(kBlock, total - first));
      LS_TRY(stored_.Read<double>(first, block));
      for (int64_t i = 0; i < std::ssize(block); ++i) {
        if (rule.Allows(block[i])) continue;
        const int64_t sample =
            column_major_ ? (first + i) % shape().front() : (first + i) / sample_elements_;
        return Refuse(sample, 0, block[i], rule);
      }
    }
    return absl::OkStatus();
  }

  uint64_t Fingerprint() const override {
    const DType dtype = stored_.dtype;
    Hasher hasher;
    hasher.Add(absl::StrCat(DTypeName(dtype), " ", absl::StrJoin(shape(), ","),
                            stored_.big_endian && SizeOf(dtype) > 1 ? " big" : "",
                            column_major_ ? " columns" : "", "\n"));
    const auto add = [&](std::string_view bytes) {
      hasher.Add(bytes);
      return absl::OkStatus();
    };
    stored_.ReadBytes({0, NumElements(shape())}, add).IgnoreError();  // InputHealth keeps it.
    return hasher.hash();
  }

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    CHECK(sample >= 0 && sample < shape().front() && elements.end <= sample_elements_);
    return WithType(dtype, out, [&](auto* typed) {
      return rows_.Read(sample * sample_elements_ + elements.begin,
                        std::span(typed, elements.size()));
    });
  }

  std::optional<Levels> levels() const override {
    if (rows_.dtype != DType::kU8 || shape().size() != 4) return std::nullopt;
    const auto read = [this](int64_t sample, uint8_t* out) {
      const int64_t first = sample * sample_elements_;
      return rows_.ReadBytes({first, first + sample_elements_}, [&](std::string_view bytes) {
        std::memcpy(out, bytes.data(), bytes.size());
        out += bytes.size();
        return absl::OkStatus();
      });
    };
    return Levels{Levels::Tabulate(std::identity()), read};
  }

 private:
  FileElements stored_;
  bool column_major_;
  FileElements rows_;  // The same elements in row-major order.
  int64_t sample_elements_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Column>> OpenArrayColumn(const std::string& path, Shape shape,
                                                              FileElements stored,
                                                              bool column_major,
                                                              InputFiles& files) {
  FileElements rows = stored;
  if (column_major) {
    LS_TRY_ASSIGN(auto copy, files.Derive("rows of " + path, [&](ByteSink write) {
      return WriteInRowMajorOrder(stored, shape, write);
    }));
    rows.file = InputFile(std::move(copy));
    rows.offset = 0;
  }
  return std::make_shared<ArrayColumn>(path, std::move(shape), std::move(stored), column_major,
                                       std::move(rows));
}

}  // namespace lockstep
