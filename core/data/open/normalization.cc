#include "core/data/open/normalization.h"

#include <array>
#include <cmath>

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/data/column_view.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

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
    // A mean cannot stand in for an id, so ids are checked unfilled.
    if (rule.dtype != DType::kF32) return stored().CheckSample(sample, rule);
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

  // The targets' fingerprint covers their statistics, because with others a resumed run would learn
  // something else.
  uint64_t Fingerprint() const override {
    if (role_ == Role::kInputs) return stored().Fingerprint();
    return Derive(
        Derive(stored().Fingerprint(), HashBytes(BytesOf(std::span(normalization_.mean)))),
        HashBytes(BytesOf(std::span(normalization_.std))));
  }

  absl::Status Check(const ValueRule& rule) const override {
    if (rule.dtype == DType::kF32 && (role_ == Role::kInputs || rule.has_no_upper_limit())) {
      return stored().Check(rule);
    }
    return At(normalization_.origin,
              Invalid(role_ == Role::kInputs
                          ? "the model reads its inputs as ids, which cannot be normalized; remove "
                            "'normalize'"
                          : "only the targets of a regression can be normalized; remove "
                            "'normalize_targets', or use the loss mse"));
  }

  // Scales in float64, because values such as timestamps would lose their differences in float32.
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

  std::optional<Levels> levels() const override {
    constexpr int64_t kMaxGroups = 64;  // With more, the table would not stay in a cache.
    const int64_t groups = sample_elements() / group_elements_;
    std::optional<Levels> levels = stored().levels();
    if (!levels || levels->groups() > 1 || groups > kMaxGroups) return std::nullopt;
    std::vector<float> scaled(groups * Levels::kCount);
    for (int64_t group = 0; group < groups; ++group)
      ScaleGroup(group, levels->values.data(), Levels::kCount, &scaled[group * Levels::kCount]);
    levels->values.assign(scaled.begin(), scaled.end());
    return levels;
  }

  void ScaleSample(float* values) const { Scale(values, {0, sample_elements()}, values); }

 private:
  template <typename T>
  void Scale(const T* in, Range elements, float* out) const {
    for (int64_t done = 0; done < elements.size();) {
      const int64_t group = (elements.begin + done) / group_elements_;
      const int64_t stop = std::min(elements.end, (group + 1) * group_elements_) - elements.begin;
      ScaleGroup(group, in + done, stop - done, out + done);
      done = stop;
    }
  }

  template <typename T>
  void ScaleGroup(int64_t group, const T* in, int64_t count, float* out) const {
    const double mean = normalization_.mean[group % normalization_.mean.size()];
    const double scale = 1 / normalization_.std[group % normalization_.std.size()];
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<float>((in[i] - mean) * scale);
  }

  Normalization normalization_;
  Role role_;
  int64_t group_elements_;  // A group is a run of a sample's elements that share a mean and std.
};

}  // namespace

std::shared_ptr<const Column> FillMissing(std::shared_ptr<const Column> stored, Floats fill) {
  return std::make_shared<FilledColumn>(std::move(stored), std::move(fill));
}

absl::Status Normalize(const Normalization& normalization, Role role, Dataset& dataset) {
  std::shared_ptr<const Column>& stored = role == Role::kInputs ? dataset.inputs : dataset.targets;
  const int64_t channels = stored->channels();
  for (const Floats* list : {&normalization.mean, &normalization.std}) {
    if (list->size() == 1 || std::ssize(*list) == channels) continue;
    return At(
        normalization.origin,
        Invalid(role == Role::kInputs ? "normalize" : "normalize_targets", " lists ", list->size(),
                " values, but ", stored->source(), " is ", FormatShape(stored->shape()),
                "; give one value, or ", channels, " for its channels or columns"));
  }
  const auto normalized = std::make_shared<NormalizedColumn>(stored, normalization, role);
  stored = normalized;
  ReadCrop& crops = role == Role::kInputs ? dataset.read_input_crop : dataset.read_target_crop;
  if (!crops) return absl::OkStatus();
  crops = [read = crops, normalized](int64_t sample, ChooseBox choose, DType dtype, void* out) {
    LS_TRY(read(sample, choose, dtype, out));
    if (dtype == DType::kF32) normalized->ScaleSample(static_cast<float*>(out));
    return absl::OkStatus();
  };
  return absl::OkStatus();
}

}  // namespace lockstep
