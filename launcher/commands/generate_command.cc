#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/resources.h"
#include "core/infer/predictor.h"
#include "core/infer/token_sampler.h"
#include "launcher/commands/commands.h"

namespace lockstep {
namespace {

using Tokens = std::vector<int32_t>;

constexpr int64_t kByteValues = 256;

absl::Status CheckOptions(const GenerateOptions& options) {
  if (options.prompt.has_value() == options.prompt_ids.has_value()) {
    return Invalid("give one of --prompt TEXT and --prompt-ids 1,2,3");
  }
  return absl::OkStatus();
}

absl::StatusOr<Tokens> ReadPrompt(const GenerateOptions& options) {
  Tokens tokens;
  for (const char byte : options.prompt.value_or("")) tokens.push_back(static_cast<uint8_t>(byte));
  const std::string ids = options.prompt_ids.value_or("");
  for (const std::string_view word :
       absl::StrSplit(ids, absl::ByAnyChar(", \n[]"), absl::SkipEmpty())) {
    if (absl::SimpleAtoi(word, &tokens.emplace_back())) continue;
    return Invalid("--prompt-ids: '", word, "' is not a token id; write ids as in 1,2,3");
  }
  if (tokens.empty())
    return Invalid("the prompt is empty; give the model at least one token to go on from");
  return tokens;
}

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

// Prints each token as it comes.
absl::Status Generate(Registry& registry, const JobOptions& options,
                      const GenerateOptions& generate) {
  LS_TRY(CheckOptions(generate));
  LS_TRY_ASSIGN(Tokens tokens, ReadPrompt(generate));
  LS_TRY_ASSIGN(const JobFile file, LoadJob(registry, options, RunWeights::kRequired));
  LS_TRY_ASSIGN(const auto predictor, LoadLanguageModel(registry, file));
  const Job& job = file.job;
  const Model& model = predictor->model();
  const int64_t scores = model.layers.back().output.back();
  int64_t choices = std::min(scores, static_cast<int64_t>(model.input_rule.max) + 1);
  if (generate.prompt) {
    if (job.data.train.format != "text" && scores != kByteValues) {
      return Invalid("--prompt is for models of bytes, and this one has ", scores,
                     " tokens; pass --prompt-ids, which tools/tokens.py encode makes from text");
    }
    choices = std::min(choices, kByteValues);
  }
  LS_TRY(At("the prompt", predictor->CheckIds(tokens)));
  const int64_t context = ContextLength(job, model);
  if (std::ssize(tokens) + generate.max_new_tokens.value_or(100) - 1 > context) {
    PrintNotes({absl::StrCat("the model sees only the last ", context, " tokens")});
  }
  const Attrs& config = job.model.config;
  const Ints ends = config.Has("eos_token_id") ? config.GetInts("eos_token_id") : Ints();
  const TokenSampler sampler = {generate.temperature.value_or(1), generate.top_k.value_or(0),
                                generate.seed.value_or(0)};

  std::cout << generate.prompt.value_or(absl::StrJoin(tokens, ",")) << std::flush;
  for (int64_t index = 0; index < generate.max_new_tokens.value_or(100) && std::cout; ++index) {
    const auto seen = std::span(tokens).last(std::min(context, std::ssize(tokens)));
    LS_TRY_ASSIGN(const Predictor::Output output,
                  predictor->Run({1, std::ssize(seen)}, seen.data()));
    tokens.push_back(sampler.Draw(std::span(output.values).last(scores).first(choices), index));
    if (generate.prompt) {
      std::cout << static_cast<char>(tokens.back()) << std::flush;
    } else {
      std::cout << "," << tokens.back() << std::flush;
    }
    if (std::ranges::count(ends, tokens.back()) > 0) break;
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
