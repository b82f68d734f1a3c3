#include "launcher/commands/text_model.h"

#include <algorithm>

#include "core/base/resources.h"
#include "core/data/formats/tokenizer_choice.h"
#include "core/train/outside_weights.h"
#include "launcher/run/result.h"

namespace lockstep {
namespace {

// A model trained from scratch has learned nothing of positions past its samples' length.
int64_t ContextLength(const Job& job, const Model& model) {
  const int64_t most = model.max_positions.value_or(std::numeric_limits<int32_t>::max());
  const int64_t trained = job.data.train.sequence_length;
  return job.model.pretrained.empty() && trained > 0 ? std::min(most, trained) : most;
}

}  // namespace

absl::StatusOr<TextJob> TextJob::Read(Registry& registry, const JobOptions& options) {
  LS_TRY_ASSIGN(JobFile file, LoadJob(registry, options, RunWeights::kRequired));
  LS_TRY(Generator::CheckTakesIds(file.job.model));
  InputFiles files;
  LS_TRY_ASSIGN(Tokenizer tokenizer, ChooseTokenizer(file.job.data, /*trains=*/false, files));
  LS_TRY_ASSIGN(GenerationConfig published, ReadGenerationConfig(file.job, tokenizer));
  return TextJob{std::move(file), std::move(tokenizer), std::move(published)};
}

absl::StatusOr<TextModel> TextModel::Load(const Registry& registry, const JobFile& file) {
  TextModel self;
  LS_TRY_ASSIGN(self.generator_,
                Generator::Create(registry, file.job,
                                  {file.device, file.threads.value_or(AvailableCores())}));
  const Model& model = self.generator_->loaded().model();
  self.choices_ = model.layers.back().output.back();
  self.LimitChoices(static_cast<int64_t>(model.input_rule.max) + 1);
  self.context_ = ContextLength(file.job, model);
  return self;
}

absl::Status TextModel::CheckPrompt(const Transcript& transcript) const {
  if (transcript.tokens().empty()) {
    return Invalid("the prompt is empty; give the model at least one token to go on from");
  }
  return At("the prompt", generator_->loaded().CheckIds(transcript.tokens()));
}

void TextModel::Announce(const ModelSpec& spec) const {
  PrintNotes(NotesOnOverrides(spec));
  SayWhichWeights(spec);
  if (const absl::Status& caching = generator_->caching(); !caching.ok()) {
    PrintNotes({absl::StrCat("the model computes the whole text again for each token, because ",
                             caching.message())});
  }
}

absl::StatusOr<TextModel::Continuation> TextModel::Continue(Transcript& transcript,
                                                            const Decoding& decoding,
                                                            absl::FunctionRef<bool()> gives_up) {
  using enum Transcript::Place;
  const std::vector<int32_t>& tokens = transcript.tokens();
  std::string text;
  for (int64_t count = 1; std::cout && !gives_up(); ++count) {
    const auto scores =
        generator_->Next(std::span(tokens).last(std::min(context_, std::ssize(tokens))), gives_up);
    if (absl::IsCancelled(scores.status())) break;
    LS_TRY(scores.status());
    const int32_t token = decoding.sampler.Draw(scores->first(choices_), draws_++, tokens);
    const Transcript::Place place = std::ranges::count(decoding.end_ids, token) > 0 ? kEndToken
                                    : count == decoding.max_new_tokens              ? kLast
                                                                                    : kInside;
    LS_TRY_ASSIGN(const std::string piece, transcript.Add(token, place));
    std::cout << piece << std::flush;
    text += piece;
    if (place == kInside) continue;
    return Continuation{std::move(text), place == kEndToken ? Continuation::End::kEndToken
                                                            : Continuation::End::kLength};
  }
  return Continuation{std::move(text), Continuation::End::kInterrupted};
}

ExitCode EndTextCommand(const absl::Status& status) {
  if (status.ok()) return ExitCode::kDone;
  const bool is_input = absl::IsInvalidArgument(status) || absl::IsNotFound(status);
  return PrintError(is_input ? ExitCode::kBadInput : ExitCode::kFailed, status);
}

}  // namespace lockstep
