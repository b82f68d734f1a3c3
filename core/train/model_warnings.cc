#include "core/train/model_warnings.h"

#include <algorithm>

#include "core/base/params.h"
#include "core/state/stored_weights.h"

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
  // A plan for GPUs leaves out weights that are not at hand, but its data still names their folder.
  const bool names_weights = StoredWeights::AreNamedBy(job.model) || !job.data.pretrained.empty();
  if (job.model.lora && !names_weights && job.start.steps == 0) {
    notes.emplace_back(
        "LoRA's frozen weights are random, which serves only to plan or time a job; to fine-tune "
        "a model, name it as model.pretrained");
  }
  return notes;
}

}  // namespace lockstep
