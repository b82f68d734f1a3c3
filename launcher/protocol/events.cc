#include "launcher/protocol/events.h"

#include <array>
#include <cmath>
#include <span>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "launcher/system/printable.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

std::string Dump(const Json& json) {
  return Printable(json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace));
}

// TensorBoard shows a fault's message too, and takes only UTF-8.
std::string ReplaceInvalidUtf8(std::string_view text) { return Json::parse(Dump(Json(text))); }

double UnixSeconds(absl::Time time) { return static_cast<double>(absl::ToUnixMicros(time)) / 1e6; }

double FiniteOrNan(double number) { return std::isfinite(number) ? number : NAN; }

using Metric = std::pair<const char*, std::optional<double> EvalReport::*>;
constexpr std::array<Metric, 7> kMetrics = {{{"accuracy", &EvalReport::accuracy},
                                             {"mae", &EvalReport::mae},
                                             {"rmse", &EvalReport::rmse},
                                             {"f1", &EvalReport::f1},
                                             {"auc", &EvalReport::auc},
                                             {"top5", &EvalReport::top5},
                                             {"majority_share", &EvalReport::majority_share}}};

Json ConfusionFields(const ConfusionMatrix& matrix) {
  Json rows = Json::array();
  for (auto row = matrix.counts.begin(); row != matrix.counts.end(); row += matrix.size())
    rows.push_back(Ints(row, row + matrix.size()));
  return {{"classes", matrix.classes}, {"other_classes", matrix.other_classes}, {"counts", rows}};
}

Json EvalFields(const EvalReport& report) {
  Json fields = {{"loss", report.loss}, {"samples", report.samples}};
  for (const auto& [name, member] : kMetrics) {
    if (report.*member) fields[name] = *(report.*member);
  }
  if (report.majority_share) {
    fields["never_predicted"] = report.never_predicted;
    fields["never_predicted_count"] = report.never_predicted_count;
  }
  for (const auto& [name, mae, rmse] : report.columns)
    fields["columns"].push_back({{"name", name}, {"mae", mae}, {"rmse", rmse}});
  if (report.is_of_average) fields["ema"] = true;
  if (!report.early_stop.empty()) fields["early_stop"] = report.early_stop;
  if (report.confusion) fields["confusion"] = ConfusionFields(*report.confusion);
  return fields;
}

// Names come from the user's files, so their control characters are escaped for the terminal.
std::string QuoteName(std::string_view name) {
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(name), "'");
}

std::string FormatErrors(double mae, double rmse) {
  return absl::StrFormat("mae %.4g, rmse %.4g", mae, rmse);
}

std::string FormatClasses(const EvalReport& report) {
  constexpr size_t kMostNames = 5;
  std::string text = absl::StrFormat("; majority class %.2f%%", 100 * *report.majority_share);
  const auto shown = static_cast<int64_t>(std::min(report.never_predicted.size(), kMostNames));
  for (int64_t i = 0; i < shown; ++i) {
    absl::StrAppend(&text, i == 0 ? "; never predicted: " : ", ",
                    QuoteName(report.never_predicted[i]));
  }
  if (const int64_t rest = report.never_predicted_count - shown; rest > 0)
    absl::StrAppend(&text, " and ", FormatCount(rest), " more");
  return text;
}

std::string FormatColumns(const EvalReport& report) {
  constexpr size_t kMostColumns = 8;
  std::string text;
  const size_t shown = std::min(report.columns.size(), kMostColumns);
  for (const auto& [name, mae, rmse] : std::span(report.columns).first(shown))
    absl::StrAppend(&text, "; ", QuoteName(name), ": ", FormatErrors(mae, rmse));
  if (const int64_t rest = std::ssize(report.columns) - static_cast<int64_t>(shown); rest > 0)
    absl::StrAppend(&text, "; `eval --json` has ", Plural(rest, "more column"));
  return text;
}

// These give the kind of each event, and its fields.

using NamedFields = std::pair<const char*, Json>;

NamedFields FieldsOf(const RunEvent::Unknown&) { return {"unknown", Json::object()}; }

NamedFields FieldsOf(const RunEvent::Step& step) {
  const StepReport& report = step.report;
  return {"step", Json{{"step", report.step},
                       {"epoch", report.epoch},
                       {"loss", report.loss},
                       {"lr", report.lr},
                       {"grad_norm", report.grad_norm},
                       {"samples", report.samples},
                       {"seconds", step.seconds}}};
}

NamedFields FieldsOf(const EvalReport& report) {
  Json fields = {{"step", report.step}};
  fields.update(EvalFields(report));
  return {"eval", std::move(fields)};
}

