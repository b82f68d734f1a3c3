#include "launcher/cluster/schedulers.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/arithmetic.h"
#include "core/base/hash.h"

namespace lockstep {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr int kUsualPort = 29500;
constexpr int kFirstEphemeralPort = 32768;

// A launcher that starts several tasks, but gives them no address to meet at. The other fields name
// its variables, and are empty where it has none. It sets them only in its tasks, and not in the
// script or shell of an allocation.
struct Launcher {
  const char* name;
  const char* index = "";
  const char* count = "";  // Its value is a number, MIN:MAX, or a JSON list of hosts.
  const char* local_index = "";
  const char* local_count = "";
};

// Many launchers also set the variables of PMI or PMIx, so those come last.
constexpr auto kOtherLaunchers = std::to_array<Launcher>({
    {"Horovod", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"},
    {"MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
     "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK",
     "JSM_NAMESPACE_LOCAL_SIZE"},
    {"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"},
    {"Cray PALS", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"},
    {"aprun", "ALPS_APP_PE"},
    {"AWS Batch", "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES"},
    {"SageMaker", "", "SM_HOSTS"},
    {"SkyPilot", "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES"},
    {"Kubeflow", "", "PET_NNODES"},
    {"mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},  // MPICH, Intel MPI
    {"mpiexec", "PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},  // The same, with -pmi-port.
    {"a PMIx launcher", "PMIX_RANK"},
    {"a PyTorch launcher", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
});

// Returns a port that is the same in all of a job's tasks, and below the ephemeral ports.
int PortFor(std::string_view job) { return 20000 + static_cast<int>(HashBytes(job) % 10000); }

// Returns the first host of a Slurm host list, such as "node07" for "node[07-09,11],gpu1".
std::string FirstOfHostList(std::string_view list) {
  std::string host;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    host += list.substr(i + 1, list.find_first_of(",-]", i) - i - 1);
    i = std::min(list.find(']', i), list.size());
  }
  return host;
}

class Reader {
 public:
  explicit Reader(const Environment& environment) : get_(environment) {}

  bool Has(const std::string& name) const { return !get_(name).empty(); }
  const absl::Status& status() const { return status_; }

  ScheduledTask Torchrun() {
    const bool is_per_rank = Has("LOCAL_RANK");
    // DeepSpeed sets torchrun's variables, but has another name for this one.
    const char* const local_count = Has("LOCAL_WORLD_SIZE") ? "LOCAL_WORLD_SIZE" : "LOCAL_SIZE";
    ScheduledTask task = Numbered("torchrun", "RANK", "WORLD_SIZE");
    if (is_per_rank) {
      task.local_index = Number("LOCAL_RANK");
      task.local_count = Has(local_count) ? Number(local_count, 1) : task.local_index + 1;
      task.ranks = 1;
    }
    // torchrun's agent may be listening on MASTER_PORT, so the coordinator takes another port.
    const int taken = Has("MASTER_PORT") ? Number("MASTER_PORT") : kUsualPort;
    task.coordinator = {Has(local_count) && IsAlone(task) ? kLoopback : get_("MASTER_ADDR"),
                        taken < kFirstEphemeralPort ? taken + 1 : PortFor(get_("MASTER_PORT"))};
    return task;
  }

  ScheduledTask Mpirun() {
    ScheduledTask task = Numbered("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
    task.local_index = Number("OMPI_COMM_WORLD_LOCAL_RANK");
    task.local_count = Number("OMPI_COMM_WORLD_LOCAL_SIZE", 1);
    task.ranks = 1;
    task.coordinator = {IsAlone(task) ? kLoopback : "", PortFor(get_("PMIX_NAMESPACE"))};
    return task;
  }

  ScheduledTask Slurm() {
    ScheduledTask task = Numbered("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
    const int nodes = Number("SLURM_STEP_NUM_NODES", 1);
    task.local_index = Number("SLURM_LOCALID");
    task.local_count = static_cast<int>(DivideRoundingUp(Number("SLURM_STEP_NUM_TASKS", 1), nodes));
    if (task.local_count > 1) task.ranks = 1;
    task.coordinator = {nodes == 1 ? kLoopback : FirstOfHostList(get_("SLURM_STEP_NODELIST")),
                        PortFor(absl::StrCat(get_("SLURM_JOB_ID"), ".", get_("SLURM_STEP_ID"), ".",
                                             get_("SLURM_RESTART_COUNT")))};
    // With --distribution=arbitrary, task 0 may be on another node than the first.
    task.serves_coordinator = Number("SLURM_NODEID") == 0 && task.local_index == 0;
    return task;
  }

  // Whether this is a command in the shell of `srun --pty bash`, whose other tasks have exited. An
  // interactive shell gives each command a process group of its own.
  bool IsInSlurmShell() {
    return Has("SLURM_PTY_PORT") && get_("SLURM_PROCID") == "0" &&
           getpgid(Number("SLURM_TASK_PID", 1)) != getpgrp();
  }

  ScheduledTask Kubeflow() {
    ScheduledTask task = {
        .scheduler = "Kubeflow", .index = Number("PET_NODE_RANK"), .count = get_("PET_NNODES")};
    // PET_NPROC_PER_NODE may also be "auto", "cpu" or "gpu".
    if (int ranks = 0; absl::SimpleAtoi(get_("PET_NPROC_PER_NODE"), &ranks) && ranks > 0)
      task.ranks = ranks;
    task.coordinator = {get_("PET_MASTER_ADDR"),
                        Has("PET_MASTER_PORT") ? Number("PET_MASTER_PORT") : kUsualPort};
    task.serves_coordinator = task.index == 0;
    return task;
  }

  // An indexed Job's pods are named JOB-INDEX.SUBDOMAIN.
  ScheduledTask Kubernetes(const std::string& full_name) {
    ScheduledTask task = {.scheduler = "Kubernetes",
                          .index = Number("JOB_COMPLETION_INDEX"),
                          .coordinator = {"", kUsualPort}};
    const size_t dot = std::min(full_name.find('.'), full_name.size());
    std::string_view job = std::string_view(full_name).substr(0, dot);
    if (absl::ConsumeSuffix(&job, absl::StrCat("-", task.index)))
      task.coordinator.host = absl::StrCat(job, "-0", full_name.substr(dot));
    task.serves_coordinator = task.index == 0;
    return task;
  }

  // Returns nothing unless the launcher's variables are set.
  std::optional<ScheduledTask> Other(const Launcher& launcher) const {
    const auto number = [&](const char* name, int least) {
      int value = 0;
      return absl::SimpleAtoi(get_(name), &value) ? std::max(value, least) : least;
    };
    ScheduledTask task = {.scheduler = launcher.name,
                          .index = number(launcher.index, 0),
                          .count = get_(launcher.count),
                          .local_index = number(launcher.local_index, 0),
                          .is_numbered = *launcher.index != '\0'};
    if (!Has(task.is_numbered ? launcher.index : launcher.count)) return std::nullopt;
    // RANK alone is too common a name to mean anything.
    if (std::string_view(launcher.index) == "RANK" && task.count.empty()) return std::nullopt;
    if (task.count.starts_with('['))
      task.count = absl::StrCat(std::ranges::count(task.count, ',') + 1);
    task.local_count = number(launcher.local_count, std::min(task.local_index, INT_MAX - 1) + 1);
    if (Has(launcher.local_index)) task.ranks = 1;
    return task;
  }

 private:
  static bool IsAlone(const ScheduledTask& task) {
    return task.count == absl::StrCat(task.local_count);
  }

  ScheduledTask Numbered(const std::string& scheduler, const std::string& index,
                         const std::string& count) {
    const int tasks = Number(count, 1);
    ScheduledTask task = {
        .scheduler = scheduler, .index = Number(index), .count = absl::StrCat(tasks)};
    task.serves_coordinator = task.index == 0;
    if (task.index >= tasks)
      status_.Update(Invalid(index, " is ", task.index, " but ", count, " is ", tasks));
    return task;
  }

  int Number(const std::string& name, int least = 0) {
    if (int value = 0; absl::SimpleAtoi(get_(name), &value) && value >= least) return value;
    status_.Update(Invalid(name, " is '", get_(name), "' rather than a number from ", least));
    return least;
  }

  const Environment& get_;
  absl::Status status_;
};

}  // namespace

int ScheduledTask::KnownCount() const {
  int most = 0;
  if (!absl::SimpleAtoi(count.substr(count.find(':') + 1), &most)) most = 0;
  return std::max({most, std::min(index, INT_MAX - 1) + 1, local_count});
}

absl::StatusOr<std::optional<ScheduledTask>> FindTask(
    const Environment& environment, const std::function<std::string()>& full_name) {
  Reader reader(environment);
  const bool has_torch_rank =
      reader.Has("RANK") && reader.Has("WORLD_SIZE") && reader.Has("MASTER_ADDR");
  const bool has_kubeflow_rank = reader.Has("PET_NODE_RANK") && reader.Has("PET_NNODES");
  std::optional<ScheduledTask> task;
  if (reader.Has("OMPI_COMM_WORLD_RANK") && !(has_torch_rank && reader.Has("LOCAL_RANK"))) {
    task = reader.Mpirun();
  } else if (has_torch_rank && (reader.Has("LOCAL_RANK") ||
                                !(has_kubeflow_rank || reader.Has("SLURM_STEP_NUM_TASKS")))) {
    task = reader.Torchrun();
  } else if (reader.Has("SLURM_STEP_NUM_TASKS")) {  // A batch script has only SLURM_PROCID.
    task = reader.Slurm();
  } else if (has_kubeflow_rank) {
    task = reader.Kubeflow();
  } else if (reader.Has("JOB_COMPLETION_INDEX")) {
    task = reader.Kubernetes(full_name());
  }
  const bool is_in_shell = task && task->scheduler == "Slurm" && reader.IsInSlurmShell();
  if (!reader.status().ok()) {
    return Invalid("under ", task->scheduler, ", ", reader.status().message(),
                   "; set it, or pass --nodes 1 to run alone");
  }
  // mpirun and torchrun start the ranks themselves, so no other launcher is inside them.
  if (task && (task->is_mpi() || (has_torch_rank && reader.Has("LOCAL_RANK")))) return task;
  // Any other launcher counts if it tells of more tasks, as mpiexec does in a Slurm step. If it
  // tells of no more, it is outside, or the scheduler itself has set its variables.
  const int accounted_for = task ? task->KnownCount() : 1;
  for (const Launcher& launcher : kOtherLaunchers) {
    std::optional<ScheduledTask> other = reader.Other(launcher);
    if (other && other->KnownCount() > accounted_for) return other;
    if (other && other->count.empty() && !task) task = other;  // It may be the first of many.
  }
  return is_in_shell ? std::nullopt : task;
}

}  // namespace lockstep
