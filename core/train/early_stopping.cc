#include "core/train/early_stopping.h"

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "core/train/state_files.h"

namespace lockstep {

BestRule BestRuleOf(const EarlyStopping& rule) {
  return {rule.metric, rule.maximize.value_or(IsHigherBetter(rule.metric)), rule.origin};
}

void CountEvaluation(const EarlyStopping& rule, const EvalReport& report, Plateau& plateau) {
  if (report.step <= plateau.last_step) return;
  const double value = report.Metric(rule.metric).value();
  const double gain = BestRuleOf(rule).maximize ? value - plateau.best : plateau.best - value;
  if (plateau.best_step == 0 || gain > rule.min_delta) {
    plateau = {.best_step = report.step, .best = value};
  } else {
    ++plateau.evaluations;
  }
  plateau.last_step = report.step;
}

bool IsOutOfPatience(const Job& job, const Plateau& plateau) {
  return job.train.early_stopping && plateau.evaluations >= job.train.early_stopping->patience;
}

std::string DescribePlateau(const EarlyStopping& rule, const Plateau& plateau) {
  return absl::StrFormat("%s has not improved%s on its %.4g of step %d in %s", rule.metric,
                         rule.min_delta > 0 ? " by more than " + FormatNumber(rule.min_delta) : "",
                         plateau.best, plateau.best_step,
                         Plural(plateau.evaluations, "evaluation"));
}

std::string PlateauRuleOf(const Job& job) {
  if (!job.train.early_stopping) return "";
  const BestRule rule = BestRuleOf(*job.train.early_stopping);
  return absl::StrCat(
      rule.maximize ? "max " : "min ", rule.metric,
      rule.metric == "loss" ? " " + job.loss.type + ":" + SpellAttrs(job.loss.attrs) : "");
}

Plateau ResumePlateau(const Job& job, const SavedProgress& saved) {
  return saved.plateau_rule == PlateauRuleOf(job) ? saved.plateau : Plateau();
}

std::optional<std::string> DescribeEarlierStop(const Job& job, const SavedProgress& saved) {
  if (!IsOutOfPatience(job, ResumePlateau(job, saved))) return std::nullopt;
  return absl::StrCat("early stopping ends the run at step ", saved.position.steps, ", as ",
                      DescribePlateau(*job.train.early_stopping, saved.plateau),
                      "; it goes on only if you raise train.early_stopping.patience, or remove ",
                      "train.early_stopping");
}

}  // namespace lockstep
