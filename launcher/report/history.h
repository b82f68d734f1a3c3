#ifndef LOCKSTEP_LAUNCHER_REPORT_HISTORY_H_
#define LOCKSTEP_LAUNCHER_REPORT_HISTORY_H_

#include <filesystem>
#include <string>
#include <vector>

#include "launcher/protocol/events.h"

namespace lockstep {

// What a run folder says of its run so far. Steps, evaluations and paces are in the order of their
// steps, without those that the run went back on.
struct History {
  struct Step {
    int64_t step;
    double loss;
    double lr;
    double grad_norm;
    double samples;
    double seconds;
  };

  // Either a fault or a new group. A group's step is the first one that it made.
  struct Incident {
    int64_t step;
    double time;
    std::optional<RunEvent::Fault> fault;
    std::optional<RunEvent::Group> group;
  };

  // Changes nothing, and may run beside the job. An error is the user's to fix.
  static absl::StatusOr<History> Read(const std::filesystem::path& folder);

  std::string status;  // As in the last `end` event, or "running", or "unfinished".
  std::vector<Step> steps;
  std::vector<EvalReport> evals;
  std::vector<PaceReport> paces;
  std::vector<Incident> incidents;                       // In the order in which they happened.
  std::vector<std::pair<std::string, std::string>> job;  // Keys as for --set, with their values.
  int64_t steps_undone = 0;
  Strings warnings;  // They say what could not be read.
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_REPORT_HISTORY_H_
