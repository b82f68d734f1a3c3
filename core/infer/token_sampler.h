#ifndef LOCKSTEP_CORE_INFER_TOKEN_SAMPLER_H_
#define LOCKSTEP_CORE_INFER_TOKEN_SAMPLER_H_

#include <cstdint>
#include <span>

namespace lockstep {

// Chooses a language model's next token. The settings have transformers' meanings, and apply in its
// order: the penalty, the temperature, top_k, top_p and min_p.
struct TokenSampler {
  // `logits` must be finite. The choice depends on them, the seed, `index` and the `earlier` tokens
  // alone.
  int32_t Draw(std::span<const float> logits, uint64_t index,
               std::span<const int32_t> earlier = {}) const;

  double temperature = 1;  // 0 always chooses the likeliest token, and the first one in a tie.
  int64_t top_k = 0;       // 0 allows all tokens.
  uint64_t seed = 0;
  double top_p = 1;  // Allows the fewest of the likeliest tokens that have this probability in all.
  double min_p = 0;  // Allows tokens with at least this share of the likeliest one's probability.
  double repetition_penalty = 1;  // Divides earlier tokens' logits, or multiplies negative ones.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_INFER_TOKEN_SAMPLER_H_
