// The formats text and tokens: windows on the bytes, or the tokens, of one or more files.

#include <glob.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/formats/format.h"
#include "core/data/formats/string_list.h"
#include "core/data/formats/text_encoding.h"
#include "core/data/formats/token_file.h"
#include "core/data/stored_column.h"
#include "core/tensor/convert.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxFiles = 25'000;  // Each is mapped, and Linux allows a process 65,530 maps.
constexpr int64_t kMaxHeldOpen = 128;

// The folders at the start of a pattern may have brackets in their names.
std::string EscapeExistingFolders(const fs::path& pattern) {
  fs::path folder = pattern.parent_path();
  for (std::error_code ignored; folder.has_relative_path() && !fs::is_directory(folder, ignored);) {
    folder = folder.parent_path();
  }
  return absl::StrReplaceAll(folder.string(),
                             {{"\\", "\\\\"}, {"[", "\\["}, {"*", "\\*"}, {"?", "\\?"}}) +
         pattern.string().substr(folder.string().size());
}

absl::Status ListFiles(const std::string& pattern, ByteSink add) {
  std::error_code ignored;
  if (fs::is_directory(pattern, ignored)) {
    return Invalid(pattern, " is a folder; name a file, or a pattern such as ",
                   (fs::path(pattern) / "train*").string());
  }
  if (fs::exists(pattern, ignored) || pattern.find_first_of("*?[") == std::string::npos) {
    return add(pattern);
  }
  glob_t found{};
  const absl::Cleanup release = [&] { globfree(&found); };
  glob(EscapeExistingFolders(pattern).c_str(), GLOB_NOSORT | GLOB_MARK, nullptr, &found);
  Strings paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::erase_if(paths, [](const std::string& path) { return path.ends_with('/'); });
  if (paths.empty()) {
    return Invalid("no file matches ", pattern, "; relative paths start at the current directory");
  }
  if (paths.size() > kMaxFiles) {
    return Invalid(pattern, " matches more than the limit of ", Plural(kMaxFiles, "file"),
                   "; join them into fewer");
  }
  std::ranges::sort(paths);
  for (const std::string& path : paths) LS_TRY(add(path));
  return absl::OkStatus();
}

struct Shard {
  std::string path;
  std::shared_ptr<const Mapping> file;
  TensorView tokens;
  Range samples;  // This file's samples, as numbered in the whole data set.
};

// What one pass finds in the tokens that samples use.
struct Summary {
  uint64_t hash = 0;
  int64_t largest = 0;
};

// Works in blocks of a fixed size, so that the compiler vectorizes the loop.
template <typename Token>
void Summarize(std::string_view bytes, Summary& summary) {
  Hasher hasher;
  Token largest = 0;
  for (std::array<Token, 4096> block; !bytes.empty();) {
    const std::string_view piece = bytes.substr(0, sizeof(block));
    if (piece.size() < sizeof(block)) block.fill(0);
    std::memcpy(block.data(), piece.data(), piece.size());
    for (const Token token : block) largest = token > largest ? token : largest;
    hasher.Add(piece);
    bytes.remove_prefix(piece.size());
  }
  summary = {Derive(Derive(summary.hash, sizeof(Token)), hasher.hash()),
             std::max<int64_t>(summary.largest, largest)};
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
      for (const Shard& shard : shards_) {
        const size_t size = SizeOf(shard.tokens.spec.dtype);
        (size == 1   ? Summarize<uint8_t>
         : size == 2 ? Summarize<uint16_t>
                     : Summarize<uint32_t>)({shard.tokens.data,
                                             (shard.samples.size() * length_ + 1) * size},
                                            summary_);
      }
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
    WithType(dtype, out, [&]<typename T>(T* typed) {
      ReadElements(shard->tokens, start + offset_ + elements.begin,
                   std::span<T>(typed, elements.size()));
    });
    return absl::OkStatus();
  }

  absl::Status Check(const ValueRule& rule) const override {
    const bool takes_all = rule.min <= 0 && corpus_->summary().largest <= rule.max;
    return takes_all ? absl::OkStatus() : Column::Check(rule);
  }

  std::string Locate(int64_t sample, int64_t element) const override {
    const auto [shard, start] = corpus_->Find(sample);
    return absl::StrCat(shard->path,
                        shard->tokens.spec.dtype == DType::kU8 ? ": byte " : ": token ",
                        start + offset_ + element, " (counting from 0)");
  }

  uint64_t Fingerprint() const override {
    return Derive(Derive(corpus_->summary().hash, sample_elements()), offset_);
  }

 private:
  std::shared_ptr<const Corpus> corpus_;
  int64_t offset_;
};

absl::StatusOr<Shard> OpenShard(const FormatContext& context, std::string_view path,
                                bool is_one_of_many) {
  Shard shard = {.path = std::string(path)};
  LS_TRY_ASSIGN(shard.file,
                At(context.source.origin, is_one_of_many ? context.files.MapOneOfMany(shard.path)
                                                         : context.files.Map(shard.path)));
  const std::string_view bytes = shard.file->bytes();
  shard.tokens = {{DType::kU8, {std::ssize(bytes)}}, shard.file->data()};
  if (context.source.format == "tokens") {
    LS_TRY_ASSIGN(shard.tokens, At(path, ParseTokenFile(bytes)));
  } else if (MarkedEncoding(bytes).value_or("UTF-8") != "UTF-8") {
    return Invalid(path, " is UTF-16, whose bytes are not those of a prompt; save it as UTF-8");
  }
  return shard;
}

}  // namespace

absl::StatusOr<Dataset> OpenTokens(const FormatContext& context) {
  const DataSource& source = context.source;
  const int64_t length = source.sequence_length;
  if (length < 1) return At(source.origin, Invalid("sequence_length must be at least 1"));
  LS_TRY_ASSIGN(const StringList paths,
                StringList::Derive(context.cache_key, context.files, [&](ByteSink add) {
                  return At(source.origin, ListFiles(source.path, add));
                }));
  std::vector<Shard> shards;
  Strings too_short;
  for (int64_t i = 0; i < paths.size(); ++i) {
    LS_TRY_ASSIGN(Shard shard, OpenShard(context, paths[i], paths.size() > kMaxHeldOpen));
    const int64_t first = shards.empty() ? 0 : shards.back().samples.end;
    shard.samples = {first, first + (shard.tokens.spec.elements() - 1) / length};
    if (shard.samples.size() > 0) {
      shards.push_back(std::move(shard));
    } else {
      too_short.push_back(shard.path);
    }
  }
  const std::string needed = Plural(length + 1, source.format == "text" ? "byte" : "token");
  if (shards.empty()) {
    return At(source.origin, Invalid(source.path, " is too short: a sample needs ", needed,
                                     " from one file; lower sequence_length"));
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
