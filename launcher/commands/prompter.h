#ifndef LOCKSTEP_LAUNCHER_COMMANDS_PROMPTER_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_PROMPTER_H_

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/data/tokenizer.h"
#include "launcher/commands/transcript.h"

namespace lockstep {

class Python;

// Begins transcripts through a model's tokenizer and chat template. What they give to be printed
// never ends inside a character, and has no end token.
class Prompter {
 public:
  struct Message {
    std::string role;
    std::string content;
  };

  static absl::StatusOr<Prompter> Start(const Tokenizer& tokenizer);

  // The prompt is the transcript's opening.
  absl::StatusOr<std::unique_ptr<Transcript>> Continue(const std::string& prompt);

  // Checks that the chat template works, with this system message if there is one. It must come
  // before Answer, and gives notes for the user.
  absl::StatusOr<Strings> BeginChat(const std::optional<std::string>& system);
  // The messages follow the system's. The transcript has no opening, so only the answer is printed.
  absl::StatusOr<std::unique_ptr<Transcript>> Answer(std::span<const Message> messages);

 private:
  explicit Prompter(std::shared_ptr<Python> python) : python_(std::move(python)) {}

  std::shared_ptr<Python> python_;
  std::optional<std::string> system_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_PROMPTER_H_
