#include "core/infer/token_sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/base/random.h"

namespace lockstep {

int32_t TokenSampler::Draw(std::span<const float> logits, uint64_t index) const {
  const auto likeliest = std::ranges::max_element(logits);
  if (temperature == 0) return static_cast<int32_t>(likeliest - logits.begin());
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  if (top_k > 0 && top_k < std::ssize(tokens)) {
    std::ranges::partial_sort(tokens, tokens.begin() + top_k, {},
                              [&](int32_t token) { return std::pair(-logits[token], token); });
    tokens.resize(top_k);
  }
  std::vector<double> ends(tokens.size());  // The cumulative weights of the tokens.
  double total = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    ends[i] = total += std::exp((double{logits[tokens[i]]} - *likeliest) / temperature);
  }
  const double point = total * ToUnitInterval(Derive(seed, index));
  return tokens[std::ranges::lower_bound(ends, point) - ends.begin()];
}

}  // namespace lockstep
