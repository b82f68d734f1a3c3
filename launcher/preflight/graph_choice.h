// Chooses a job's graph: that of its exported folder, the importer's, or the copy that a run keeps.

#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_GRAPH_CHOICE_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_GRAPH_CHOICE_H_

#include <filesystem>

#include "launcher/preflight/preflight.h"

namespace lockstep {

struct GraphUse {
  bool trains = true;
  std::filesystem::path checkpoint;  // The one that the job resumes from, if any.
};

// Gives `file` its graph, the first weights that go with that, and the data's defaults. It does
// nothing for any other model. The job must have its data record and its start by now.
//
// A run's copy stands in for a folder that has gone. It also takes precedence where the run's
// weights are only used, or where the job is the run's own. A resume with another graph is refused.
absl::Status ChooseGraph(const JobOptions& options, const GraphUse& use, JobFile& file);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_GRAPH_CHOICE_H_
