#include "core/train/outside_weights.h"

#include "absl/strings/str_join.h"
#include "core/data/formats/tokenizer_choice.h"
#include "core/state/stored_weights.h"

namespace lockstep {

Strings NotesOnOverrides(const ModelSpec& spec) {
  if (spec.overrides.empty()) return {};
  return {absl::StrCat("this is not the model that ", spec.pretrained,
                       " describes, as model.config changes ",
                       absl::StrJoin(spec.overrides, "; "))};
}

absl::Status CheckTextSuitsWeights(const Job& job, const DataRecord& record, const Model& model) {
  const DataSpec& data = job.data;
  const bool reads_text = data.train.format == "text" || (data.eval && data.eval->format == "text");
  // Nothing is known of the tokens of a list of layers whose weights no run wrote.
  const bool is_known = !job.model.family.empty() || !data.record.empty();
  const bool may_have_other_tokens =
      data.train.format != "text" || (StoredWeights::AreNamedBy(job.model) && is_known);
  if (!reads_text || !may_have_other_tokens || !record.tokenizer.empty() ||
      IsFloating(model.input_rule.dtype)) {
    return absl::OkStatus();
  }
  return At(data.train.origin,
            CheckWeightsTakeBytes(data, static_cast<int64_t>(model.input_rule.max) + 1));
}

}  // namespace lockstep
