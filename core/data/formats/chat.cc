#include "core/data/formats/chat.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/base/text.h"
#include "core/data/formats/tokenized.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

constexpr int64_t kHeadWords = sizeof(ChatHead) / sizeof(uint32_t);

// Why a conversation is not trained on as it stands.
enum class Shortfall { kCut, kAnswersLate, kNoAnswer };

// The conversations that fall short in one way.
struct ShortfallCount {
  int64_t count = 0;
  int64_t first = 0;  // Where the first one's ChatHead starts, in words.
};

// A conversation that is trained on.
struct ChatEntry {
  int64_t start;   // Where its ChatHead starts, in words.
  int64_t length;  // How many inputs it has, and targets.
};

// What follows the entries in an index.
struct ChatSummary {
  int64_t conversations = 0;
  int64_t longest = 0;  // In inputs, before any cut.
  std::array<ShortfallCount, 3> shortfalls;

  ShortfallCount& of(Shortfall shortfall) { return shortfalls.at(static_cast<size_t>(shortfall)); }
};

ChatHead HeadAt(std::span<const uint32_t> words, int64_t start) {
  ChatHead head{};
  std::memcpy(&head, &words[start], sizeof(head));
  return head;
}

// Gives the place of the last trained token, or 0. Nothing predicts the first token.
int64_t LastTrained(std::span<const uint32_t> tokens) {
  int64_t place = std::ssize(tokens) - 1;
  while (place > 0 && (tokens[place] & ChatHead::kTrained) == 0) --place;
  return std::max<int64_t>(place, 0);
}

absl::Status WriteChatIndex(std::span<const uint32_t> words, size_t files, int64_t most,
                            ByteSink write) {
  ChatSummary summary;
  for (int64_t start = 0; start < std::ssize(words); ++summary.conversations) {
    const int64_t left = std::ssize(words) - start - kHeadWords;
    if (left < 0) return MalformedTokens();
    const ChatHead head = HeadAt(words, start);
    if (head.tokens > left || head.file >= files) return MalformedTokens();
    const auto tokens = words.subspan(start + kHeadWords, head.tokens);
    const int64_t whole = LastTrained(tokens);
    const ChatEntry entry = {start, whole > most ? LastTrained(tokens.first(most + 1)) : whole};
    if (entry.length > 0) LS_TRY(write(BytesOf(std::span(&entry, 1))));
    if (entry.length < whole || whole == 0) {
      ShortfallCount& alike = summary.of(entry.length > 0 ? Shortfall::kCut
                                         : whole > 0      ? Shortfall::kAnswersLate
                                                          : Shortfall::kNoAnswer);
      if (alike.count++ == 0) alike.first = start;
    }
    summary.longest = std::max(summary.longest, whole);
    start += kHeadWords + head.tokens;
  }
  return write(BytesOf(std::span(&summary, 1)));
}

// A source's conversations. They lie in derived files, which all of a machine's ranks share.
class Conversations {
 public:
  Conversations(Strings paths, std::shared_ptr<const Mapping> words,
                std::shared_ptr<const Mapping> index)
      : paths_(std::move(paths)), words_(std::move(words)), index_(std::move(index)) {}

  std::span<const ChatEntry> entries() const {
    return ValuesIn<ChatEntry>(*index_).first(summary_start() / sizeof(ChatEntry));
  }
  ChatSummary summary() const {
    ChatSummary summary;
    std::memcpy(&summary, index_->data() + summary_start(), sizeof(summary));
    return summary;
  }

  ChatHead HeadOf(int64_t start) const { return HeadAt(ValuesIn<uint32_t>(*words_), start); }
  // Gives one token more than the entry's length.
  std::span<const uint32_t> TokensOf(const ChatEntry& entry) const {
    return ValuesIn<uint32_t>(*words_).subspan(entry.start + kHeadWords, entry.length + 1);
  }
  std::string PlaceOf(int64_t start) const {
    const ChatHead head = HeadOf(start);
    return absl::StrCat(paths_[head.file], ":", head.line,
                        head.item > 0 ? absl::StrCat(" (item ", head.item, ")") : "");
  }

 private:
  size_t summary_start() const { return index_->bytes().size() - sizeof(ChatSummary); }

  Strings paths_;
  std::shared_ptr<const Mapping> words_;
  std::shared_ptr<const Mapping> index_;
};

