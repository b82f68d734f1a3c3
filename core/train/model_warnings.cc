#include "core/train/model_warnings.h"

#include <algorithm>

#include "core/base/params.h"

namespace lockstep {

Strings ModelWarnings(const Job& job, const Dataset& data, const Model& model) {
  Strings notes;
  const auto outputs = static_cast<int64_t>(std::min(model.target_rule.max, kSize.max)) + 1;
  const int64_t classes = std::ssize(data.class_names);
  if (job.loss.type == "cross_entropy" && classes > 0 && classes < outputs) {
    notes.push_back(absl::StrCat("the model has ", outputs, " outputs but the data has ", classes,
                                 " classes; accuracy counts the other outputs as wrong answers, "
                                 "and predict leaves them out, so give the last layer ",
                                 classes));
  }
  if (job.train.groups_follow_ranks && !job.train.reproducible && !model.mixes_samples.empty()) {
    notes.emplace_back(
        "this run began in a version whose batch norm takes each rank's samples alone, and goes on "
        "in that way; give it the same number of ranks as before");
  }
  return notes;
}

}  // namespace lockstep
