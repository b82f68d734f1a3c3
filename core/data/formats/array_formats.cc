#include "core/data/formats/array_formats.h"

#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/tensor/convert.h"

namespace lockstep {
namespace {

constexpr size_t kMaxAxes = 64;  // NumPy's own limit.

std::optional<DType> IdxType(std::string_view file) {
  using enum DType;
  const std::map<char, DType> types = {{0x08, kU8},  {0x09, kI8},  {0x0B, kI16},
                                       {0x0C, kI32}, {0x0D, kF32}, {0x0E, kF64}};
  if (file.size() < 4 || file[0] != 0 || file[1] != 0 || !types.contains(file[2])) return {};
  return types.at(file[2]);
}

absl::Status WrongFormat(std::string_view file, std::string_view expected) {
  if (file.empty()) return Invalid("the file is empty; copy or save it again");
  std::string_view advice = "check the path and the format";
  if (file.starts_with(kNpyMagic)) advice = "it is a NumPy file, so set format: npy";
  if (IdxType(file)) advice = "it is an IDX file, so set format: idx";
  if (file.starts_with("PK")) advice = "it is a zip or .npz archive; write each array with np.save";
  return Invalid("this is not ", expected, " file: ", advice);
}

absl::Status TruncatedHeader() {
  return Invalid("the file is truncated inside its header; copy or save it again");
}

absl::StatusOr<StoredArray> AttachData(StoredArray array, const char* data, size_t present) {
  const TensorSpec& spec = array.view.spec;
  if (spec.shape.size() > kMaxAxes) {
    return Invalid("its header is damaged: it claims more than ", kMaxAxes, " axes");
  }
  LS_TRY(CheckShape(spec.shape));
  const size_t bytes = spec.bytes() * (array.is_extended ? 2 : 1);
  if (present < bytes) {
    const size_t sample_bytes = bytes / (spec.shape.empty() ? 1 : spec.shape[0]);
    return Invalid("the file is truncated in sample ", present / sample_bytes, ": ",
                   FormatSpec(spec), " needs ", Plural(bytes, "byte"), " but it holds ",
                   FormatCount(present), "; copy or save it again");
  }
  if (present > bytes) {
    return Invalid("the file has ", Plural(present - bytes, "byte"), " after its ",
                   FormatSpec(spec), " array; save one array to a file");
  }
  array.view.data = data;
  return array;
}

// The text of `key`'s value in a Python dict, up to the first of `ends`.
std::string_view DictValue(std::string_view dict, std::string_view key, std::string_view ends) {
  size_t at = dict.find(key);
  if (at != std::string_view::npos) at = dict.find(':', at);
  if (at == std::string_view::npos) return "";
  dict.remove_prefix(at + 1);
  return absl::StripAsciiWhitespace(dict.substr(0, dict.find_first_of(ends)));
}

absl::Status ParseNpyType(std::string_view descr, StoredArray& array) {
  TensorView& view = array.view;
  if (descr == "'<f16'") {
    view.spec.dtype = DType::kF64;
    array.is_extended = true;
    return absl::OkStatus();
  }
  using enum DType;
  const std::map<std::string_view, DType> types = {
      {"b1", kBool}, {"u1", kU8},  {"i1", kI8},  {"u2", kU16}, {"i2", kI16}, {"u4", kU32},
      {"i4", kI32},  {"u8", kU64}, {"i8", kI64}, {"f2", kF16}, {"f4", kF32}, {"f8", kF64}};
  // A quoted byte order and type, as in '<f4'.
  const auto found = descr.size() == 5 ? types.find(descr.substr(2, 2)) : types.end();
  if (found == types.end()) {
    const bool is_text = descr.find_first_of("US") == 2;
    return Invalid("its dtype ", descr.starts_with("[") ? "(a record)" : descr.substr(0, 40),
                   " is not a plain number; ",
                   is_text ? "number the labels with np.unique(y, return_inverse=True)[1]"
                           : "save it with np.save(path, array.astype(np.float32))");
  }
  view.spec.dtype = found->second;
  view.big_endian = descr[1] == '>';
  return absl::OkStatus();
}

absl::StatusOr<StoredArray> ParseNpyDict(std::string_view dict) {
  absl::Status damaged = Invalid("its header is damaged; save it again with np.save");
  const std::string_view descr = DictValue(dict, "descr", ",}");
  const std::string_view order = DictValue(dict, "fortran_order", ",}");
  std::string_view sizes = DictValue(dict, "shape", ")");
  if (descr.empty()) return damaged;
  StoredArray array = {.column_major = order == "True"};
  LS_TRY(ParseNpyType(descr, array));
  if ((order != "True" && order != "False") || !absl::ConsumePrefix(&sizes, "(")) return damaged;
  for (const std::string_view size : absl::StrSplit(sizes, ',', absl::SkipWhitespace())) {
    // Python 2 wrote sizes as 10L.
    if (!absl::SimpleAtoi(absl::StripSuffix(size, "L"), &array.view.spec.shape.emplace_back())) {
      return damaged;
    }
  }
  return array;
}

}  // namespace

absl::StatusOr<StoredArray> ParseIdx(std::string_view head, size_t file_bytes) {
  const std::optional<DType> dtype = IdxType(head);
  if (!dtype) return WrongFormat(head, "an IDX");
  Shape shape(static_cast<uint8_t>(head[3]));
  const size_t data_start = 4 + 4 * shape.size();
  if (head.size() < data_start) return TruncatedHeader();
  ReadElements<int64_t>({{DType::kU32}, head.data() + 4, /*big_endian=*/true}, 0, shape);
  return AttachData({{.spec = {*dtype, shape}, .big_endian = true}}, head.data() + data_start,
                    file_bytes - data_start);
}

absl::StatusOr<StoredArray> ParseNpy(std::string_view head, size_t file_bytes) {
  const size_t unseen = file_bytes - head.size();
  if (!absl::ConsumePrefix(&head, kNpyMagic)) return WrongFormat(head, "a NumPy");
  if (head.size() < 6) return TruncatedHeader();
  const int version = static_cast<uint8_t>(head[0]);
  if (version < 1 || version > 3) {
    return Invalid("NumPy format version ", version, " is unknown; versions 1 to 3 are read");
  }
  const DType length_type = version == 1 ? DType::kU16 : DType::kU32;
  int64_t length = 0;
  ReadElements<int64_t>({{length_type}, head.data() + 2}, 0, {&length, 1});
  head.remove_prefix(2 + SizeOf(length_type));
  if (std::ssize(head) < length) return TruncatedHeader();
  LS_TRY_ASSIGN(StoredArray array, ParseNpyDict(head.substr(0, length)));
  return AttachData(std::move(array), head.data() + length, unseen + head.size() - length);
}

}  // namespace lockstep
