// The lines of metrics.jsonl. Each is one JSON object with `event` and `time`.

#ifndef LOCKSTEP_LAUNCHER_EVENTS_H_
#define LOCKSTEP_LAUNCHER_EVENTS_H_

#include <string>
#include <string_view>

#include "core/cluster/membership.h"
#include "core/train/trainer.h"

namespace lockstep {

enum class EndStatus { kDone, kStopped, kFailed };

std::string MembershipEvent(const decision::Formed& group, absl::Time time,
                            std::string_view communicator);
std::string StepEvent(const StepReport& report, absl::Duration elapsed);
std::string EvalEvent(const EvalReport& report);
// `during` is what a lost worker was doing, and may be empty.
std::string FaultEvent(const Failure& failure, std::string_view action, absl::Time time,
                       const Strings& during);
// A fault event for a marked error that the workers deal with themselves.
std::string FindingEvent(const absl::Status& finding, int64_t step, std::string_view action,
                         std::string_view remedy);
// Not for the metrics: it tells the launcher what to put in the group's membership event.
std::string ConnectedEvent(std::string_view communicator);
std::string EndEvent(int64_t step, EndStatus status);

// What the launcher learns from a worker's line. At most one part is set.
struct ParsedEvent {
  std::optional<StepReport> step;
  double seconds = 0;
  std::optional<EvalReport> eval;
  std::optional<std::string> fault;  // Its message.
  std::optional<std::string> communicator;
  std::optional<std::string> end;  // "ended as done after step 5"
};
ParsedEvent ParseEvent(const std::string& line);

// The result of `lockstep eval`, for people and for programs.
std::string FormatEval(const EvalReport& report);
std::string FormatEvalAsJson(const EvalReport& report);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_EVENTS_H_
