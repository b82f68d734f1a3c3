#include "launcher/commands/decoding.h"

#include <algorithm>
#include <cmath>

#include "core/base/params.h"
#include "core/base/text.h"
#include "core/model/model_spec.h"

namespace lockstep {
namespace {

// transformers samples from this many unless told otherwise, and omits defaults when it saves.
constexpr int64_t kTransformersTopK = 50;

Params AppliedSettings() {
  using enum ParamType;
  return {Optional("do_sample", kBool),
          Optional("temperature", kFloat, kNonNegative),
          Optional("top_k", kInt, kSizeOrZero),
          Optional("top_p", kFloat, kZeroToOne),
          Optional("min_p", kFloat, kZeroToOne),
          Optional("repetition_penalty", kFloat, kPositive),
          Optional("max_new_tokens", kInt, kSize),
          Optional("max_length", kInt, kSize)};
}

// Whether a setting that is not applied leaves the choice of tokens as it is.
bool ChangesNoToken(const std::string& key, const nlohmann::json& value) {
  const Patterns harmless = {{"_*", "transformers_version", "lockstep*", "???_token_id", "*cache*",
                              "*compile*", "output_*", "return_*", "*assistant*", "*_lookbehind",
                              "decoder_start_token_id", "length_penalty", "early_stopping",
                              "renormalize_logits", "remove_invalid_values", "low_memory"}};
  const Patterns off_at_one = {{"num_beam*", "num_return_sequences", "typical_p", "guidance_scale",
                                "encoder_repetition_penalty"}};
  if (Matches(harmless, key)) return true;
  if (Matches(off_at_one, key)) return value == 1;
  return value == false || (value == 0 && !key.ends_with("_id")) || value.empty();
}

absl::StatusOr<Attrs> ReadAppliedSettings(const nlohmann::json& settings) {
  const Params params = AppliedSettings();
  Attrs given;
  for (const auto& [key, value] : settings.items()) {
    if (std::ranges::count(params, key, &Param::name) == 0) {
      if (ChangesNoToken(key, value)) continue;
      return Invalid("generate does not implement '", key,
                     "'; remove it from this file, or generate with transformers");
    }
    given.Set(key, value.is_boolean()          ? Attr(value.get<bool>())
                   : value.is_number_integer() ? Attr(value.get<int64_t>())
                   : value.is_number()         ? Attr(value.get<double>())
                                               : Attr(value.dump()));
  }
  return CompleteAttrs(params, given);
}

// Published settings choose greedily unless they say otherwise, as in transformers.
bool IsSampled(const GenerationConfig& published, const Attrs& settings,
               const DecodingFlags& flags) {
  if (flags.temperature || flags.top_k || flags.top_p) return true;
  if (settings.Has("do_sample")) return settings.GetBool("do_sample");
  return published.path.empty() || flags.seed.has_value();
}

}  // namespace

absl::StatusOr<Decoding> ChooseDecoding(const GenerationConfig& published,
                                        const DecodingFlags& flags, int64_t prompt_length,
                                        int64_t default_new_tokens) {
  for (const auto& number : {flags.temperature, flags.top_p, flags.repetition_penalty}) {
    if (std::isfinite(number.value_or(0))) continue;
    return Invalid("--temperature, --top-p and --repetition-penalty must be finite numbers");
  }
  LS_TRY_ASSIGN(const Attrs settings, At(published.path, ReadAppliedSettings(published.settings)));
  const auto number = [&](const char* key, double fallback) {
    return settings.Has(key) ? settings.GetFloat(key) : fallback;
  };
  const auto count = [&](const char* key, int64_t fallback) {
    return settings.Has(key) ? settings.GetInt(key) : fallback;
  };
  const bool asks_to_sample = settings.Has("do_sample") && settings.GetBool("do_sample");
  const int64_t length = count("max_length", prompt_length + default_new_tokens);
  Decoding decoding = {
      {.temperature = flags.temperature.value_or(
           IsSampled(published, settings, flags) ? number("temperature", 1) : 0),
       .top_k = flags.top_k.value_or(count("top_k", asks_to_sample ? kTransformersTopK : 0)),
       .seed = flags.seed.value_or(0),
       .top_p = flags.top_p.value_or(number("top_p", 1)),
       .min_p = number("min_p", 0),
       .repetition_penalty = flags.repetition_penalty.value_or(number("repetition_penalty", 1))},
      TokenIdsIn(published.settings, "eos_token_id"),
      flags.max_new_tokens.value_or(count("max_new_tokens", length - prompt_length))};
  if (decoding.max_new_tokens > 0) return decoding;
  return Invalid(published.path, ": the prompt fills its max_length of ", length,
                 " tokens; pass --max-new-tokens");
}

std::string NoteOnCutAnswer(const Decoding& decoding) {
  return absl::StrCat("the answer was cut at ", Plural(decoding.max_new_tokens, "token"),
                      "; --max-new-tokens allows more");
}

}  // namespace lockstep
