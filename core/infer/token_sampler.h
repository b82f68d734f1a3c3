#ifndef LOCKSTEP_CORE_INFER_TOKEN_SAMPLER_H_
#define LOCKSTEP_CORE_INFER_TOKEN_SAMPLER_H_

#include <cstdint>
#include <span>

namespace lockstep {

// Chooses a language model's next token.
struct TokenSampler {
  // `logits` must be finite. The choice depends on them, the seed and `index` alone.
  int32_t Draw(std::span<const float> logits, uint64_t index) const;

  double temperature = 1;  // 0 always chooses the likeliest token, and the first one in a tie.
  int64_t top_k = 0;       // 0 allows all tokens.
  uint64_t seed = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_INFER_TOKEN_SAMPLER_H_
