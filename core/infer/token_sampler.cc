#include "core/infer/token_sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <ranges>
#include <vector>

#include "core/base/random.h"

namespace lockstep {
namespace {

struct Candidate {
  int32_t token;
  double weight;  // In proportion to its probability. The likeliest token's is 1.
};

// Gives the `count` likeliest tokens, in order.
std::vector<int32_t> FindLikeliest(std::span<const float> scores, int64_t count) {
  std::vector<int32_t> tokens(count);
  std::ranges::partial_sort_copy(
      std::views::iota(0, static_cast<int32_t>(scores.size())), tokens, [&](int32_t a, int32_t b) {
        return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
      });
  return tokens;
}

}  // namespace

int32_t TokenSampler::Draw(std::span<const float> logits, uint64_t index,
                           std::span<const int32_t> earlier) const {
  std::span<const float> scores = logits;
  std::vector<float> penalized;
  if (repetition_penalty != 1) {
    penalized.assign(logits.begin(), logits.end());
    for (const int32_t token : earlier) {
      if (token >= std::ssize(logits)) continue;
      const double logit = logits[token];
      const double score = logit < 0 ? logit * repetition_penalty : logit / repetition_penalty;
      penalized[token] = static_cast<float>(std::clamp<double>(score, -FLT_MAX, FLT_MAX));
    }
    scores = penalized;
  }
  const int32_t likeliest = FindLikeliest(scores, 1).front();
  if (temperature == 0) return likeliest;

  const int64_t count = top_k > 0 ? std::min(top_k, std::ssize(scores)) : std::ssize(scores);
  std::vector<Candidate> candidates;
  candidates.reserve(count);
  double total = 0;
  const auto weigh = [&](int32_t token) {
    const double weight = std::exp((double{scores[token]} - scores[likeliest]) / temperature);
    candidates.push_back({token, weight});
    total += weight;
  };
  if (count < std::ssize(scores)) {
    std::ranges::for_each(FindLikeliest(scores, count), weigh);
  } else {
    std::ranges::for_each(std::views::iota(0, static_cast<int32_t>(count)), weigh);
  }
  if (top_p < 1 || min_p > 0) {
    // The tokens below this share of what top_p leaves out cannot together reach into it. They are
    // most of a vocabulary, and are thus never sorted.
    const double least = std::max(min_p, (1 - top_p) * total / static_cast<double>(count));
    std::erase_if(candidates, [&](const Candidate& one) { return one.weight < least; });
    std::ranges::sort(candidates, {},
                      [](const Candidate& one) { return std::pair(-one.weight, one.token); });
  }
  // From here on, each weight includes those before it.
  double sum = 0;
  for (Candidate& one : candidates) one.weight = sum += one.weight;
  const auto reaching = [&](double point) {
    return *std::ranges::lower_bound(candidates, std::min(point, sum), {}, &Candidate::weight);
  };
  return reaching(reaching(top_p * total).weight * ToUnitInterval(Derive(seed, index))).token;
}

}  // namespace lockstep
