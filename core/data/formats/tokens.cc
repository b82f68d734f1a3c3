// The formats text and tokens: windows on the bytes, or the tokens, of one or more files.

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/formats/file_elements.h"
#include "core/data/formats/format.h"
#include "core/data/formats/text_encoding.h"
#include "core/data/formats/token_file.h"
#include "core/data/formats/tokenized.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

struct Shard {
  std::string path;
  FileElements tokens;
  int64_t count;
  Range samples;  // This file's samples, as numbered in the whole data set.
};

// What one pass finds in the tokens that samples use.
struct Summary {
  uint64_t hash = 0;
  int64_t largest = 0;
  absl::Status status;
};

// Works in blocks of a fixed size, so that the compiler vectorizes the loop.
template <typename Token>
int64_t LargestToken(std::string_view bytes) {
  Token largest = 0;
  for (std::array<Token, 4096> block; !bytes.empty();) {
    const std::string_view piece = bytes.substr(0, sizeof(block));
    if (piece.size() < sizeof(block)) block.fill(0);
    std::memcpy(block.data(), piece.data(), piece.size());
    for (const Token token : block) largest = token > largest ? token : largest;
    bytes.remove_prefix(piece.size());
  }
  return largest;
}

// Adds the first `count` tokens to the summary.
void Summarize(const FileElements& tokens, int64_t count, Summary& summary) {
  const size_t size = SizeOf(tokens.dtype);
  const auto largest = size == 1   ? LargestToken<uint8_t>
                       : size == 2 ? LargestToken<uint16_t>
                                   : LargestToken<uint32_t>;
  Hasher hasher;
  summary.status.Update(tokens.ReadBytes({0, count}, [&](std::string_view bytes) {
    summary.largest = std::max(summary.largest, largest(bytes));
    hasher.Add(bytes);
    return absl::OkStatus();
  }));
  summary.hash = Derive(Derive(summary.hash, size), hasher.hash());
}

// All the files of a source. The inputs and the targets share one Corpus, so that checks and
// fingerprints read the files only once.
class Corpus {
 public:
  Corpus(std::vector<Shard> shards, int64_t length) : shards_(std::move(shards)), length_(length) {}

  Shape shape() const { return {shards_.back().samples.end, length_}; }

  // Returns the sample's file, and its first token there.
  std::pair<const Shard*, int64_t> Find(int64_t sample) const {
    const Shard& shard = *std::ranges::partition_point(
        shards_, [&](const Shard& each) { return each.samples.end <= sample; });
    return {&shard, (sample - shard.samples.begin) * length_};
  }

  const Summary& summary() const {
    std::call_once(summarized_, [&] {
      for (const Shard& shard : shards_)
        Summarize(shard.tokens, shard.samples.size() * length_ + 1, summary_);
    });
    return summary_;
  }

 private:
  std::vector<Shard> shards_;
  int64_t length_;
  mutable std::once_flag summarized_;
  mutable Summary summary_;
};

// The inputs have an offset of 0, and the targets of 1.
class TokenColumn : public StoredColumn {
 public:
  TokenColumn(const std::string& path, std::shared_ptr<const Corpus> corpus, int64_t offset)
      : StoredColumn(path, corpus->shape()), corpus_(std::move(corpus)), offset_(offset) {}

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    const auto [shard, start] = corpus_->Find(sample);
    return WithType(dtype, out, [&](auto* typed) {
      return shard->tokens.Read(start + offset_ + elements.begin,
                                std::span(typed, elements.size()));
    });
  }

  absl::Status Check(const ValueRule& rule) const override {
    LS_TRY(corpus_->summary().status);
    const bool takes_all = rule.min <= 0 && corpus_->summary().largest <= rule.max;
    return takes_all ? absl::OkStatus() : Column::Check(rule);
  }

  std::string Locate(int64_t sample, int64_t element) const override {
    const auto [shard, start] = corpus_->Find(sample);
    return absl::StrCat(shard->path, shard->tokens.dtype == DType::kU8 ? ": byte " : ": token ",
                        start + offset_ + element, " (counting from 0)");
  }

  uint64_t Fingerprint() const override {
    return Derive(Derive(corpus_->summary().hash, sample_elements()), offset_);
  }

 private:
  std::shared_ptr<const Corpus> corpus_;
  int64_t offset_;
};

absl::StatusOr<Shard> OpenShard(const DataSource& source, const std::string& path,
                                const InputFile& file) {
  LS_TRY_ASSIGN(const std::string head, file.ReadHead(kTokenHeadBytes));
  TensorView tokens = {{DType::kU8, {static_cast<int64_t>(file.size())}}, head.data()};
  if (source.format == "tokens") {
    LS_TRY_ASSIGN(tokens, At(path, ParseTokenFile(head, file.size())));
  } else if (MarkedEncoding(head).value_or("UTF-8") != "UTF-8") {
    return Invalid(path, " is UTF-16, whose bytes are not those of a prompt; save it as UTF-8");
  }
  return Shard{path,
               {file, static_cast<size_t>(tokens.data - head.data()), tokens.spec.dtype},
               tokens.spec.elements()};
}

// Gives the ids of all the files in a row.
absl::StatusOr<Shard> OpenTokenized(const FormatContext& context, const Strings& paths) {
  LS_TRY_ASSIGN(const TokenizedFiles ids, TokenizeFiles(context, TextForm::kPlain, paths));
  return Shard{context.source.path, {InputFile(ids.file), 0, ids.dtype}, ids.count};
}

}  // namespace

absl::StatusOr<Dataset> OpenTokens(const FormatContext& context) {
  const DataSource& source = context.source;
  const int64_t length = source.sequence_length;
  if (length < 1) return At(source.origin, Invalid("sequence_length must be at least 1"));
  LS_TRY_ASSIGN(const Strings paths, ListSourceFiles(context));
  std::vector<Shard> shards;
  Strings too_short;
  const bool is_text = source.format == "text";
  const bool tokenizes = is_text && !context.record.tokenizer.empty();
  std::vector<InputFile> files;
  if (!tokenizes) {
    LS_TRY_ASSIGN(files, At(source.origin, context.files.OpenAll(paths)));
  }
  for (size_t i = 0; i < (tokenizes ? 1 : paths.size()); ++i) {
    LS_TRY_ASSIGN(Shard shard, tokenizes ? OpenTokenized(context, paths)
                                         : OpenShard(source, paths[i], files[i]));
    const int64_t first = shards.empty() ? 0 : shards.back().samples.end;
    shard.samples = {first, first + (shard.count - 1) / length};
    if (shard.samples.size() > 0) {
      shards.push_back(std::move(shard));
    } else {
      too_short.push_back(shard.path);
    }
  }
  const std::string needed = Plural(length + 1, is_text && !tokenizes ? "byte" : "token");
  if (shards.empty()) {
    return At(source.origin, Invalid(source.path, " is too short: a sample needs ", needed,
                                     tokenizes ? "" : " from one file", "; lower sequence_length"));
  }
  if (!too_short.empty()) {
    context.notes.push_back(absl::StrCat("left out ", Plural(std::ssize(too_short), "file"),
                                         " of fewer than ", needed, ", such as ", too_short[0]));
  }
  const auto corpus = std::make_shared<Corpus>(std::move(shards), length);
  return Dataset{.inputs = std::make_shared<TokenColumn>(source.path, corpus, 0),
                 .targets = std::make_shared<TokenColumn>(source.path, corpus, 1)};
}

}  // namespace lockstep
