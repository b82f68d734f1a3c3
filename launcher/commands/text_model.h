// What `generate` and `chat` share.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_TEXT_MODEL_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_TEXT_MODEL_H_

#include <memory>
#include <string>

#include "core/infer/generator.h"
#include "launcher/commands/decoding.h"
#include "launcher/commands/transcript.h"

namespace lockstep {

// All of a language model but its weights, which take long to load.
struct TextJob {
  static absl::StatusOr<TextJob> Read(Registry& registry, const JobOptions& options);

  JobFile file;
  Tokenizer tokenizer;
  GenerationConfig published;
};

class TextModel {
 public:
  struct Continuation {
    enum class End { kEndToken, kLength, kInterrupted };

    std::string text;
    End end;
  };

  static absl::StatusOr<TextModel> Load(const Registry& registry, const JobFile& file);

  // The number of tokens that may be chosen, from id 0 on.
  int64_t choices() const { return choices_; }
  void LimitChoices(int64_t count) { choices_ = std::min(choices_, count); }
  // How many of a text's last tokens the model sees.
  int64_t context() const { return context_; }

  absl::Status CheckPrompt(const Transcript& transcript) const;
  // Says which weights are in use, and what else the user should know of the model.
  void Announce(const ModelSpec& spec) const;

  // Adds tokens to the transcript, and prints each one's text as it comes. It is interrupted when
  // `gives_up` says so, or when standard output fails.
  absl::StatusOr<Continuation> Continue(
      Transcript& transcript, const Decoding& decoding,
      absl::FunctionRef<bool()> gives_up = [] { return false; });

 private:
  std::unique_ptr<Generator> generator_;
  int64_t choices_ = 0;
  int64_t context_ = 0;
  uint64_t draws_ = 0;
};

// Prints the error, if it is one, and gives its exit status.
ExitCode EndTextCommand(const absl::Status& status);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_TEXT_MODEL_H_
