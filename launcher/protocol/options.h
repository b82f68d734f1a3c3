#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_OPTIONS_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_OPTIONS_H_

#include <map>
#include <string>
#include <vector>

#include "core/cluster/rpc/access.h"
#include "core/data/sampler.h"

namespace lockstep {

namespace task {
inline constexpr const char* kBench = "bench";
inline constexpr const char* kDoctor = "doctor";
inline constexpr const char* kEval = "eval";
inline constexpr const char* kTrain = "train";
inline constexpr const char* kTrial = "trial";
}  // namespace task

// A worker's exit status when a new process may do better with its device.
inline constexpr int kDeviceLostStatus = 69;

struct BenchPlan {
  std::string collective;
  std::vector<int64_t> sizes;  // In bytes, rising.
  int iterations = 0;
  int warmups = 0;
};

// What the launcher tells a worker, on its command line.
struct WorkerOptions {
  std::string task;
  std::string coordinator;
  int slot = 0;
  int incarnation = 0;
  int64_t node = 0;
  int round = 0;
  int first_local_rank = 0;  // That of slot 0, among all the ranks on this computer.
  int ranks = 1;             // On all machines, at launch.
  int max_ranks = 1;
  bool is_in_cluster = false;
  bool has_remote_peers = false;
  bool came_late = false;  // The job was under way when this machine joined.
  bool departs = false;    // A signal to stop is for this machine only.
  int threads = 1;
  std::string device;  // These two replace the job's.
  std::vector<std::string> communicators;
  int job_descriptor = -1;                         // Holds the text of job.yaml.
  int activity_descriptor = -1;                    // See Activity.
  int access_descriptor = -1;                      // See PackAccess.
  int channel_descriptor = -1;                     // See LauncherChannel.
  std::vector<std::pair<int, std::string>> files;  // InputFiles' descriptors and their paths.
  std::vector<std::string> drills;
  BenchPlan bench;

  // The rest is for training.
  std::string folder;  // The run folder.
  std::string run;     // These two are as in Provenance.
  std::map<std::string, std::string> fingerprints;
  DataPosition start;
  bool profiles = false;
};

// What a caller of the coordinator needs. Anyone can read a command line, so it goes in a file.
std::string PackAccess(const Access& access);
Access UnpackAccess(std::string_view packed);

// The command line that cli/worker_command.cc turns back into these options.
std::vector<std::string> WorkerArguments(const WorkerOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_OPTIONS_H_