class ChatColumn : public StoredColumn {
 public:
  enum class Kind { kInputs, kTargets, kLengths };

  ChatColumn(const FormatContext& context, std::shared_ptr<const Conversations> chats, Kind kind)
      : StoredColumn(context.source.path,
                     {std::ssize(chats->entries()),
                      kind == Kind::kLengths ? 1 : context.source.sequence_length}),
        chats_(std::move(chats)),
        kind_(kind),
        ignored_(context.spec.ignored_target) {}

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    const auto tokens = chats_->TokensOf(chats_->entries()[sample]);
    WithType(dtype, out, [&]<typename T>(T* typed) {
      for (int64_t i = 0; i < elements.size(); ++i)
        typed[i] = static_cast<T>(ValueAt(tokens, elements.begin + i));
    });
    return absl::OkStatus();
  }

  // The padding is left out, as it suits any model and may be far longer than the conversation.
  absl::Status CheckSample(int64_t sample, const ValueRule& rule) const override {
    const auto tokens = chats_->TokensOf(chats_->entries()[sample]);
    for (int64_t i = 0; i + 1 < std::ssize(tokens); ++i) {
      const auto value = static_cast<double>(ValueAt(tokens, i));
      if (!rule.Allows(value)) return Refuse(sample, i, value, rule);
    }
    return absl::OkStatus();
  }

  std::string Locate(int64_t sample, int64_t /*element*/) const override {
    return chats_->PlaceOf(chats_->entries()[sample].start);
  }

  uint64_t HashSample(int64_t sample) const override {
    return chats_->HeadOf(chats_->entries()[sample].start).hash;
  }

 private:
  int64_t ValueAt(std::span<const uint32_t> tokens, int64_t place) const {
    const int64_t length = std::ssize(tokens) - 1;
    if (kind_ == Kind::kLengths) return length;
    if (kind_ == Kind::kInputs) return place < length ? tokens[place] & ~ChatHead::kTrained : 0;
    if (place >= length || (tokens[place + 1] & ChatHead::kTrained) == 0) return ignored_;
    return tokens[place + 1] & ~ChatHead::kTrained;
  }

  std::shared_ptr<const Conversations> chats_;
  Kind kind_;
  int64_t ignored_;
};

absl::Status ReportShortfalls(const FormatContext& context, const Conversations& chats) {
  const DataSource& source = context.source;
  ChatSummary summary = chats.summary();
  const std::string limit = Plural(source.sequence_length, "token");
  const std::string advice =
      absl::StrCat("a sequence_length of ", summary.longest, " would hold them all");
  if (chats.entries().empty()) {
    if (summary.conversations == 0) return Invalid(source.path, " has no conversations");
    if (summary.of(Shortfall::kAnswersLate).count > 0)
      return Invalid("no answer in ", source.path, " begins within ", limit, "; ", advice);
    return Invalid("no conversation in ", source.path,
                   " has an answer to train on; each needs an assistant's turn after a prompt");
  }
  const auto note = [&](Shortfall shortfall, const char* verb, const auto&... reason) {
    const auto [count, first] = summary.of(shortfall);
    if (count == 0) return;
    context.notes.push_back(absl::StrCat(verb, FormatCount(count), " of ",
                                         Plural(summary.conversations, "conversation"), reason...,
                                         " (the first is ", chats.PlaceOf(first), ")"));
    if (shortfall != Shortfall::kNoAnswer) absl::StrAppend(&context.notes.back(), "; ", advice);
  };
  note(Shortfall::kCut, "cut ", " at ", limit);
  note(Shortfall::kAnswersLate, "left out ", " with no answer in the first ", limit);
  note(Shortfall::kNoAnswer, "left out ", " with no answer to train on");
  return absl::OkStatus();
}

absl::StatusOr<Conversations> ReadConversations(const FormatContext& context, Strings paths) {
  LS_TRY_ASSIGN(const TokenizedFiles ids, TokenizeFiles(context, TextForm::kChat, paths));
  if (ids.dtype != DType::kU32) return MalformedTokens();
  for (const std::string& note : ids.notes)
    context.notes.push_back(absl::StrCat(context.source.path, ": ", note));
  const auto write_index = [&](ByteSink write) {
    return WriteChatIndex(ValuesIn<uint32_t>(*ids.file).first(ids.count), paths.size(),
                          context.source.sequence_length, write);
  };
  LS_TRY_ASSIGN(auto index, context.files.Derive("index of " + context.cache_key, write_index));
  return Conversations(std::move(paths), ids.file, std::move(index));
}

