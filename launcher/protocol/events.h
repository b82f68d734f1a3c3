// The lines of metrics.jsonl. Each is one JSON object with `event` and `time`.

#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_EVENTS_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_EVENTS_H_

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "core/cluster/membership.h"
#include "core/train/trainer.h"

namespace lockstep {

enum class EndStatus { kDone, kStopped, kFailed };

// The metrics that an evaluation may have, as EvalReport::Metric names them.
inline constexpr std::array kEvalMetrics = {"loss", "accuracy", "mae", "rmse"};

// How long the ranks worked rather than waited, in seconds a step, over the `steps` up to `step`.
struct PaceReport {
  int64_t step = 0;
  int64_t steps = 0;
  double fastest = 0;
  double median = 0;
  double slowest = 0;
  int64_t slowest_rank = 0;
  std::vector<double> work;  // By rank. Empty for a large group.
};

std::string MembershipEvent(const decision::Formed& group, absl::Time time,
                            std::string_view communicator);
std::string StepEvent(const StepReport& report, absl::Duration elapsed);
std::string EvalEvent(const EvalReport& report);
std::string PaceEvent(const PaceReport& report);
// `during` is what a lost worker was doing, and may be empty.
std::string FaultEvent(const Failure& failure, std::string_view action, absl::Time time,
                       const Strings& during);
// A fault event for a marked error that the workers deal with themselves.
std::string FindingEvent(const absl::Status& finding, int64_t step, std::string_view action,
                         std::string_view remedy);
// Not for the metrics: it tells the launcher what to put in the group's membership event.
std::string ConnectedEvent(std::string_view communicator);
std::string EndEvent(int64_t step, EndStatus status);

// A line, read back. At most one of the optional parts is set, and none if it is not an event.
// A number that is absent or was not finite is NaN.
struct ParsedEvent {
  struct Fault {
    int64_t step;
    std::string kind;
    std::string action;
    std::string message;
  };
  struct Group {
    int64_t generation;
    std::string communicator;
    Strings hosts;  // By rank.
  };
  struct End {
    int64_t step;
    std::string status;
  };

  bool is_event = false;  // Of any kind, known or not.
  double time = 0;
  std::optional<StepReport> step;
  double seconds = 0;  // Of that step.
  std::optional<EvalReport> eval;
  std::optional<PaceReport> pace;
  std::optional<Fault> fault;
  std::optional<Group> group;
  std::optional<std::string> communicator;  // From ConnectedEvent.
  std::optional<End> end;
};
ParsedEvent ParseEvent(const std::string& line);

// The result of `lockstep eval`, for people and for programs.
std::string FormatEval(const EvalReport& report);
std::string FormatEvalAsJson(const EvalReport& report);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_EVENTS_H_
