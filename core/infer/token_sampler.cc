#include "core/infer/token_sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/base/random.h"

namespace lockstep {

int32_t TokenSampler::Draw(std::span<const float> logits, uint64_t index,
                           std::span<const int32_t> earlier) const {
  std::vector<double> scores(logits.begin(), logits.end());
  for (const int32_t token : earlier) {
    if (token >= std::ssize(logits)) continue;
    const double logit = logits[token];
    scores[token] = logit < 0 ? logit * repetition_penalty : logit / repetition_penalty;
  }
  const auto likeliest = std::ranges::max_element(scores);
  if (temperature == 0) return static_cast<int32_t>(likeliest - scores.begin());

  std::vector<int32_t> tokens(scores.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const int64_t allowed = top_k > 0 ? std::min(top_k, std::ssize(tokens)) : std::ssize(tokens);
  if (allowed < std::ssize(tokens) || top_p < 1 || min_p > 0) {
    std::ranges::partial_sort(tokens, tokens.begin() + allowed, {},
                              [&](int32_t token) { return std::pair(-scores[token], token); });
    tokens.resize(allowed);
  }
  // The likeliest token has a weight of 1.
  const auto weight = [&](int32_t token) {
    return std::exp((scores[token] - *likeliest) / temperature);
  };
  std::vector<double> ends(tokens.size());  // The cumulative weights of the tokens.
  double total = 0;
  for (size_t i = 0; i < tokens.size(); ++i) ends[i] = total += weight(tokens[i]);
  ends.erase(std::ranges::lower_bound(ends, top_p * total) + 1, ends.end());
  while (ends.size() > 1 && weight(tokens[ends.size() - 1]) < min_p) ends.pop_back();

  const double point = ends.back() * ToUnitInterval(Derive(seed, index));
  return tokens[std::ranges::lower_bound(ends, point) - ends.begin()];
}

}  // namespace lockstep
