#include "core/data/dataset.h"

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
        groups_(
            static_cast<int64_t>(std::max(normalization_.mean.size(), normalization_.std.size()))),
        group_elements_(NumElements(SampleOf(raw_->shape())) / groups_) {}

  const std::string& source() const override { return raw_->source(); }
  const Shape& shape() const override { return raw_->shape(); }

  absl::Status Check(const ValueRule& rule) const override {
    if (rule.dtype == DType::kF32) return raw_->Check(rule);
    return At(normalization_.origin,
              Invalid("the model reads its inputs as ids, which cannot be normalized; remove "
                      "'normalize'"));
  }

  absl::Status Read(int64_t sample, DType dtype, void* out) const override {
    CHECK(dtype == DType::kF32);
    LS_TRY(raw_->Read(sample, dtype, out));
    float* values = static_cast<float*>(out);
    for (int64_t group = 0; group < groups_; ++group, values += group_elements_) {
      const auto mean = static_cast<float>(normalization_.mean[group % normalization_.mean.size()]);
      const auto std = static_cast<float>(normalization_.std[group % normalization_.std.size()]);
      for (int64_t i = 0; i < group_elements_; ++i) values[i] = (values[i] - mean) / std;
    }
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<Column> raw_;
  Normalization normalization_;
  int64_t groups_;  // Runs of a sample's elements that share a mean and std.
  int64_t group_elements_;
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
                   " holds no samples; the first axis must count them");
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
