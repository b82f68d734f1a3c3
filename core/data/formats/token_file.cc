#include "core/data/formats/token_file.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "core/base/text.h"
#include "core/data/formats/array_formats.h"
#include "core/tensor/convert.h"

namespace lockstep {
namespace {

struct HeaderKind {
  int64_t magic;
  int64_t version;
  DType dtype;
};
constexpr std::array<HeaderKind, 2> kHeaders = {
    {{20240520, 1, DType::kU16}, {20240801, 7, DType::kU32}}};
constexpr size_t kHeaderBytes = 1024;

// A file with no header is judged by its start, if that is long enough to tell.
constexpr size_t kFewestBytesJudged = 256;

int64_t WordAt(std::string_view head, int64_t index) {
  int64_t word = 0;
  ReadElements<int64_t>({{DType::kU32}, head.data() + 4 * index}, 0, {&word, 1});
  return word;
}

absl::StatusOr<TensorView> ParseWithHeader(std::string_view head, size_t file_bytes,
                                           const HeaderKind& kind) {
  if (file_bytes < kHeaderBytes) {
    return Invalid("the file is truncated inside its llm.c header; copy or save it again");
  }
  if (WordAt(head, 1) != kind.version) {
    return Invalid("its llm.c header has version ", WordAt(head, 1), ", but only ", kind.version,
                   " is read; write it again with llm.c's data scripts");
  }
  TensorView tokens = {{kind.dtype, {WordAt(head, 2)}}, head.data() + kHeaderBytes};
  const size_t present = file_bytes - kHeaderBytes;
  if (present == tokens.spec.bytes()) return tokens;
  return Invalid(present < tokens.spec.bytes() ? "the file is truncated: " : "",
                 "its llm.c header promises ", Plural(tokens.spec.elements(), "token"), " in ",
                 Plural(tokens.spec.bytes(), "byte"), ", but ", FormatCount(present),
                 " follow; copy or save it again");
}

// Tokens would have control characters among their bytes.
bool LooksLikeText(std::string_view start) {
  return std::ranges::none_of(
      start, [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); });
}

// If a file of 32-bit or 64-bit tokens is read as uint16, every second value is close to 0.
bool LooksLikeWiderTokens(std::string_view start) {
  constexpr int64_t kLargestVocabulary = 1 << 18;
  int64_t largest_half = 0;
  for (size_t i = 0; i < start.size() / 4; ++i) {
    if (WordAt(start, i) >= kLargestVocabulary) return false;
    largest_half = std::max(largest_half, WordAt(start, i) & 0xFFFF);
  }
  return largest_half >= 32;  // Otherwise the vocabulary may just be tiny.
}

absl::StatusOr<TensorView> ParseBare(std::string_view head, size_t file_bytes) {
  if (head.starts_with(kNpyMagic)) {
    return Invalid("this is a NumPy file; write it with array.astype(np.uint16).tofile(path)");
  }
  if (const auto start = head.substr(0, kTokenHeadBytes); start.size() >= kFewestBytesJudged) {
    if (LooksLikeText(start)) {
      return Invalid("this is text, not tokens; set format: text, or tokenize it first");
    }
    if (LooksLikeWiderTokens(start)) {
      return Invalid(
          "it seems to hold 32-bit or 64-bit numbers, but a file with no header is read as "
          "uint16; save it as that, or with llm.c's header");
    }
  }
  if (file_bytes % 2 != 0) {
    return Invalid("it has an odd number of bytes, so it is truncated or does not hold uint16 ",
                   "tokens; for plain text set format: text");
  }
  TensorView tokens = {{DType::kU16, {static_cast<int64_t>(file_bytes) / 2}}};
  tokens.data = head.data();
  return tokens;
}

}  // namespace

absl::StatusOr<TensorView> ParseTokenFile(std::string_view head, size_t file_bytes) {
  for (const HeaderKind& kind : kHeaders) {
    if (file_bytes >= 4 && WordAt(head, 0) == kind.magic)
      return ParseWithHeader(head, file_bytes, kind);
  }
  return ParseBare(head, file_bytes);
}

}  // namespace lockstep