NamedFields FieldsOf(const PaceReport& report) {
  Json fields = {{"step", report.step},       {"steps", report.steps},
                 {"fastest", report.fastest}, {"median", report.median},
                 {"slowest", report.slowest}, {"slowest_rank", report.slowest_rank}};
  if (!report.work.empty()) fields["work"] = report.work;
  return {"pace", std::move(fields)};
}

NamedFields FieldsOf(const RunEvent::Fault& fault) {
  Json fields = {{"step", fault.step},
                 {"ranks", fault.ranks},
                 {"message", fault.message},
                 {"kind", fault.kind},
                 {"action", fault.action}};
  if (!fault.during.empty()) fields["during"] = fault.during;
  return {"fault", std::move(fields)};
}

NamedFields FieldsOf(const Fallback& fallback) {
  return {"fallback", Json{{"ranks", fallback.ranks}, {"message", fallback.message}}};
}

NamedFields FieldsOf(const RunEvent::Group& group) {
  Json ranks = Json::array();
  for (const Member& member : group.members) {
    ranks.push_back({{"rank", ranks.size()},
                     {"host", member.id.host},
                     {"pid", member.pid},
                     {"device", member.device}});
  }
  return {"membership", Json{{"generation", group.generation},
                             {"communicator", group.communicator},
                             {"ranks", ranks}}};
}

NamedFields FieldsOf(const RunEvent::End& end) {
  return {"end", Json{{"step", end.step}, {"status", end.status}}};
}

// A file may have been damaged or edited, so these treat a value of the wrong type as absent.

const Json& FieldOf(const Json& object, const char* key) {
  static const Json kAbsent;
  const auto field = object.find(key);
  return field == object.end() ? kAbsent : *field;
}

double NumberOf(const Json& value) { return value.is_number() ? value.get<double>() : NAN; }

int64_t CountOf(const Json& value) {
  constexpr double kLargest = 0x1p53;
  return NumberOf(value) > 0 ? static_cast<int64_t>(std::min(NumberOf(value), kLargest)) : 0;
}

std::string TextOf(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

std::vector<int> RanksOf(const Json& event) {
  std::vector<int> ranks;
  for (const Json& rank : FieldOf(event, "ranks")) ranks.push_back(static_cast<int>(CountOf(rank)));
  return ranks;
}

std::optional<ConfusionMatrix> ConfusionOf(const Json& fields) {
  ConfusionMatrix matrix = {.other_classes = CountOf(FieldOf(fields, "other_classes"))};
  for (const Json& name : FieldOf(fields, "classes")) matrix.classes.push_back(TextOf(name));
  for (const Json& row : FieldOf(fields, "counts")) {
    for (const Json& count : row) matrix.counts.push_back(CountOf(count));
  }
  if (matrix.classes.empty() || std::ssize(matrix.counts) != matrix.size() * matrix.size())
    return std::nullopt;
  return matrix;
}

}  // namespace

RunEvent MembershipEvent(const decision::Formed& group, absl::Time time,
                         const std::string& communicator) {
  return {UnixSeconds(time), RunEvent::Group{group.generation, communicator, group.members}};
}

RunEvent StepEvent(const StepReport& report, absl::Duration elapsed) {
  return {UnixSeconds(absl::Now()),
          RunEvent::Step{{report.step, report.epoch, FiniteOrNan(report.loss),
                          FiniteOrNan(report.lr), FiniteOrNan(report.grad_norm), report.samples},
                         absl::ToDoubleSeconds(elapsed)}};
}

RunEvent EvalEvent(const EvalReport& report) {
  EvalReport eval = report;
  eval.loss = FiniteOrNan(report.loss);
  for (const auto& [name, member] : kMetrics) {
    if (report.*member) eval.*member = FiniteOrNan(*(report.*member));
  }
  for (EvalReport::ColumnErrors& column : eval.columns)
    column = {column.name, FiniteOrNan(column.mae), FiniteOrNan(column.rmse)};
  return {UnixSeconds(absl::Now()), std::move(eval)};
}

RunEvent PaceEvent(const PaceReport& report) { return {UnixSeconds(absl::Now()), report}; }

RunEvent FaultEvent(const Failure& failure, std::string_view action, absl::Time time,
                    const Strings& during) {
  return {UnixSeconds(time),
          RunEvent::Fault{failure.step, failure.ranks, ReplaceInvalidUtf8(failure.status.message()),
                          failure.kind, std::string(action), during}};
}

RunEvent FindingEvent(const absl::Status& finding, int64_t step, std::string_view action,
                      std::string_view remedy) {
  const std::string message =
      absl::StrCat(AtStep(step), finding.message(), remedy.empty() ? "" : "; ", remedy);
  return FaultEvent(
      {FaultKindOf(finding), FaultRanksOf(finding), step, absl::DataLossError(message)}, action,
      absl::Now(), {});
}

