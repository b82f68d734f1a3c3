// Everything that is checked before a worker starts or a file is written.

#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_PREFLIGHT_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_PREFLIGHT_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "core/train/memory_estimate.h"
#include "launcher/cluster/placement.h"
#include "launcher/job_file/job_file.h"
#include "launcher/supervisor/supervisor.h"

namespace lockstep {

inline constexpr int kMaxLocalRanks = 512;

// The part of the command line that the commands share.
struct JobOptions {
  std::string job;  // A job file or a run folder, if the command takes one.
  std::optional<int> ranks;
  std::string device;
  std::string weights;
  Strings settings;
  Strings drills;
  Placement placement;

  bool IsRunFolder() const;
  bool IsJobOfRun() const;  // It is a run folder, or the job.yaml in one.
  // The folder that `train` writes for this job by default.
  std::filesystem::path DefaultOutput() const;
};

// The devices, ranks and communicators that a command will run on.
struct CheckedSetup {
  JobFile file;
  Inventory inventory;
  Strings need_own_process;  // The communicators that need a process of their own.
  Placement placement;
  int ranks = 1;  // On this machine.
  // In a cluster, this holds the smallest possible counts until AdoptAgreement.
  JobAgreement agreement;
  int threads = 1;
  Strings drills;
  InputFiles files;

  bool outlives_ranks = true;  // See CommunicatorDef::outlives_peers.

  // The result names no run folder and no logs.
  WorkerSpec MakeWorkerSpec(TaskKind task) const;
  std::string DescribeRanks() const;  // "2 ranks (cpu, 1 thread each, communicator host)"
};

// A job's plan, with what it takes of this machine and what it may take.
struct PlannedJob {
  std::unique_ptr<JobPlan> plan;
  MemoryEstimate memory;
  MemoryRoom room;
  std::string note;  // Says so if the plan recomputes or shards only to fit.
};

// When the kernels are prepared, to learn their scratch memory.
enum class Scratch { kIfDecisive, kAlways };

struct CheckedJob : CheckedSetup, PlannedJob {
  absl::Status fits;  // If the job does not fit in memory, this says what would make it fit.
  Strings notes;      // All that the user should know about how it trains.

  WorkerSpec MakeWorkerSpec() const;
};

// Whether a job that is a run folder brings the weights that are that run's result. --set and
// --weights win.
enum class RunWeights {
  kIgnored,
  kIfPresent,
  kToTrainOn,  // The run must have finished.
  kRequired,   // The same, and a job file also stands for the run that it has made, if any.
};

// In these three, UNAVAILABLE is the machine's fault, and any other error is in the user's input.
// The first two load plugins. CheckSetup is for commands that take no job.
absl::StatusOr<CheckedSetup> CheckSetup(Registry& registry, const JobOptions& options);
// Hub names keep the commits that they have in the run folder `continued`.
absl::StatusOr<JobFile> LoadJob(Registry& registry, const JobOptions& options,
                                RunWeights run_weights,
                                const std::filesystem::path& continued = {});
absl::StatusOr<CheckedJob> CheckJob(const Registry& registry, JobFile file,
                                    const JobOptions& options, Mode mode);

// These are the two halves of CheckJob. The first reads no values, and does not refuse a job for
// its size.
absl::StatusOr<CheckedJob> PlanJob(const Registry& registry, JobFile file,
                                   const JobOptions& options, Mode mode, Scratch scratch);
absl::Status CheckPlannedJob(const CheckedJob& checked);

// These make the checks that have to wait until the job's machines are known.
absl::Status AdoptAgreement(const Registry& registry, const JobAgreement& agreement,
                            CheckedSetup& setup);
absl::Status AdoptAgreement(const Registry& registry, const JobAgreement& agreement,
                            CheckedJob& checked);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_PREFLIGHT_H_
