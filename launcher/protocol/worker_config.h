#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_WORKER_CONFIG_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_WORKER_CONFIG_H_

#include <map>
#include <string>
#include <vector>

#include "core/cluster/access.h"
#include "core/data/sampler.h"

namespace lockstep {

enum class TaskKind { kTrain, kEval, kBench, kDoctor, kTrial };

// A worker exits with this status when a new process may do better with its device.
inline constexpr int kDeviceLostStatus = 69;

struct BenchPlan {
  std::string collective;
  std::vector<int64_t> sizes;  // In bytes, rising.
  int iterations = 0;
  int warmups = 0;
};

// What the launcher tells a new worker. It goes in a memory file, since it holds the job's token
// and anyone can read a command line.
struct WorkerConfig {
  TaskKind task = TaskKind::kTrain;
  std::string job_text;     // The text of job.yaml.
  std::string coordinator;  // The coordinator's address.
  Access access;            // Only the token and the authority reach the worker.
  int local_rank = 0;       // Among this launcher's workers.
  int incarnation = 0;
  int64_t node = 0;
  int round = 0;
  int first_local_rank = 0;  // How many ranks of other launchers come first on this computer.
  int ranks = 1;             // On all machines, when the job starts.
  int max_ranks = 1;
  bool is_in_cluster = false;
  bool has_remote_peers = false;
  bool came_late = false;  // The job was under way when this machine joined.
  bool departs = false;    // A signal to stop is for this machine only.
  int threads = 1;
  int cores = 1;  // Its share of the machine's, on which it decodes samples.
  // The device and the communicators replace those in the job's text.
  std::string device;
  std::vector<std::string> communicators;
  int activity_descriptor = -1;                    // See Activity.
  int channel_descriptor = -1;                     // See LauncherChannel.
  std::vector<std::pair<int, std::string>> files;  // InputFiles' descriptors and their paths.
  std::vector<std::string> drills;
  BenchPlan bench;

  // The rest is for training.
  std::string folder;  // The run folder.
  // The run and the fingerprints are as in Provenance.
  std::string run;
  std::map<std::string, std::string> fingerprints;
  DataPosition start;
  bool profiles = false;
  // These two are the launchers' choices, where the job's text leaves one.
  bool recomputes = false;
  bool is_sharded = false;
  int fewest_shards = 1;             // As in PlanOptions.
  bool groups_follow_ranks = false;  // As in TrainSpec.
  int snapshot_descriptor = -1;      // See SnapshotMemory.
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_WORKER_CONFIG_H_
