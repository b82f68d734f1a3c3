#include "absl/strings/ascii.h"
#include "core/base/text.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/prompter.h"
#include "launcher/commands/text_model.h"
#include "launcher/commands/turn_reader.h"

namespace lockstep {
namespace {

constexpr int64_t kDefaultAnswerTokens = 2048;
constexpr std::string_view kClearCommand = "/clear";

// Each turn renders the whole conversation again, because a template may rewrite earlier turns. The
// model computes only the tokens from the first that has changed.
class Conversation {
 public:
  Conversation(Prompter prompter, TextModel model, Decoding decoding)
      : prompter_(std::move(prompter)), model_(std::move(model)), decoding_(std::move(decoding)) {}

  void Clear() { messages_.clear(); }

  // Prints the answer. After an error, or an interruption before any of the answer, the
  // conversation goes on without this question.
  absl::Status Ask(const std::string& question, absl::FunctionRef<bool()> gives_up) {
    std::vector<Prompter::Message> messages = messages_;
    messages.push_back({"user", question});
    LS_TRY_ASSIGN(const auto transcript, FitIntoContext(messages));
    const int64_t room = model_.context() - std::ssize(transcript->tokens()) + 1;
    Decoding decoding = decoding_;
    decoding.max_new_tokens = std::min(decoding.max_new_tokens, room);
    LS_TRY_ASSIGN(TextModel::Continuation answer, model_.Continue(*transcript, decoding, gives_up));
    std::cout << "\n" << std::flush;

    using enum TextModel::Continuation::End;
    if (answer.end == kLength) {
      PrintNotes({room > decoding_.max_new_tokens
                      ? NoteOnCutAnswer(decoding)
                      : "the answer was cut where it filled " + DescribeContext()});
    }
    if (answer.end == kInterrupted && answer.text.empty()) return absl::OkStatus();
    messages.push_back({"assistant", std::move(answer.text)});
    messages_ = std::move(messages);
    return absl::OkStatus();
  }

 private:
  std::string DescribeContext() const {
    return "the model's context of " + Plural(model_.context(), "token");
  }

  // Forgets the older half of the earlier turns until there is room for an answer. All that is left
  // must then be computed again, which forgetting one at a time would need at every turn.
  absl::StatusOr<std::unique_ptr<Transcript>> FitIntoContext(
      std::vector<Prompter::Message>& messages) {
    const int64_t for_answer = std::min(decoding_.max_new_tokens, model_.context() / 4);
    const int64_t turns = std::ssize(messages) / 2;
    for (int64_t kept = turns;; kept /= 2) {
      messages.erase(messages.begin(), messages.end() - (2 * kept + 1));
      LS_TRY_ASSIGN(auto transcript, prompter_.Answer(messages));
      const int64_t length = std::ssize(transcript->tokens());
      if (kept > 0 && length + for_answer > model_.context()) continue;
      if (length > model_.context()) {
        return Invalid("the message has ", Plural(length, "token"),
                       " with the template and any system message, which is more than ",
                       DescribeContext(), "; shorten it");
      }
      LS_TRY(model_.CheckPrompt(*transcript));
      if (kept < turns) {
        PrintNotes({absl::StrCat("the conversation has outgrown ", DescribeContext(),
                                 ", so it forgets the oldest ", Plural(turns - kept, "turn"))});
      }
      return transcript;
    }
  }

  Prompter prompter_;
  TextModel model_;
  Decoding decoding_;
  std::vector<Prompter::Message> messages_;  // Each turn is the user's and then the assistant's.
};

absl::StatusOr<Conversation> BeginConversation(Registry& registry, const JobOptions& options,
                                               const ChatOptions& chat) {
  LS_TRY_ASSIGN(const TextJob job, TextJob::Read(registry, options));
  if (job.tokenizer.empty()) {
    return Invalid("chat needs a tokenizer, and this model has none; use lockstep generate");
  }
  // A published max_length limits each answer, rather than the conversation.
  LS_TRY_ASSIGN(Decoding decoding, ChooseDecoding(job.published, chat.decoding, /*prompt_length=*/0,
                                                  kDefaultAnswerTokens));
  LS_TRY_ASSIGN(Prompter prompter, Prompter::Start(job.tokenizer));
  LS_TRY_ASSIGN(const Strings notes, prompter.BeginChat(chat.system));
  LS_TRY_ASSIGN(TextModel model, TextModel::Load(registry, job.file));
  model.Announce(job.file.job.model);
  PrintNotes(notes);
  return Conversation(std::move(prompter), std::move(model), std::move(decoding));
}

absl::Status Chat(Registry& registry, const JobOptions& options, const ChatOptions& chat) {
  LS_TRY_ASSIGN(Conversation conversation, BeginConversation(registry, options, chat));
  TurnReader reader;
  if (reader.is_interactive()) {
    std::cerr << "Ctrl-C stops an answer, " << kClearCommand
              << " starts again, and Ctrl-D leaves. End a line with \\ to add another.\n";
  }
  while (std::cout) {
    const absl::StatusOr<std::optional<std::string>> turn = reader.Next();
    if (turn.ok() && !*turn) break;
    absl::Status status = turn.status();
    if (turn.ok() && absl::StripAsciiWhitespace(**turn) == kClearCommand) {
      conversation.Clear();
    } else if (turn.ok()) {
      status = conversation.Ask(**turn, TurnReader::IsInterrupted);
    }
    if (!absl::IsInvalidArgument(status)) {
      LS_TRY(status);
    } else if (reader.is_interactive()) {
      PrintError(ExitCode::kBadInput, status);
    } else {
      return At(absl::StrCat("line ", reader.line(), " of the input"), status);
    }
  }
  return absl::OkStatus();
}

}  // namespace

ExitCode ChatCommand(Registry& registry, const JobOptions& job, const ChatOptions& options) {
  return EndTextCommand(Chat(registry, job, options));
}

}  // namespace lockstep
