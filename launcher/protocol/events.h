// The events of a run, and their lines in metrics.jsonl.

#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_EVENTS_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_EVENTS_H_

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/cluster/membership.h"
#include "core/train/trainer.h"

namespace lockstep {

enum class EndStatus { kDone, kStopped, kFailed };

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

// One line of metrics.jsonl. JSON has no infinities, so a number that is not finite is NaN.
struct RunEvent {
  // A line of a kind that this program does not write.
  struct Unknown {};
  struct Step {
    StepReport report;
    double seconds;
  };
  struct Fault {
    int64_t step;
    std::vector<int> ranks;
    std::string message;
    std::string kind;
    std::string action;
    Strings during;  // What a lost worker was doing. It may be empty.
  };
  struct Group {
    int64_t generation;
    std::string communicator;
    std::vector<Member> members;  // By rank. The line has only each one's host, pid and device.
  };
  struct End {
    int64_t step;
    std::string status;
  };

  // Gives null if the event is of another kind.
  template <typename Kind>
  const Kind* As() const {
    return std::get_if<Kind>(&what);
  }

  double time = 0;  // In seconds since 1970.
  std::variant<Unknown, Step, EvalReport, PaceReport, Fault, Fallback, Group, End> what;
};

RunEvent MembershipEvent(const decision::Formed& group, absl::Time time,
                         const std::string& communicator);
RunEvent StepEvent(const StepReport& report, absl::Duration elapsed);
RunEvent EvalEvent(const EvalReport& report);
RunEvent PaceEvent(const PaceReport& report);
RunEvent FaultEvent(const Failure& failure, std::string_view action, absl::Time time,
                    const Strings& during);
// A fault event for a marked error that the workers deal with themselves.
RunEvent FindingEvent(const absl::Status& finding, int64_t step, std::string_view action,
                      std::string_view remedy);
// Its message names the ranks, unless they are the whole group.
RunEvent FallbackEvent(const Fallback& fallback, int group_size);
RunEvent EndEvent(int64_t step, EndStatus status);

// Gives one JSON object with `event` and `time`, and no line end.
std::string FormatEvent(const RunEvent& event);
// Reads a line of a file that may have been damaged or edited. A missing number is NaN or 0. The
// result is empty if the line is not an event.
std::optional<RunEvent> ParseEvent(const std::string& line);

// The result of `lockstep eval`, for people and for programs.
std::string FormatEval(const EvalReport& report);
std::string FormatEvalAsJson(const EvalReport& report);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_EVENTS_H_
