#include "launcher/cluster/schedulers.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/arithmetic.h"
#include "core/base/hash.h"

namespace lockstep {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr int kUsualPort = 29500;
constexpr int kFirstEphemeralPort = 32768;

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
    ScheduledTask task = Numbered("torchrun", "RANK", "WORLD_SIZE");
    if (is_per_rank) {
      task.local_index = Number("LOCAL_RANK");
      task.local_count =
          Has("LOCAL_WORLD_SIZE") ? Number("LOCAL_WORLD_SIZE", 1) : task.local_index + 1;
      task.ranks = 1;
    }
    // torchrun's agent may be listening on MASTER_PORT, so the coordinator takes another port.
    const int taken = Has("MASTER_PORT") ? Number("MASTER_PORT") : kUsualPort;
    task.coordinator = {Has("LOCAL_WORLD_SIZE") && IsAlone(task) ? kLoopback : get_("MASTER_ADDR"),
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
    return task;
  }

  ScheduledTask Kubeflow() {
    ScheduledTask task = {
        .scheduler = "Kubeflow", .index = Number("PET_NODE_RANK"), .count = get_("PET_NNODES")};
    // PET_NPROC_PER_NODE may also be "auto", "cpu" or "gpu".
    if (int ranks = 0; absl::SimpleAtoi(get_("PET_NPROC_PER_NODE"), &ranks) && ranks > 0)
      task.ranks = ranks;
    task.coordinator = {get_("PET_MASTER_ADDR"),
                        Has("PET_MASTER_PORT") ? Number("PET_MASTER_PORT") : kUsualPort};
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
  if (reader.status().ok()) return task;
  return Invalid("under ", task->scheduler, ", ", reader.status().message(),
                 "; set it, or pass --nodes 1 to run alone");
}

}  // namespace lockstep
