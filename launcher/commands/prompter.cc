#include "launcher/commands/prompter.h"

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "launcher/python/tokenizing.h"

namespace lockstep {
namespace {

using TokenIds = std::vector<int32_t>;

// A token's text depends on its neighbours: a character may span several tokens, and a leading
// space is dropped at the start of a text. New tokens are therefore decoded after a few earlier
// ones, and are held back while they end inside a character.
class TextTranscript : public Transcript {
 public:
  TextTranscript(std::shared_ptr<Python> python, TokenIds prompt, std::string opening, bool is_chat)
      : Transcript(std::move(prompt), std::move(opening)),
        python_(std::move(python)),
        context_(is_chat ? tokens().size() : 0),
        shown_(tokens().size()) {}

 private:
  static constexpr std::string_view kUnfinished = "\uFFFD";  // What decoding makes of such an end.
  static constexpr size_t kLongestCharacter = 4;             // In bytes, and so in tokens.
  // Each token decodes all that are held back again, so their number needs a limit.
  static constexpr size_t kMostHeld = 32;

  absl::StatusOr<std::string> ShowLast(Place place) override {
    const size_t end = tokens().size() - (place == Place::kEndToken ? 1 : 0);
    const auto up_to = [&](size_t last) {
      const auto part = std::span(tokens()).subspan(context_, last - context_);
      return TokenIds(part.begin(), part.end());
    };
    const nlohmann::json arguments = {{"parts", std::array{up_to(shown_), up_to(end)}}};
    LS_TRY_ASSIGN(const Strings texts, python_->Call<Strings>("decode", arguments));
    const std::string_view before =
        absl::StripSuffix(texts.at(0), owes_character_ ? kUnfinished : "");
    std::string_view after = texts.at(1);
    const bool waits =
        place == Place::kInside && (after.size() <= before.size() || after.ends_with(kUnfinished));
    if (waits && end - shown_ < kMostHeld) return "";

    owes_character_ = waits && absl::ConsumeSuffix(&after, kUnfinished);
    context_ = waits ? end - kLongestCharacter : shown_;
    shown_ = end;
    size_t known = absl::FindLongestCommonPrefix(before, after).size();
    while (known < after.size() && (after[known] & 0xC0) == 0x80) --known;
    return std::string(after.substr(known));
  }

  std::shared_ptr<Python> python_;
  size_t context_;               // The first token that is decoded.
  size_t shown_;                 // The first token that has not been printed.
  bool owes_character_ = false;  // True if those before it end with a character that has not been.
};

}  // namespace

absl::StatusOr<Prompter> Prompter::Start(const Tokenizer& tokenizer) {
  LS_TRY_ASSIGN(Python python, StartTokenizer(tokenizer));
  return Prompter(std::make_shared<Python>(std::move(python)));
}

absl::StatusOr<std::unique_ptr<Transcript>> Prompter::Continue(const std::string& prompt) {
  LS_TRY_ASSIGN(TokenIds tokens,
                python_->Call<TokenIds>("encode", {{"prompt", absl::Base64Escape(prompt)}}));
  return std::make_unique<TextTranscript>(python_, std::move(tokens), prompt, /*is_chat=*/false);
}

absl::StatusOr<Strings> Prompter::BeginChat(const std::optional<std::string>& system) {
  system_ = system;
  if (!system) return python_->Call<Strings>("check_chat", {{"system", nullptr}});
  return At("--system",
            python_->Call<Strings>("check_chat", {{"system", absl::Base64Escape(*system)}}));
}

absl::StatusOr<std::unique_ptr<Transcript>> Prompter::Answer(std::span<const Message> messages) {
  std::vector<Strings> packed;
  if (system_) packed.push_back({"system", absl::Base64Escape(*system_)});
  for (const auto& [role, content] : messages)
    packed.push_back({role, absl::Base64Escape(content)});
  LS_TRY_ASSIGN(TokenIds tokens, python_->Call<TokenIds>("encode_chat", {{"messages", packed}}));
  return std::make_unique<TextTranscript>(python_, std::move(tokens), "", /*is_chat=*/true);
}

}  // namespace lockstep
