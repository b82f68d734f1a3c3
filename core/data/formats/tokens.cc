// The formats text and tokens: windows on the bytes, or the tokens, of one or more files.

#include <glob.h>

#include <algorithm>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/formats/format.h"
#include "core/data/formats/string_list.h"
#include "core/data/formats/token_file.h"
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
  Range samples;  // Of the whole data set.
};
using Shards = std::vector<Shard>;

// Sample i of a file is its tokens from i * length + offset on.
class TokenColumn : public StoredColumn {
 public:
  TokenColumn(const DataSource& source, std::shared_ptr<const Shards> shards, int64_t offset)
      : StoredColumn(source.path, {shards->back().samples.end, source.sequence_length}),
        shards_(std::move(shards)),
        offset_(offset) {}

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    const auto [shard, start] = Find(sample);
    WithType(dtype, out, [&]<typename T>(T* typed) {
      ReadElements(shard->tokens, start + elements.begin, std::span<T>(typed, elements.size()));
    });
    return absl::OkStatus();
  }

  absl::Status Check(const ValueRule& rule) const override {
    const bool is_text = shards_->front().tokens.spec.dtype == DType::kU8;
    return is_text && rule.min <= 0 && rule.max >= 255 ? absl::OkStatus() : Column::Check(rule);
  }

  std::string Locate(int64_t sample, int64_t element) const override {
    const auto [shard, start] = Find(sample);
    return absl::StrCat(shard->path,
                        shard->tokens.spec.dtype == DType::kU8 ? ": byte " : ": token ",
                        start + element, " (counting from 0)");
  }

  uint64_t Fingerprint() const override {
    uint64_t hash = Derive(length(), offset_);
    for (const Shard& shard : *shards_) {
      const size_t size = SizeOf(shard.tokens.spec.dtype);
      const std::string_view used(shard.tokens.data + offset_ * size,
                                  shard.samples.size() * length() * size);
      hash = Derive(Derive(hash, size), HashBytes(used));
    }
    return hash;
  }

 private:
  int64_t length() const { return shape()[1]; }

  std::pair<const Shard*, int64_t> Find(int64_t sample) const {
    const Shard& shard = *std::ranges::partition_point(
        *shards_, [&](const Shard& each) { return each.samples.end <= sample; });
    return {&shard, (sample - shard.samples.begin) * length() + offset_};
  }

  std::shared_ptr<const Shards> shards_;
  int64_t offset_;
};

absl::StatusOr<Shard> OpenShard(const FormatContext& context, std::string_view path,
                                bool is_one_of_many) {
  Shard shard = {.path = std::string(path)};
  LS_TRY_ASSIGN(shard.file,
                At(context.source.origin, is_one_of_many ? context.files.MapOneOfMany(shard.path)
                                                         : context.files.Map(shard.path)));
  const std::string_view bytes = shard.file->bytes();
  shard.tokens = {{DType::kU8, {std::ssize(bytes)}}, bytes.data()};
  if (context.source.format == "tokens") {
    LS_TRY_ASSIGN(shard.tokens, At(path, ParseTokenFile(bytes)));
  }
  return shard;
}

}  // namespace

absl::StatusOr<Dataset> OpenTokens(const FormatContext& context) {
  const DataSource& source = context.source;
  const int64_t length = source.sequence_length;
  if (length < 1) return At(source.origin, Invalid("sequence_length must be at least 1"));
  LS_TRY_ASSIGN(const StringList paths,
                StringList::Derive(context.recipe, context.files, [&](ByteSink add) {
                  return At(source.origin, ListFiles(source.path, add));
                }));
  const auto shards = std::make_shared<Shards>();
  Strings too_short;
  for (int64_t i = 0; i < paths.size(); ++i) {
    LS_TRY_ASSIGN(Shard shard, OpenShard(context, paths[i], paths.size() > kMaxHeldOpen));
    const int64_t first = shards->empty() ? 0 : shards->back().samples.end;
    shard.samples = {first, first + (shard.tokens.spec.elements() - 1) / length};
    if (shard.samples.size() > 0) {
      shards->push_back(std::move(shard));
    } else {
      too_short.push_back(shard.path);
    }
  }
  const std::string needed = Plural(length + 1, source.format == "text" ? "byte" : "token");
  if (shards->empty()) {
    return At(source.origin, Invalid(source.path, " is too short: a sample needs ", needed,
                                     " from one file; lower sequence_length"));
  }
  if (!too_short.empty()) {
    context.notes.push_back(absl::StrCat("left out ", Plural(std::ssize(too_short), "file"),
                                         " of fewer than ", needed, ", such as ", too_short[0]));
  }
  return Dataset{.inputs = std::make_shared<TokenColumn>(source, shards, 0),
                 .targets = std::make_shared<TokenColumn>(source, shards, 1)};
}

}  // namespace lockstep
