#include "core/train/classifier_head.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "absl/strings/numbers.h"
#include "core/base/text.h"
#include "core/model/model_family.h"

namespace lockstep {
namespace {

// Returns one more than the largest label. If most numbers below that never occur, the labels are
// a few of the stored head's classes, and the result is empty.
absl::StatusOr<std::optional<int64_t>> CountLabels(const JobData& data) {
  std::set<double> labels;
  for (const std::optional<Dataset>* dataset : {&data.train, &data.eval}) {
    if (!*dataset || (*dataset)->targets->sample_elements() != 1) continue;
    for (int64_t sample = 0; sample < (*dataset)->size(); ++sample) {
      float label = 0;
      LS_TRY((*dataset)->targets->Read(sample, {0, 1}, DType::kF32, &label));
      if (label >= 0 && label == std::trunc(label)) labels.insert(label);
    }
  }
  if (labels.size() < 2 || *labels.rbegin() >= 2.0 * std::ssize(labels)) return std::nullopt;
  return static_cast<int64_t>(*labels.rbegin()) + 1;
}

bool ComesFirstByNumber(const std::string& a, const std::string& b) {
  return strverscmp(a.c_str(), b.c_str()) < 0;
}

// Whether the names are numbers, other than 0, 1, 2 and so on.
bool AreOtherNumbers(const Strings& names) {
  bool differ = false;
  for (size_t i = 0; i < names.size(); ++i) {
    size_t number = 0;
    if (!absl::SimpleAtoi(names[i], &number)) return false;
    differ |= number != i;
  }
  return differ;
}

}  // namespace

absl::Status SettleNumClasses(const Registry& registry, const Job& job,
                              const std::optional<StoredWeights>& stored, JobData& data) {
  const ModelSpec& spec = job.model;
  DataRecord& record = data.record;
  if (spec.family.empty() || !StoredWeights::AreNamedBy(spec) ||
      spec.config.Has(FamilyDef::kClasses) || !record.class_names.empty()) {
    record.num_classes = 0;
    return absl::OkStatus();
  }
  if (record.num_classes > 0) return absl::OkStatus();
  LS_TRY_ASSIGN(const FamilyDef* family, At(spec.origin, registry.Find<FamilyDef>(spec.family)));
  if (family->head.empty()) return absl::OkStatus();
  std::optional<int64_t> count;
  if (data.train && !record.is_adopted && job.loss.type == "cross_entropy") {
    LS_TRY_ASSIGN(count, CountLabels(data));
  }
  if (!count && stored) count = family->CountClasses(stored->Shapes());
  record.num_classes = count.value_or(0);
  return absl::OkStatus();
}

absl::Status CheckClassOrder(const Job& job, const DataRecord& record, const Model& model,
                             Mode mode) {
  if (!record.has_sorted_classes) return absl::OkStatus();
  constexpr size_t kMostListed = 12;
  const Strings& names = record.class_names;
  Strings by_number = names;
  std::ranges::sort(by_number, ComesFirstByNumber);
  const int64_t outputs = NumElements(model.layers.back().output);
  std::string doubt;
  if (!job.data.label_names.empty()) {
    doubt =
        absl::StrCat("the folders are ", ListFirst(names, kMostListed),
                     ", but the model's labels are ", ListFirst(job.data.label_names, kMostListed));
  } else if (outputs > std::ssize(names) && (mode == Mode::kEvaluation || AreOtherNumbers(names))) {
    doubt = absl::StrCat("there are ", names.size(), " folders for ", outputs, " outputs");
  } else if (by_number != names) {
    doubt =
        absl::StrCat("the folders can be ordered as [", ListFirst(by_number, kMostListed),
                     "] or, as torchvision sorts them, as [", ListFirst(names, kMostListed), "]");
  } else {
    return absl::OkStatus();
  }
  return At(job.data.train.origin,
            Invalid("the weights do not say which output stands for which folder: ", doubt,
                    "; list a name for each output, in order, as data.train.classes"));
}

}  // namespace lockstep