RunEvent FallbackEvent(const Fallback& fallback, int group_size) {
  const std::string where = std::ssize(fallback.ranks) == group_size
                                ? ""
                                : absl::StrCat("on ", NameRanks(fallback.ranks), ", ");
  return {UnixSeconds(absl::Now()), Fallback{where + fallback.message, fallback.ranks}};
}

RunEvent EndEvent(int64_t step, EndStatus status) {
  constexpr std::array kNames = {"done", "stopped", "failed"};
  return {UnixSeconds(absl::Now()), RunEvent::End{step, kNames.at(static_cast<size_t>(status))}};
}

std::string FormatEvent(const RunEvent& event) {
  const auto [kind, fields] =
      std::visit([](const auto& what) { return FieldsOf(what); }, event.what);
  Json line = {{"event", kind}, {"time", event.time}};
  line.update(fields);
  return Dump(line);
}

std::optional<RunEvent> ParseEvent(const std::string& line) {
  const Json json = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  const auto number = [&](const char* key) { return NumberOf(FieldOf(json, key)); };
  const auto count = [&](const char* key) { return CountOf(FieldOf(json, key)); };
  const auto text = [&](const char* key) { return TextOf(FieldOf(json, key)); };
  const std::string kind = text("event");
  if (kind.empty()) return std::nullopt;
  const double time = number("time");
  if (kind == "step") {
    return RunEvent{time, RunEvent::Step{{count("step"), count("epoch"), number("loss"),
                                          number("lr"), number("grad_norm"), count("samples")},
                                         number("seconds")}};
  }
  if (kind == "eval") {
    EvalReport eval = {count("step"), number("loss"), count("samples")};
    for (const auto& [name, member] : kMetrics) {
      if (json.contains(name)) eval.*member = number(name);
    }
    eval.never_predicted_count = count("never_predicted_count");
    for (const Json& name : FieldOf(json, "never_predicted"))
      eval.never_predicted.push_back(TextOf(name));
    for (const Json& column : FieldOf(json, "columns")) {
      eval.columns.push_back({TextOf(FieldOf(column, "name")), NumberOf(FieldOf(column, "mae")),
                              NumberOf(FieldOf(column, "rmse"))});
    }
    eval.confusion = ConfusionOf(FieldOf(json, "confusion"));
    eval.is_of_average = FieldOf(json, "ema") == true;
    eval.early_stop = text("early_stop");
    return RunEvent{time, std::move(eval)};
  }
  if (kind == "pace") {
    PaceReport pace = {count("step"),    count("steps"),    number("fastest"),
                       number("median"), number("slowest"), count("slowest_rank")};
    for (const Json& work : FieldOf(json, "work")) pace.work.push_back(NumberOf(work));
    return RunEvent{time, std::move(pace)};
  }
  if (kind == "fault") {
    RunEvent::Fault fault = {count("step"), RanksOf(json), text("message"), text("kind"),
                             text("action")};
    for (const Json& word : FieldOf(json, "during")) fault.during.push_back(TextOf(word));
    return RunEvent{time, std::move(fault)};
  }
  if (kind == "fallback") return RunEvent{time, Fallback{text("message"), RanksOf(json)}};
  if (kind == "membership") {
    RunEvent::Group group = {count("generation"), text("communicator")};
    for (const Json& rank : FieldOf(json, "ranks")) {
      group.members.push_back({.id = {TextOf(FieldOf(rank, "host"))},
                               .pid = static_cast<int>(CountOf(FieldOf(rank, "pid"))),
                               .device = TextOf(FieldOf(rank, "device"))});
    }
    return RunEvent{time, std::move(group)};
  }
  if (kind == "end") return RunEvent{time, RunEvent::End{count("step"), text("status")}};
  return RunEvent{time, RunEvent::Unknown{}};
}

std::string FormatEval(const EvalReport& report) {
  std::string text = absl::StrFormat("loss %.4g", report.loss);
  if (report.accuracy) absl::StrAppendFormat(&text, ", accuracy %.2f%%", 100 * *report.accuracy);
  if (report.top5) absl::StrAppendFormat(&text, ", top5 %.2f%%", 100 * *report.top5);
  if (report.f1) absl::StrAppendFormat(&text, ", f1 %.4f", *report.f1);
  if (report.auc) absl::StrAppendFormat(&text, ", auc %.4f", *report.auc);
  if (report.mae) absl::StrAppend(&text, ", ", FormatErrors(*report.mae, *report.rmse));
  return absl::StrCat(text, " on ", Plural(report.samples, "sample"),
                      report.is_of_average ? ", with the averaged weights" : "",
                      report.majority_share ? FormatClasses(report) : FormatColumns(report));
}

std::string FormatEvalAsJson(const EvalReport& report) { return Dump(EvalFields(report)); }

}  // namespace lockstep
