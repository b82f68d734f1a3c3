// Everything that is checked before a worker starts or a file is written.

#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_H_

#include <memory>
#include <optional>
#include <string>

#include "core/train/job_plan.h"
#include "launcher/job_file/job_file.h"
#include "launcher/supervisor.h"

namespace lockstep {

// The part of the command line that train, check and eval share.
struct JobOptions {
  std::string job;  // A job file or a run folder.
  std::optional<int> ranks;
  std::string device;
  std::string weights;
  Strings settings;

  bool IsRunFolder() const;
};

struct CheckedJob {
  JobFile file;
  InputFiles files;
  std::unique_ptr<JobPlan> plan;
  int threads = 1;

  // Without a run folder or logs.
  Launch MakeLaunch() const;
  std::string DescribeRanks() const;  // "2 ranks (cpu, 1 thread each, communicator host)"
};

// Whether a job that is a run folder brings that run's final weights. --set and --weights win.
enum class RunWeights { kIgnored, kIfPresent, kRequired };

// In both, every error is the user's to fix.
absl::StatusOr<JobFile> LoadJob(const Registry& registry, const JobOptions& options,
                                RunWeights run_weights);
absl::StatusOr<CheckedJob> CheckJob(const Registry& registry, JobFile file,
                                    std::optional<int> ranks, Mode mode);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_H_
