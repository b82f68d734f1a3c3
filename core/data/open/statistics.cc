#include "core/data/open/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/base/parallel.h"

namespace lockstep {
namespace {

// The sums are of differences from the first value, so that a large offset costs no precision.
class Moments {
 public:
  void Add(std::span<const double> values) {
    for (const double value : values) {
      if (!std::isfinite(value)) continue;
      if (count_++ == 0) first_ = value;
      sum_ += value - first_;
      squares_ += (value - first_) * (value - first_);
    }
  }

  double mean() const { return first_ + Average(sum_); }
  double deviation() const {
    return std::sqrt(std::max(0.0, Average(squares_) - Average(sum_) * Average(sum_)));
  }

 private:
  double Average(double total) const { return count_ > 0 ? total / count_ : 0; }

  int64_t count_ = 0;
  double first_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

// Several threads may read samples, but one adds them up in order, so the bits do not depend on the
// number of threads.
absl::StatusOr<std::vector<Moments>> FindMoments(const Column& column) {
  const int64_t total = column.shape().front();
  const int64_t count = column.decodes() ? std::min(total, kMaxDecodedForStatistics) : total;
  const int64_t elements = column.sample_elements();
  const int threads = ThreadsFor(column);
  const int64_t at_once = threads == 1 ? 1 : 2 * threads;
  std::vector<Moments> channels(column.channels());
  const int64_t run = elements / std::ssize(channels);
  std::vector<double> values(at_once * elements);
  for (int64_t first = 0; first < count; first += at_once) {
    const int64_t samples = std::min(at_once, count - first);
    LS_TRY(ParallelFor(samples, threads, [&](int64_t i) {
      const int64_t sample = count == total ? first + i : (first + i) * total / count;
      return column.Read(sample, {0, elements}, DType::kF64, &values[i * elements]);
    }));
    const double* next = values.data();
    for (int64_t i = 0; i < samples; ++i) {
      for (Moments& channel : channels) {
        channel.Add({next, next + run});
        next += run;
      }
    }
  }
  return channels;
}

}  // namespace

absl::StatusOr<Normalization> Measure(const Column& column, std::string_view cache_key,
                                      InputFiles& files) {
  const auto write_pairs = [&](ByteSink write) -> absl::Status {
    LS_TRY_ASSIGN(const std::vector<Moments> channels, FindMoments(column));
    for (const Moments& channel : channels) {
      const std::array pair = {channel.mean(), channel.deviation()};
      LS_TRY(write(BytesOf(std::span<const double>(pair))));
    }
    return absl::OkStatus();
  };
  LS_TRY_ASSIGN(const auto file, files.Derive(absl::StrCat("statistics ", cache_key), write_pairs));
  Normalization measured;
  for (const auto& [mean, deviation] : ValuesIn<std::array<double, 2>>(*file)) {
    measured.mean.push_back(mean);
    measured.std.push_back(deviation);
  }
  return measured;
}

}  // namespace lockstep
