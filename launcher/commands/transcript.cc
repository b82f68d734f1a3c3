#include "launcher/commands/transcript.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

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

}  // namespace lockstep
