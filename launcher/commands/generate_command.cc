#include "core/base/text.h"
#include "core/data/formats/tokenizer_choice.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/prompter.h"
#include "launcher/commands/text_model.h"

namespace lockstep {
namespace {

constexpr int64_t kByteValues = 256;
constexpr int64_t kDefaultNewTokens = 100;

// A prompt goes in and out as the model's training data did.
absl::StatusOr<std::unique_ptr<Transcript>> BeginTranscript(const GenerateOptions& options,
                                                            const Tokenizer& tokenizer,
                                                            Strings& notes) {
  if (options.prompt_ids) return TranscriptOfIds(*options.prompt_ids);
  if (tokenizer.empty()) {
    if (!options.chat) return TranscriptOfBytes(*options.prompt);
    return Invalid("--chat needs a tokenizer, and this model has none; use --prompt alone");
  }
  LS_TRY_ASSIGN(Prompter prompter, Prompter::Start(tokenizer));
  if (!options.chat) return At("--prompt", prompter.Continue(*options.prompt));
  LS_TRY_ASSIGN(notes, prompter.BeginChat(options.system));
  const Prompter::Message question = {"user", *options.prompt};
  return At("--prompt", prompter.Answer({&question, 1}));
}

absl::Status CheckTakesBytes(const DataSpec& data, int64_t vocabulary_size) {
  if (data.train.format != "text" && data.tokenizes && vocabulary_size != kByteValues) {
    return Invalid("the model has ", Plural(vocabulary_size, "token"),
                   " but no tokenizer; name a folder "
                   "that has it with --set data.tokenizer=FOLDER, or pass --prompt-ids");
  }
  return CheckWeightsTakeBytes(data, vocabulary_size);
}

absl::Status Generate(Registry& registry, const JobOptions& options,
                      const GenerateOptions& generate) {
  if (generate.prompt.has_value() == generate.prompt_ids.has_value()) {
    return Invalid("give one of --prompt TEXT and --prompt-ids 1,2,3");
  }
  LS_TRY_ASSIGN(const TextJob job, TextJob::Read(registry, options));
  Strings notes;
  LS_TRY_ASSIGN(const auto transcript, BeginTranscript(generate, job.tokenizer, notes));
  const int64_t prompt_length = std::ssize(transcript->tokens());
  LS_TRY_ASSIGN(const Decoding decoding,
                ChooseDecoding(job.published, generate.decoding, prompt_length, kDefaultNewTokens));
  LS_TRY_ASSIGN(TextModel model, TextModel::Load(registry, job.file));
  if (generate.prompt && job.tokenizer.empty()) {
    LS_TRY(CheckTakesBytes(job.file.job.data, model.choices()));
    model.LimitChoices(kByteValues);
  }
  LS_TRY(model.CheckPrompt(*transcript));
  model.Announce(job.file.job.model);
  if (prompt_length + decoding.max_new_tokens - 1 > model.context())
    notes.push_back(absl::StrCat("the model sees only the last ", model.context(), " tokens"));
  PrintNotes(notes);

  std::cout << transcript->opening() << std::flush;
  LS_TRY_ASSIGN(const TextModel::Continuation written, model.Continue(*transcript, decoding));
  std::cout << "\n" << std::flush;
  if (generate.chat && written.end == TextModel::Continuation::End::kLength)
    PrintNotes({NoteOnCutAnswer(decoding)});
  return absl::OkStatus();
}

}  // namespace

ExitCode GenerateCommand(Registry& registry, const JobOptions& job,
                         const GenerateOptions& options) {
  return EndTextCommand(Generate(registry, job, options));
}

}  // namespace lockstep
