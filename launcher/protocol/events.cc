#include "launcher/protocol/events.h"

#include <array>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

std::string Line(std::string_view event, const Json& fields, absl::Time time = absl::Now()) {
  Json line = {{"event", event}, {"time", static_cast<double>(absl::ToUnixMicros(time)) / 1e6}};
  line.update(fields);
  return line.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

using Metric = std::pair<const char*, std::optional<double> EvalReport::*>;
constexpr std::array<Metric, 3> kMetrics = {
    {{"accuracy", &EvalReport::accuracy}, {"mae", &EvalReport::mae}, {"rmse", &EvalReport::rmse}}};

Json EvalFields(const EvalReport& report) {
  Json fields = {{"loss", report.loss}, {"samples", report.samples}};
  for (const auto& [name, member] : kMetrics) {
    if (report.*member) fields[name] = *(report.*member);
  }
  return fields;
}

// A file may have been damaged or edited, so these take any type for an absent value.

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

}  // namespace

std::string MembershipEvent(const decision::Formed& group, absl::Time time,
                            std::string_view communicator) {
  Json ranks = Json::array();
  for (const Member& member : group.members) {
    ranks.push_back({{"rank", ranks.size()},
                     {"host", member.id.host},
                     {"pid", member.pid},
                     {"device", member.device}});
  }
  return Line("membership",
              {{"generation", group.generation}, {"communicator", communicator}, {"ranks", ranks}},
              time);
}

std::string StepEvent(const StepReport& report, absl::Duration elapsed) {
  return Line("step", {{"step", report.step},
                       {"epoch", report.epoch},
                       {"loss", report.loss},
                       {"lr", report.lr},
                       {"grad_norm", report.grad_norm},
                       {"samples", report.samples},
                       {"seconds", absl::ToDoubleSeconds(elapsed)}});
}

std::string EvalEvent(const EvalReport& report) {
  Json fields = {{"step", report.step}};
  fields.update(EvalFields(report));
  return Line("eval", fields);
}

std::string PaceEvent(const PaceReport& report) {
  Json fields = {{"step", report.step},       {"steps", report.steps},
                 {"fastest", report.fastest}, {"median", report.median},
                 {"slowest", report.slowest}, {"slowest_rank", report.slowest_rank}};
  if (!report.work.empty()) fields["work"] = report.work;
  return Line("pace", fields);
}

std::string FaultEvent(const Failure& failure, std::string_view action, absl::Time time,
                       const Strings& during) {
  Json fields = {{"step", failure.step},
                 {"ranks", failure.ranks},
                 {"message", failure.status.message()},
                 {"kind", failure.kind},
                 {"action", action}};
  if (!during.empty()) fields["during"] = during;
  return Line("fault", fields, time);
}

std::string FindingEvent(const absl::Status& finding, int64_t step, std::string_view action,
                         std::string_view remedy) {
  const std::string message =
      absl::StrCat(AtStep(step), finding.message(), remedy.empty() ? "" : "; ", remedy);
  return FaultEvent(
      {FaultKindOf(finding), FaultRanksOf(finding), step, absl::DataLossError(message)}, action,
      absl::Now(), {});
}

std::string ConnectedEvent(std::string_view communicator) {
  return Line("connected", {{"communicator", communicator}});
}

std::string EndEvent(int64_t step, EndStatus status) {
  constexpr std::array kNames = {"done", "stopped", "failed"};
  return Line("end", {{"step", step}, {"status", kNames.at(static_cast<size_t>(status))}});
}

ParsedEvent ParseEvent(const std::string& line) {
  const Json json = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  const auto number = [&](const char* key) { return NumberOf(FieldOf(json, key)); };
  const auto count = [&](const char* key) { return CountOf(FieldOf(json, key)); };
  const auto text = [&](const char* key) { return TextOf(FieldOf(json, key)); };
  const std::string kind = text("event");
  ParsedEvent parsed = {.is_event = !kind.empty(), .time = number("time")};
  if (kind == "step") {
    parsed.step = {count("step"), count("epoch"),      number("loss"),
                   number("lr"),  number("grad_norm"), count("samples")};
    parsed.seconds = number("seconds");
  } else if (kind == "eval") {
    parsed.eval = {count("step"), number("loss"), count("samples")};
    for (const auto& [name, member] : kMetrics) {
      if (json.contains(name)) (*parsed.eval).*member = number(name);
    }
  } else if (kind == "pace") {
    parsed.pace = {count("step"),    count("steps"),    number("fastest"),
                   number("median"), number("slowest"), count("slowest_rank")};
    for (const Json& work : FieldOf(json, "work")) parsed.pace->work.push_back(NumberOf(work));
  } else if (kind == "fault") {
    parsed.fault = {count("step"), text("kind"), text("action"), text("message")};
  } else if (kind == "membership") {
    parsed.group = {count("generation"), text("communicator")};
    for (const Json& rank : FieldOf(json, "ranks"))
      parsed.group->hosts.push_back(TextOf(FieldOf(rank, "host")));
  } else if (kind == "connected") {
    parsed.communicator = text("communicator");
  } else if (kind == "end") {
    parsed.end = {count("step"), text("status")};
  }
  return parsed;
}

std::string FormatEval(const EvalReport& report) {
  std::string text = absl::StrFormat("loss %.4g", report.loss);
  if (report.accuracy) absl::StrAppendFormat(&text, ", accuracy %.2f%%", 100 * *report.accuracy);
  if (report.mae) absl::StrAppendFormat(&text, ", mae %.4g, rmse %.4g", *report.mae, *report.rmse);
  return absl::StrCat(text, " on ", Plural(report.samples, "sample"));
}

std::string FormatEvalAsJson(const EvalReport& report) { return EvalFields(report).dump(); }

}  // namespace lockstep
