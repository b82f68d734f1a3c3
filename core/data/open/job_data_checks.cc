// The passes over opened data: whether the model can take it, and whether it has changed.

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/open/augmentation.h"
#include "core/data/open/job_data.h"

namespace lockstep {
namespace {

// A loss over no targets is undefined, and reporting 0 would look like success.
absl::Status CheckSomeTargetCounts(const Column& targets, const ValueRule& rule) {
  if (!rule.exception) return absl::OkStatus();
  const ValueRule only_ignored = {.min = *rule.exception, .max = *rule.exception};
  if (!targets.Check(only_ignored).ok()) return absl::OkStatus();
  return Invalid(targets.source(), ": every target is ", FormatNumber(*rule.exception),
                 ", which the loss ignores; check the file and ignore_index");
}

absl::Status CheckClasses(const Dataset& dataset, const ValueRule& rule) {
  const Strings& names = dataset.class_names;
  const bool is_regression = rule.has_no_upper_limit();
  if (names.empty() || (!is_regression && std::ssize(names) - 1 <= rule.max)) {
    return absl::OkStatus();
  }
  constexpr size_t kMostListed = 8;
  const std::string found = absl::StrCat(dataset.targets->source(), " has ", names.size(),
                                         " classes (", ListFirst(names, kMostListed), ")");
  if (is_regression) return Invalid(found, ", but the loss needs numbers; use cross_entropy");
  return Invalid(found, ", but ", rule.explanation);
}

}  // namespace

absl::Status JobData::Check(const ValueRule& inputs, const ValueRule& targets) const {
  if (train && train->augmentation)
    LS_TRY(At(train->augmentation->origin, CheckAugmentation(*train, inputs, targets)));
  for (const std::optional<Dataset>* dataset : {&train, &eval}) {
    if (!*dataset) continue;
    LS_TRY(CheckClasses(**dataset, targets));
    LS_TRY((*dataset)->targets->Check(targets));
    LS_TRY(CheckSomeTargetCounts(*(*dataset)->targets, targets));
    LS_TRY((*dataset)->inputs->Check(inputs));
    if (!(*dataset)->input_name.empty()) LS_TRY((*dataset)->CheckFields());
  }
  return absl::OkStatus();
}

std::map<std::string, std::string> JobData::Fingerprints() const {
  std::map<std::string, std::string> fingerprints;
  for (const auto& [key, dataset] : {std::pair{"data.train", &train}, {"data.eval", &eval}}) {
    if (!*dataset) continue;
    uint64_t targets = (*dataset)->targets->Fingerprint();
    for (const std::string& name : record.class_names) targets = Derive(targets, HashBytes(name));
    uint64_t inputs = (*dataset)->inputs->Fingerprint();
    for (const Field& field : (*dataset)->fields)
      inputs = Derive(inputs, field.column->Fingerprint());
    // The same arrays under other names would reach other inputs of the model.
    if (std::string names = (*dataset)->input_name; !names.empty()) {
      for (const Field& field : (*dataset)->fields) absl::StrAppend(&names, "\n", field.name);
      inputs = Derive(inputs, HashBytes(names));
    }
    fingerprints[absl::StrCat(key, ".inputs")] = FormatHash(inputs);
    fingerprints[absl::StrCat(key, ".targets")] = FormatHash(targets);
  }
  return fingerprints;
}

DataSpec::File DataSpec::FileOf(std::string_view fingerprint) const {
  const bool is_eval = fingerprint.starts_with("data.eval") && eval && !eval->split;
  const DataSource& source = is_eval ? *eval : train;
  const bool is_inputs = fingerprint.ends_with("inputs");
  if (!is_inputs && !source.masks.empty()) return {source.origin, source.masks};
  if (!source.path.empty()) return {source.origin, source.path};
  if (!is_inputs && !source.targets.empty()) return {source.origin, source.targets};
  if (source.named_inputs.empty()) return {source.origin, source.inputs};
  const auto add_path = [](std::string* out, const NamedArray& array) { *out += array.path; };
  return {source.origin, absl::StrJoin(source.named_inputs, " or ", add_path)};
}

}  // namespace lockstep
