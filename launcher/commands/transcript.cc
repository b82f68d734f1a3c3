#include "launcher/commands/transcript.h"

#include <span>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "launcher/python/tokenizing.h"

namespace lockstep {
namespace {

using Tokens = std::vector<int32_t>;

class IdTranscript : public Transcript {
 public:
  explicit IdTranscript(const Tokens& prompt) : Transcript(prompt, absl::StrJoin(prompt, ",")) {}

 private:
  absl::StatusOr<std::string> ShowLast(Place /*place*/) override {
    return absl::StrCat(",", tokens().back());
  }
};

class ByteTranscript : public Transcript {
 public:
  ByteTranscript(Tokens prompt, std::string text)
      : Transcript(std::move(prompt), std::move(text)) {}

 private:
  absl::StatusOr<std::string> ShowLast(Place /*place*/) override {
    return std::string(1, static_cast<char>(tokens().back()));
  }
};

// A token's text depends on its neighbours: a character may span several tokens, and a leading
// space is dropped at the start of a text. New tokens are therefore decoded after some earlier
// ones.
class TextTranscript : public Transcript {
 public:
  TextTranscript(Python python, Tokens prompt, std::string opening, bool is_chat)
      : Transcript(std::move(prompt), std::move(opening)),
        python_(std::move(python)),
        context_(is_chat ? tokens().size() : 0),
        shown_(tokens().size()) {}

 private:
  absl::StatusOr<std::string> Decode(size_t end) {
    const std::span<const int32_t> part = std::span(tokens()).subspan(context_, end - context_);
    return python_.Call<std::string>("decode", {{"ids", Tokens(part.begin(), part.end())}});
  }

  absl::StatusOr<std::string> ShowLast(Place place) override {
    const size_t end = tokens().size() - (place == Place::kEndToken ? 1 : 0);
    LS_TRY_ASSIGN(const std::string before, Decode(shown_));
    LS_TRY_ASSIGN(const std::string after, Decode(end));
    const bool is_unfinished = after.size() <= before.size() || after.ends_with("\uFFFD");
    if (is_unfinished && place == Place::kInside) return "";
    context_ = std::exchange(shown_, end);
    return after.substr(absl::FindLongestCommonPrefix(before, after).size());
  }

  Python python_;
  size_t context_;  // The first token that is decoded.
  size_t shown_;    // The first token that has not been printed.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transcript>> TranscriptOfIds(const std::string& ids) {
  Tokens tokens;
  for (const std::string_view word :
       absl::StrSplit(ids, absl::ByAnyChar(", \n[]"), absl::SkipEmpty())) {
    if (absl::SimpleAtoi(word, &tokens.emplace_back())) continue;
    return Invalid("--prompt-ids: '", word, "' is not a token id; write ids as in 1,2,3");
  }
  return std::make_unique<IdTranscript>(tokens);
}

std::unique_ptr<Transcript> TranscriptOfBytes(const std::string& prompt) {
  Tokens tokens;
  for (const char byte : prompt) tokens.push_back(static_cast<uint8_t>(byte));
  return std::make_unique<ByteTranscript>(std::move(tokens), prompt);
}

absl::StatusOr<std::unique_ptr<Transcript>> TranscriptOfText(const Tokenizer& tokenizer,
                                                             const std::string& prompt,
                                                             bool is_chat) {
  LS_TRY_ASSIGN(Python python, StartTokenizer(tokenizer));
  const nlohmann::json arguments = {{"prompt", absl::Base64Escape(prompt)}, {"chat", is_chat}};
  LS_TRY_ASSIGN(Tokens tokens, At("--prompt", python.Call<Tokens>("encode", arguments)));
  return std::make_unique<TextTranscript>(std::move(python), std::move(tokens),
                                          is_chat ? "" : prompt, is_chat);
}

}  // namespace lockstep
