#include "core/data/normalization.h"

#include <array>
#include <cmath>

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/column_view.h"
#include "core/data/formats/format.h"
#include "core/data/parallel.h"

namespace lockstep {
namespace {

int64_t CountChannels(const Column& column) {
  return column.shape().size() > 1 ? column.shape()[1] : 1;
}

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

// Threads only read. One adds, in the samples' order.
absl::StatusOr<std::vector<Moments>> FindMoments(const Column& column) {
  const int64_t total = column.shape().front();
  const int64_t count = column.decodes() ? std::min(total, kMaxDecodedForStatistics) : total;
  const int64_t elements = column.sample_elements();
  const int threads = ThreadsFor(column);
  const int64_t at_once = threads == 1 ? 1 : 2 * threads;
  std::vector<Moments> channels(CountChannels(column));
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

class FilledColumn : public ColumnView {
 public:
  FilledColumn(std::shared_ptr<const Column> stored, Floats fill)
      : ColumnView(std::move(stored)), fill_(std::move(fill)) {}

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    LS_TRY(stored().Read(sample, elements, dtype, out));
    WithType(dtype, out, [&]<typename T>(T* values) {
      for (int64_t i = 0; i < elements.size(); ++i) {
        if (std::isnan(values[i])) values[i] = static_cast<T>(fill_[elements.begin + i]);
      }
    });
    return absl::OkStatus();
  }

  absl::Status CheckSample(int64_t sample, const ValueRule& rule) const override {
    if (rule.dtype != DType::kF32) return stored().CheckSample(sample, rule);  // No id is a mean.
    return Column::CheckSample(sample, rule);  // NOLINT(bugprone-parent-virtual-call)
  }

 private:
  Floats fill_;
};

class NormalizedColumn : public ColumnView {
 public:
  NormalizedColumn(std::shared_ptr<const Column> raw, Normalization normalization, Role role)
      : ColumnView(std::move(raw)),
        normalization_(std::move(normalization)),
        role_(role),
        group_elements_(stored().sample_elements() / std::max(std::ssize(normalization_.mean),
                                                              std::ssize(normalization_.std))) {}

  // With other statistics for its targets, a resumed run would learn something else.
  uint64_t Fingerprint() const override {
    if (role_ == Role::kInputs) return stored().Fingerprint();
    return Derive(
        Derive(stored().Fingerprint(), HashBytes(BytesOf(std::span(normalization_.mean)))),
        HashBytes(BytesOf(std::span(normalization_.std))));
  }

  absl::Status Check(const ValueRule& rule) const override {
    if (rule.dtype == DType::kF32 && (role_ == Role::kInputs || rule.max == ValueRule().max)) {
      return stored().Check(rule);
    }
    return At(normalization_.origin,
              Invalid(role_ == Role::kInputs
                          ? "the model reads its inputs as ids, which cannot be normalized; remove "
                            "'normalize'"
                          : "only the targets of a regression can be normalized; remove "
                            "'normalize_targets', or use the loss mse"));
  }

  // In float64: values such as timestamps would lose their differences in float32.
  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    CHECK(dtype == DType::kF32);
    auto* values = static_cast<float*>(out);
    if (decodes()) {
      LS_TRY(stored().Read(sample, elements, dtype, values));
      Scale(values, elements, values);
      return absl::OkStatus();
    }
    std::array<double, 1024> block;
    for (int64_t first = elements.begin; first < elements.end; first += std::ssize(block)) {
      const Range piece = {first, std::min(first + std::ssize(block), elements.end)};
      LS_TRY(stored().Read(sample, piece, DType::kF64, block.data()));
      Scale(block.data(), piece, values + (first - elements.begin));
    }
    return absl::OkStatus();
  }

 private:
  template <typename T>
  void Scale(const T* in, Range elements, float* out) const {
    for (int64_t at = elements.begin; at < elements.end;) {
      const int64_t group = at / group_elements_;
      const double mean = normalization_.mean[group % normalization_.mean.size()];
      const double scale = 1 / normalization_.std[group % normalization_.std.size()];
      for (const int64_t stop = std::min(elements.end, (group + 1) * group_elements_); at < stop;
           ++at) {
        *out++ = static_cast<float>((*in++ - mean) * scale);
      }
    }
  }

  Normalization normalization_;
  Role role_;
  int64_t group_elements_;  // A group is a run of a sample's elements that share a mean and std.
};

}  // namespace

absl::StatusOr<Normalization> Measure(const Column& column, std::string_view recipe,
                                      InputFiles& files) {
  const auto write_pairs = [&](ByteSink write) -> absl::Status {
    LS_TRY_ASSIGN(const std::vector<Moments> channels, FindMoments(column));
    for (const Moments& channel : channels) {
      const std::array pair = {channel.mean(), channel.deviation()};
      LS_TRY(write(BytesOf(std::span<const double>(pair))));
    }
    return absl::OkStatus();
  };
  LS_TRY_ASSIGN(const auto file, files.Derive(absl::StrCat("statistics ", recipe), write_pairs));
  Normalization measured;
  for (const auto& [mean, deviation] : ValuesIn<std::array<double, 2>>(*file)) {
    measured.mean.push_back(mean);
    measured.std.push_back(deviation);
  }
  return measured;
}

std::shared_ptr<const Column> FillMissing(std::shared_ptr<const Column> stored, Floats fill) {
  return std::make_shared<FilledColumn>(std::move(stored), std::move(fill));
}

absl::StatusOr<std::shared_ptr<const Column>> Normalize(std::shared_ptr<const Column> stored,
                                                        const Normalization& normalization,
                                                        Role role) {
  const int64_t channels = CountChannels(*stored);
  for (const Floats* list : {&normalization.mean, &normalization.std}) {
    if (list->size() == 1 || std::ssize(*list) == channels) continue;
    return At(
        normalization.origin,
        Invalid(role == Role::kInputs ? "normalize" : "normalize_targets", " lists ", list->size(),
                " values, but ", stored->source(), " is ", FormatShape(stored->shape()),
                "; give one value, or ", channels, " for its channels or columns"));
  }
  return std::make_shared<NormalizedColumn>(std::move(stored), normalization, role);
}

}  // namespace lockstep
