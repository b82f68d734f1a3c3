#include <algorithm>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/data/formats/tokenizer_choice.h"
#include "core/infer/predictor.h"
#include "core/train/outside_weights.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/decoding.h"
#include "launcher/commands/transcript.h"
#include "launcher/run/result.h"

namespace lockstep {
namespace {

constexpr int64_t kByteValues = 256;

absl::StatusOr<std::unique_ptr<Predictor>> LoadLanguageModel(const Registry& registry,
                                                             const JobFile& file) {
  const ModelSpec& spec = file.job.model;
  absl::Status unfit = Invalid(
      "generate needs a language model, which takes ids [N, L] and gives scores [N, L, ids]; for "
      "other models use predict");
  if (!spec.config.Has("vocab_size") &&
      std::ranges::count(spec.layers, "embedding", &LayerSpec::type) == 0) {
    return unfit;
  }
  LS_TRY_ASSIGN(auto predictor,
                Predictor::Create(registry, file.job,
                                  {file.device, file.threads.value_or(AvailableCores()), {1}}));
  const Shape& output = predictor->model().layers.back().output;
  if (output.size() != 2 || output[0] != 1) return unfit;
  return predictor;
}

// A model trained from scratch has learned nothing of positions past its samples' length.
int64_t ContextLength(const Job& job, const Model& model) {
  const int64_t most = model.max_positions.value_or(std::numeric_limits<int32_t>::max());
  const int64_t trained = job.data.train.sequence_length;
  return job.model.pretrained.empty() && trained > 0 ? std::min(most, trained) : most;
}

// A prompt goes in and out as the model's training data did.
absl::StatusOr<std::unique_ptr<Transcript>> BeginTranscript(const GenerateOptions& options,
                                                            const DataSpec& data,
                                                            const Tokenizer& tokenizer,
                                                            int64_t vocabulary_size) {
  if (options.prompt_ids) return TranscriptOfIds(*options.prompt_ids);
  if (!tokenizer.empty()) return TranscriptOfText(tokenizer, *options.prompt, options.chat);
  if (options.chat) {
    return Invalid("--chat needs a tokenizer, and this model has none; use --prompt alone");
  }
  if (data.train.format != "text" && data.tokenizes && vocabulary_size != kByteValues) {
    return Invalid("the model has ", Plural(vocabulary_size, "token"),
                   " but no tokenizer; name a folder "
                   "that has it with --set data.tokenizer=FOLDER, or pass --prompt-ids");
  }
  LS_TRY(CheckWeightsTakeBytes(data, vocabulary_size));
  return TranscriptOfBytes(*options.prompt);
}

// Prints each token as it comes.
absl::Status Generate(Registry& registry, const JobOptions& options,
                      const GenerateOptions& generate) {
  if (generate.prompt.has_value() == generate.prompt_ids.has_value()) {
    return Invalid("give one of --prompt TEXT and --prompt-ids 1,2,3");
  }
  LS_TRY_ASSIGN(const JobFile file, LoadJob(registry, options, RunWeights::kRequired));
  LS_TRY_ASSIGN(const auto predictor, LoadLanguageModel(registry, file));
  const Job& job = file.job;
  const Model& model = predictor->model();
  PrintNotes(NotesOnOverrides(job.model));
  InputFiles files;
  LS_TRY_ASSIGN(const Tokenizer tokenizer, ChooseTokenizer(job.data, /*trains=*/false, files));
  const int64_t scores = model.layers.back().output.back();
  int64_t choices = std::min(scores, static_cast<int64_t>(model.input_rule.max) + 1);
  LS_TRY_ASSIGN(const auto transcript, BeginTranscript(generate, job.data, tokenizer, choices));
  if (generate.prompt && tokenizer.empty()) choices = std::min(choices, kByteValues);

  const std::vector<int32_t>& tokens = transcript->tokens();
  if (tokens.empty()) {
    return Invalid("the prompt is empty; give the model at least one token to go on from");
  }
  LS_TRY(At("the prompt", predictor->CheckIds(tokens)));
  LS_TRY_ASSIGN(const GenerationConfig published, ReadGenerationConfig(job, tokenizer));
  LS_TRY_ASSIGN(const Decoding decoding, ChooseDecoding(published, generate, std::ssize(tokens)));
  SayWhichWeights(job.model);
  const int64_t context = ContextLength(job, model);
  if (std::ssize(tokens) + decoding.max_new_tokens - 1 > context) {
    PrintNotes({absl::StrCat("the model sees only the last ", context, " tokens")});
  }

  std::cout << transcript->opening() << std::flush;
  bool is_over = false;
  for (int64_t index = 0; !is_over && std::cout; ++index) {
    const auto seen = std::span(tokens).last(std::min(context, std::ssize(tokens)));
    LS_TRY_ASSIGN(const Predictor::Output output,
                  predictor->Run({1, std::ssize(seen)}, seen.data()));
    const int32_t token =
        decoding.sampler.Draw(std::span(output.values).last(scores).first(choices), index, tokens);
    const bool is_end = std::ranges::count(decoding.end_ids, token) > 0;
    is_over = is_end || index + 1 == decoding.max_new_tokens;
    using enum Transcript::Place;
    LS_TRY_ASSIGN(const std::string text, transcript->Add(token, is_end    ? kEndToken
                                                                 : is_over ? kLast
                                                                           : kInside));
    std::cout << text << std::flush;
  }
  std::cout << "\n";
  return absl::OkStatus();
}

}  // namespace

ExitCode GenerateCommand(Registry& registry, const JobOptions& job,
                         const GenerateOptions& options) {
  const absl::Status status = Generate(registry, job, options);
  if (status.ok()) return ExitCode::kDone;
  const bool is_input = absl::IsInvalidArgument(status) || absl::IsNotFound(status);
  return PrintError(is_input ? ExitCode::kBadInput : ExitCode::kFailed, status);
}

}  // namespace lockstep
