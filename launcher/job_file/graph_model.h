// A job whose model is a graph: one that lockstep.from_torch wrote, or one that the importer makes
// of a pretrained model. ReadJobFile leaves the graph out, as the launcher has yet to choose it.
//
// An imported model also has an import record, a JSON object with the published model's settings
// and labels. python/lockstep/pretrained/service.py lists its keys.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_GRAPH_MODEL_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_GRAPH_MODEL_H_

#include <string_view>

#include "launcher/job_file/job_file.h"
#include "nlohmann/json_fwd.hpp"

namespace lockstep {

// The model.type of a pretrained model that goes through the importer.
inline constexpr std::string_view kImportedType = "imported";

inline bool IsImported(const ModelSpec& spec) {
  return !spec.pretrained.empty() && spec.family.empty();
}

// Gives the job's data the defaults that an import record states.
absl::Status TakeImportedDefaults(const nlohmann::json& record, JobFile& file);
// The same for the job's graph and its import record, which must both be in place.
absl::Status TakeGraphDefaults(JobFile& file);

// In the launcher, this puts the chosen graph among the files that workers inherit. In a worker, it
// takes the graph from there. It does nothing for any other model.
absl::Status ShareGraph(JobFile& file, InputFiles& files);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_GRAPH_MODEL_H_
