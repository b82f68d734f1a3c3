#include "core/data/dataset.h"

#include <array>

#include "core/base/text.h"
#include "core/data/array_column.h"

namespace lockstep {
namespace {

class NormalizedColumn : public Column {
 public:
  static absl::StatusOr<std::unique_ptr<Column>> Wrap(std::unique_ptr<Column> raw,
                                                      const Normalization& normalization) {
    const int64_t channels = raw->shape().at(1);
    for (const Floats* list : {&normalization.mean, &normalization.std}) {
      if (list->size() == 1 || std::ssize(*list) == channels) continue;
      return At(normalization.origin,
                Invalid("normalize lists ", list->size(), " values, but ", raw->source(), " is ",
                        FormatShape(raw->shape()), "; give one value, or ", channels,
                        " for its channels or columns"));
    }
    return std::make_unique<NormalizedColumn>(std::move(raw), normalization);
  }

  NormalizedColumn(std::unique_ptr<Column> raw, Normalization normalization)
      : raw_(std::move(raw)),
        normalization_(std::move(normalization)),
        group_elements_(NumElements(SampleOf(raw_->shape())) /
                        std::max(std::ssize(normalization_.mean), std::ssize(normalization_.std))) {
  }

  const std::string& source() const override { return raw_->source(); }
  const Shape& shape() const override { return raw_->shape(); }
  uint64_t Fingerprint() const override { return raw_->Fingerprint(); }

  absl::Status Check(const ValueRule& rule) const override {
    if (rule.dtype == DType::kF32) return raw_->Check(rule);
    return At(normalization_.origin,
              Invalid("the model reads its inputs as ids, which cannot be normalized; remove "
                      "'normalize'"));
  }

  // In float64: values such as timestamps would lose their differences in float32.
  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    CHECK(dtype == DType::kF32);
    auto* next = static_cast<float*>(out);
    std::array<double, 1024> block;
    for (int64_t first = elements.begin; first < elements.end; first += std::ssize(block)) {
      const int64_t end = std::min(first + std::ssize(block), elements.end);
      LS_TRY(raw_->Read(sample, {first, end}, DType::kF64, block.data()));
      for (int64_t at = first; at < end;) {
        const int64_t group = at / group_elements_;
        const double mean = normalization_.mean[group % normalization_.mean.size()];
        const double scale = 1 / normalization_.std[group % normalization_.std.size()];
        for (const int64_t stop = std::min(end, (group + 1) * group_elements_); at < stop; ++at) {
          *next++ = static_cast<float>((block[at - first] - mean) * scale);
        }
      }
    }
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<Column> raw_;
  Normalization normalization_;
  int64_t group_elements_;  // A group is a run of a sample's elements that share a mean and std.
};

enum class Role { kInputs, kTargets };

absl::StatusOr<std::unique_ptr<Column>> OpenColumn(const DataSource& source, Role role,
                                                   InputFiles& files) {
  const std::string& path = role == Role::kInputs ? source.inputs : source.targets;
  LS_TRY_ASSIGN(auto file, At(source.origin, files.Map(path)));
  const bool is_idx = source.format == "idx";
  LS_TRY_ASSIGN(StoredArray array, At(path, (is_idx ? ParseIdx : ParseNpy)(file->bytes())));
  Shape& shape = array.view.spec.shape;
  if (shape.empty() || NumElements(shape) == 0) {
    return Invalid(path, ": its shape ", FormatShape(shape),
                   " holds no samples, or empty ones; the first axis must count them");
  }
  // Grey images get their channel, and lone numbers become one column.
  if (role == Role::kInputs && (shape.size() == 1 || (is_idx && shape.size() == 3))) {
    shape.insert(shape.begin() + 1, 1);
  }
  return MakeArrayColumn(path, std::move(file), std::move(array));
}

}  // namespace

absl::StatusOr<Dataset> OpenDataset(const DataSource& source,
                                    const std::optional<Normalization>& normalization,
                                    InputFiles& files) {
  if (source.format != "idx" && source.format != "npy") {
    return At(source.origin, Invalid("unknown format '", source.format, "'; use idx or npy"));
  }
  Dataset dataset;
  LS_TRY_ASSIGN(dataset.inputs, OpenColumn(source, Role::kInputs, files));
  LS_TRY_ASSIGN(dataset.targets, OpenColumn(source, Role::kTargets, files));
  if (const int64_t targets = dataset.targets->shape().front(); targets != dataset.size()) {
    return At(source.origin,
              Invalid(source.inputs, " has ", Plural(dataset.size(), "sample"), " but ",
                      source.targets, " has ", FormatCount(targets), "; name a matching pair"));
  }
  if (normalization) {
    LS_TRY_ASSIGN(dataset.inputs,
                  NormalizedColumn::Wrap(std::move(dataset.inputs), *normalization));
  }
  return dataset;
}

}  // namespace lockstep
