#include "core/data/job_data.h"

#include "core/base/hash.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

absl::Status CheckSameSamples(const Column& train, const Column& eval, const std::string& origin) {
  const auto squeezed = [](const Column& column) {
    const Shape sample = SampleOf(column.shape());
    return sample == Shape{1} ? Shape{} : sample;
  };
  if (squeezed(train) == squeezed(eval)) return absl::OkStatus();
  return At(origin, Invalid(eval.source(), " is ", FormatShape(eval.shape()), " but ",
                            train.source(), " is ", FormatShape(train.shape()),
                            "; they may differ only in the number of samples"));
}

// A loss over no targets is undefined, and reporting 0 would look like success.
absl::Status CheckSomeTargetCounts(const Column& targets, const ValueRule& rule) {
  if (!rule.exception) return absl::OkStatus();
  const ValueRule only_ignored = {.min = *rule.exception, .max = *rule.exception};
  if (!targets.Check(only_ignored).ok()) return absl::OkStatus();
  return Invalid(targets.source(), ": every target is ", FormatNumber(*rule.exception),
                 ", which the loss ignores; check the file and ignore_index");
}

}  // namespace

DataSpec::File DataSpec::FileOf(std::string_view fingerprint) const {
  const DataSource& source = fingerprint.starts_with("data.eval") && eval ? *eval : train;
  return {source.origin, fingerprint.ends_with("inputs") ? source.inputs : source.targets};
}

absl::StatusOr<JobData> JobData::Open(const DataSpec& spec, uint64_t /*seed*/, bool trains,
                                      InputFiles& files) {
  JobData data;
  if (trains) {
    LS_TRY_ASSIGN(data.train, OpenDataset(spec.train, spec.normalize, files));
  } else if (!spec.eval) {
    return At(spec.train.origin, Invalid("there is nothing to evaluate on; add data.eval"));
  }
  if (spec.eval) {
    LS_TRY_ASSIGN(data.eval, OpenDataset(*spec.eval, spec.normalize, files));
  }
  if (data.train && data.eval) {
    LS_TRY(CheckSameSamples(*data.train->inputs, *data.eval->inputs, spec.eval->origin));
    LS_TRY(CheckSameSamples(*data.train->targets, *data.eval->targets, spec.eval->origin));
  }
  return data;
}

absl::Status JobData::Check(const ValueRule& inputs, const ValueRule& targets) const {
  for (const std::optional<Dataset>* dataset : {&train, &eval}) {
    if (!*dataset) continue;
    LS_TRY((*dataset)->targets->Check(targets));
    LS_TRY(CheckSomeTargetCounts(*(*dataset)->targets, targets));
    LS_TRY((*dataset)->inputs->Check(inputs));
  }
  return absl::OkStatus();
}

std::map<std::string, std::string> JobData::Fingerprints() const {
  std::map<std::string, std::string> fingerprints;
  for (const auto& [key, dataset] : {std::pair{"data.train", &train}, {"data.eval", &eval}}) {
    if (!*dataset) continue;
    fingerprints[absl::StrCat(key, ".inputs")] = FormatHash((*dataset)->inputs->Fingerprint());
    fingerprints[absl::StrCat(key, ".targets")] = FormatHash((*dataset)->targets->Fingerprint());
  }
  return fingerprints;
}

}  // namespace lockstep
