#include "launcher/report/run_data.h"

#include <cmath>
#include <set>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using Step = History::Step;

constexpr size_t kMostBins = 5000;
constexpr size_t kMostHostsNamed = 4;
constexpr size_t kMostColumnsCharted = 8;

// Rounds to six digits, for a smaller page. What is not finite becomes null.
Json Short(double value) {
  return std::isfinite(value) && absl::SimpleAtod(absl::StrCat(value), &value) ? Json(value)
                                                                               : Json();
}

template <typename Item>
std::vector<std::span<const Item>> Split(const std::vector<Item>& items) {
  const size_t size = (items.size() + kMostBins - 1) / kMostBins;
  std::vector<std::span<const Item>> bins;
  for (size_t i = 0; i < items.size(); i += size)
    bins.emplace_back(&items[i], std::min(size, items.size() - i));
  return bins;
}

double SecondsOf(const Step& step) { return step.seconds > 0 ? step.seconds : 0; }
double Evenly(const Step&) { return 1; }

// Gives null if no value is finite, and the value if all are equal. Otherwise it gives [mean,
// lowest, step of the lowest, highest, step of the highest].
template <typename Value>
Json Summarize(std::span<const Step> bin, Value value_of, double (*weight_of)(const Step&)) {
  double sum = 0;
  double weights = 0;
  std::pair<double, int64_t> low = {INFINITY, 0};
  std::pair<double, int64_t> high = {-INFINITY, 0};
  for (const Step& step : bin) {
    const double value = std::invoke(value_of, step);
    if (!std::isfinite(value)) continue;
    sum += weight_of(step) * value;
    weights += weight_of(step);
    if (value < low.first) low = {value, step.step};
    if (value > high.first) high = {value, step.step};
  }
  if (low.first >= high.first) return Short(low.first);
  return {Short(sum / weights), Short(low.first), low.second, Short(high.first), high.second};
}

Json StepBins(const std::vector<Step>& steps) {
  const auto speed = [](const Step& step) { return step.samples / SecondsOf(step); };
  Json bins = Json::array();
  for (const std::span<const Step> bin : Split(steps)) {
    double seconds = 0;
    for (const Step& step : bin) seconds += SecondsOf(step);
    bins.push_back({bin.front().step, bin.back().step, Short(seconds),
                    Summarize(bin, &Step::loss, Evenly), Summarize(bin, speed, SecondsOf),
                    Summarize(bin, &Step::grad_norm, Evenly), Summarize(bin, &Step::lr, Evenly)});
  }
  return bins;
}

Json Evaluations(const std::vector<EvalReport>& evals) {
  Json list = Json::array();
  for (const EvalReport& eval : evals) {
    Json& entry = list.emplace_back(Json{{"step", eval.step}});
    for (const char* name : kEvalMetrics) {
      if (const std::optional<double> value = eval.Metric(name)) entry[name] = Short(*value);
    }
    if (eval.is_of_average) entry["isOfAverage"] = true;
    if (!eval.early_stop.empty()) entry["earlyStop"] = eval.early_stop;
    if (eval.majority_share) {
      entry["majority"] = Short(*eval.majority_share);
      entry["neverPredicted"] = eval.never_predicted_count;
    }
    // The last evaluation's columns also fill a table.
    const size_t most = &eval == &evals.back() ? eval.columns.size() : kMostColumnsCharted;
    for (const auto& [name, mae, rmse] :
         std::span(eval.columns).first(std::min(most, eval.columns.size()))) {
      entry["columns"].push_back({{"name", name}, {"mae", Short(mae)}, {"rmse", Short(rmse)}});
    }
  }
  return list;
}

// Gives that of the last evaluation, or null.
Json LastConfusion(const std::vector<EvalReport>& evals) {
  if (evals.empty() || !evals.back().confusion) return {};
  const auto& [classes, other_classes, counts] = *evals.back().confusion;
  return {{"step", evals.back().step},
          {"classes", classes},
          {"otherClasses", other_classes},
          {"counts", counts}};
}

// Keeps, from each bin, the pace with the slowest rank.
Json Paces(const std::vector<PaceReport>& paces) {
  Json list = Json::array();
  for (const std::span<const PaceReport> bin : Split(paces)) {
    const PaceReport& pace = *std::ranges::max_element(bin, {}, &PaceReport::slowest);
    list.push_back({pace.step - pace.steps + 1, pace.step, pace.fastest, pace.median, pace.slowest,
                    pace.slowest_rank, pace.work});
  }
  return list;
}

std::string Describe(const RunEvent::Group& group) {
  std::set<std::string> hosts;
  for (const Member& member : group.members) hosts.insert(member.id.host);
  return absl::StrCat(Plural(std::ssize(group.members), "rank"), " on ",
                      hosts.size() > kMostHostsNamed ? Plural(std::ssize(hosts), "host")
                                                     : absl::StrJoin(hosts, ", "),
                      ", with communicator ", group.communicator);
}

Json Incidents(const std::vector<History::Incident>& incidents) {
  Json list = Json::array();
  bool has_started = false;
  for (const auto& [step, time, fault, group] : incidents) {
    Json& entry = list.emplace_back(Json{{"step", step}, {"time", time}});
    if (fault) {
      entry.update({{"kind", fault->kind}, {"action", fault->action}, {"message", fault->message}});
      continue;
    }
    const bool is_first = !std::exchange(has_started, true);
    entry.update({{"kind", is_first                 ? "start"
                           : group->generation == 1 ? "resume"
                                                    : "new group"},
                  {"ranks", group->members.size()},
                  {"message", Describe(*group)}});
  }
  return list;
}

}  // namespace

Json RunData(const History& history) {
  return {{"status", history.status},
          {"bins", StepBins(history.steps)},
          {"lastLoss", history.steps.empty() ? Json() : Short(history.steps.back().loss)},
          {"evals", Evaluations(history.evals)},
          {"confusion", LastConfusion(history.evals)},
          {"paces", Paces(history.paces)},
          {"incidents", Incidents(history.incidents)},
          {"job", history.job},
          {"stepsUndone", history.steps_undone},
          {"warnings", history.warnings}};
}

}  // namespace lockstep