// Counts the JSON objects that are not inside another, whether they are lines or an array's items.
absl::StatusOr<int64_t> CountOuterObjects(const InputFile& file) {
  int64_t count = 0;
  int64_t depth = 0;
  bool is_quoted = false;
  bool is_escaped = false;
  LS_TRY(file.Stream(0, file.size(), [&](std::string_view bytes) {
    for (const char c : bytes) {
      if (std::exchange(is_escaped, false)) continue;
      is_escaped = c == '\\';
      is_quoted = is_quoted != (c == '"');
      if (!is_quoted && c == '{' && depth++ == 0) ++count;
      if (!is_quoted && c == '}') --depth;
    }
    return absl::OkStatus();
  }));
  return count;
}

// Gives as many conversations as the files have. All are the same one, which fills a row. Its
// hash is 0, so that a split does not take them for copies.
absl::StatusOr<Conversations> AssumeFullConversations(const FormatContext& context, Strings paths) {
  const int64_t length = context.source.sequence_length;
  const auto write_words = [&](ByteSink write) {
    const ChatHead head = {.tokens = static_cast<uint32_t>(length + 1), .line = 1};
    LS_TRY(write(BytesOf(std::span(&head, 1))));
    for (int64_t i = 0; i <= length; ++i) LS_TRY(write(BytesOf(std::span(&ChatHead::kTrained, 1))));
    return absl::OkStatus();
  };
  const auto write_index = [&](ByteSink write) -> absl::Status {
    LS_TRY_ASSIGN(const auto files, At(context.source.origin, context.files.OpenAll(paths)));
    ChatSummary summary = {.longest = length};
    for (const InputFile& file : files) {
      LS_TRY_ASSIGN(const int64_t count, CountOuterObjects(file));
      summary.conversations += count;
    }
    const ChatEntry entry = {0, length};
    for (int64_t i = 0; i < summary.conversations; ++i)
      LS_TRY(write(BytesOf(std::span(&entry, 1))));
    return write(BytesOf(std::span(&summary, 1)));
  };
  LS_TRY_ASSIGN(auto words, context.files.Derive("full row " + context.cache_key, write_words));
  LS_TRY_ASSIGN(auto index, context.files.Derive("full rows " + context.cache_key, write_index));
  context.notes.push_back(absl::StrCat("there is no tokenizer, so each conversation in ",
                                       context.source.path, " is planned as a row of ",
                                       Plural(length, "token")));
  return Conversations(std::move(paths), std::move(words), std::move(index));
}

}  // namespace

absl::StatusOr<Dataset> OpenChat(const FormatContext& context) {
  const DataSpec& spec = context.spec;
  const DataSource& source = context.source;
  if (source.sequence_length < 1)
    return At(source.origin, Invalid("sequence_length must be at least 1"));
  const bool has_tokenizer = !context.record.tokenizer.empty();
  if (!has_tokenizer && !spec.plans_only) {
    return At(source.origin,
              Invalid("format: chat needs a tokenizer",
                      !spec.tokenizes ? "; remove 'tokenize: false'"
                                      : ", and the model comes with none; set data.tokenizer to a "
                                        "Hugging Face folder that has one"));
  }
  LS_TRY_ASSIGN(Strings paths, ListSourceFiles(context));
  LS_TRY_ASSIGN(Conversations opened, has_tokenizer
                                          ? ReadConversations(context, std::move(paths))
                                          : AssumeFullConversations(context, std::move(paths)));
  LS_TRY(At(source.origin, ReportShortfalls(context, opened)));
  const auto chats = std::make_shared<const Conversations>(std::move(opened));
  const auto column = [&](ChatColumn::Kind kind) {
    return std::make_shared<ChatColumn>(context, chats, kind);
  };
  return Dataset{.inputs = column(ChatColumn::Kind::kInputs),
                 .targets = column(ChatColumn::Kind::kTargets),
                 .fields = {{"lengths", DType::kI32, column(ChatColumn::Kind::kLengths)}}};
}

}  // namespace lockstep
