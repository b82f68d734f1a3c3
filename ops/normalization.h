// Batch norm's statistics, for every back end's kernels. Ranks add up `sums`: the number of
// rows, each channel's sum, and each channel's sum of squares.

#ifndef LOCKSTEP_OPS_NORMALIZATION_H_
#define LOCKSTEP_OPS_NORMALIZATION_H_

#include <cstdint>

namespace lockstep {

struct Moments {
  float mean;
  float variance;
};

constexpr void WriteChannelSums(int64_t channel, int64_t channels, double rows, double mean,
                                double variance, double* sums) {
  if (channel == 0) sums[0] = rows;
  sums[1 + channel] = rows * mean;
  sums[1 + channels + channel] = rows * (variance + mean * mean);
}

// Returns the mean and the biased variance.
constexpr Moments MomentsOfChannel(int64_t channel, int64_t channels, const double* sums) {
  const double mean = sums[1 + channel] / sums[0];
  const double variance = sums[1 + channels + channel] / sums[0] - mean * mean;
  return {static_cast<float>(mean), static_cast<float>(variance < 0 ? 0 : variance)};
}

constexpr Moments UpdateChannel(int64_t channel, int64_t channels, const double* sums,
                                double momentum, Moments old) {
  const double count = sums[0];
  const double mean = sums[1 + channel] / count;
  const double deviations = sums[1 + channels + channel] - count * mean * mean;
  // A single value has no unbiased variance, so the running variance stays as it was.
  const double variance =
      count > 1 ? (deviations > 0 ? deviations : 0) / (count - 1) : old.variance;
  return {static_cast<float>(old.mean + momentum * (mean - old.mean)),
          static_cast<float>(old.variance + momentum * (variance - old.variance))};
}

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_NORMALIZATION_H_
