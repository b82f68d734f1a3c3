// Turns a job file's tree into a job. keys.h says what the tree may hold.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_JOB_FILE_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_JOB_FILE_H_

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "core/plugin/registry.h"
#include "core/train/job_plan.h"
#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

struct JobFile {
  Job job;
  std::string device;     // A name in the registry. `auto` is already resolved.
  Strings communicators;  // The communicators to try, best first.
  bool communicator_is_named = false;
  std::string algorithm;
  std::optional<int> threads;
  int min_ranks = 1;
  int max_restarts = 0;
  bool binds_cores = false;
  absl::Duration heartbeat_timeout;
  absl::Duration join_timeout;
  absl::Duration stall_timeout = absl::Seconds(30);

  // The tree with defaults filled in and absolute paths, and `auto` left as it is.
  YamlNode resolved;

  // These two are set once the model's graph is chosen; see graph_model.h.
  std::string import_record;
  Strings notes_on_graph;
};

// The job's plugins must have been loaded.
absl::StatusOr<JobFile> ReadJobFile(const Registry& registry, YamlNode tree);
// Like ReadJobFile, for a command that has no model. It takes only `device`, `cluster` and
// `plugins`.
absl::StatusOr<JobFile> ReadSetup(const Registry& registry, YamlNode tree);

PlanOptions PlanOptionsOf(const JobFile& file, int ranks, Mode mode);

// Returns the text of job.yaml. It records `micro_batch_size` as the automatic size, unless the job
// has a size already.
std::string FormatJobFile(const JobFile& file, int64_t micro_batch_size);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_JOB_FILE_H_
