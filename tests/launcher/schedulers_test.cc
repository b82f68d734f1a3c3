#include "launcher/cluster/schedulers.h"

#include <unistd.h>

#include "absl/strings/str_split.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

absl::StatusOr<std::optional<ScheduledTask>> Find(const std::string& text) {
  std::map<std::string, std::string> variables;
  for (const std::string_view word : absl::StrSplit(text, ' '))
    variables.insert(absl::StrSplit(word, '='));
  return FindTask([&](const std::string& name) { return variables[name]; },
                  [] { return "big-job-12.pods.team.svc"; });
}

// Without the port, where that is derived.
std::string Describe(const std::string& variables) {
  const std::optional<ScheduledTask> task = Must(Find(variables));
  if (!task) return "none";
  const int port = task->coordinator.port;
  return absl::StrCat(task->scheduler, " ", task->index, "/", task->count, " local ",
                      task->local_index, "/", task->local_count, " ranks ", task->ranks.value_or(0),
                      " at ", task->coordinator.host,
                      port / 100 == 295 ? absl::StrCat(":", port) : "");
}

constexpr const char* kSlurm =
    "SLURM_PROCID=5 SLURM_NODEID=2 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=4 SLURM_JOB_ID=7 "
    "SLURM_STEP_ID=0 ";

TEST(Schedulers, EachIsRecognized) {
  EXPECT_EQ(
      Describe(
          "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=n0 MASTER_PORT=29500"),
      "torchrun 5/8 local 1/4 ranks 1 at n0:29501");
  EXPECT_EQ(Describe("RANK=1 WORLD_SIZE=2 MASTER_ADDR=n0 MASTER_PORT=29500"),
            "torchrun 1/2 local 0/1 ranks 0 at n0:29501");
  EXPECT_EQ(Describe("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 "
                     "OMPI_COMM_WORLD_LOCAL_SIZE=2"),
            "mpirun 1/2 local 1/2 ranks 1 at 127.0.0.1");
  EXPECT_EQ(Describe(absl::StrCat(
                kSlurm, "SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NODELIST=r[2-3]n[07,09],gpu1")),
            "Slurm 5/8 local 1/2 ranks 1 at r2n07");
  EXPECT_EQ(Describe("PET_NNODES=2:4 PET_NODE_RANK=1 PET_NPROC_PER_NODE=auto "
                     "PET_MASTER_ADDR=j-node-0-0.j PET_MASTER_PORT=29500"),
            "Kubeflow 1/2:4 local 0/1 ranks 0 at j-node-0-0.j:29500");
  EXPECT_EQ(Describe("JOB_COMPLETION_INDEX=12"),
            "Kubernetes 12/ local 0/1 ranks 0 at big-job-0.pods.team.svc:29500");
}

TEST(Schedulers, TheInnermostCounts) {
  const std::string slurm = absl::StrCat(kSlurm, "SLURM_STEP_NUM_TASKS=8 ");
  EXPECT_THAT(Describe(slurm + "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 "
                               "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1"),
              HasSubstr("mpirun 0/2"));
  EXPECT_THAT(Describe(slurm + "RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=n0"),
              HasSubstr("torchrun 0/2"));
  EXPECT_THAT(Describe("JOB_COMPLETION_INDEX=0 RANK=0 WORLD_SIZE=2 MASTER_ADDR=n0 PET_NNODES=2 "
                       "PET_NODE_RANK=0 PET_NPROC_PER_NODE=8"),
              HasSubstr("Kubeflow 0/2 local 0/1 ranks 8"));
}

TEST(Schedulers, DeepSpeedSetsTorchrunsVariables) {
  EXPECT_EQ(Describe("RANK=0 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_SIZE=4 MASTER_ADDR=n0"),
            "torchrun 0/4 local 0/4 ranks 1 at 127.0.0.1:29501");
}

TEST(Schedulers, AnotherLauncherCountsOnlyIfItTellsOfMoreTasks) {
  const std::string slurm = absl::StrCat(kSlurm, "SLURM_STEP_NUM_TASKS=8 ");
  // srun sets these itself, with --mpi=pmi2 and --mpi=pmix.
  EXPECT_THAT(Describe(slurm + "PMI_RANK=5 PMI_SIZE=8 PMIX_RANK=5"), HasSubstr("Slurm 5/8"));
  // MPICH's mpiexec starts one daemon on each node with srun.
  EXPECT_EQ(Describe(slurm + "PMI_RANK=11 PMI_SIZE=16 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"),
            "mpiexec 11/16 local 1/2 ranks 1 at ");
  EXPECT_THAT(Describe("AWS_BATCH_JOB_NODE_INDEX=1 AWS_BATCH_JOB_NUM_NODES=4 RANK=0 WORLD_SIZE=2 "
                       "LOCAL_RANK=0 MASTER_ADDR=n0"),
              HasSubstr("torchrun 0/2"));
}

TEST(Schedulers, ATaskWithATerminalIsStillATask) {
  EXPECT_THAT(
      Describe(absl::StrCat("SLURM_PTY_PORT=1 SLURM_TASK_PID=", getpid(),
                            " SLURM_PROCID=0 SLURM_NODEID=0 ", kSlurm, "SLURM_STEP_NUM_TASKS=8")),
      HasSubstr("Slurm 0/8"));
}

TEST(Schedulers, ABatchScriptOrAStrayVariableIsNoTask) {
  EXPECT_EQ(Describe("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7"), "none");
  EXPECT_EQ(Describe("RANK=3"), "none");
  EXPECT_EQ(Describe("LSB_JOBID=7 LSB_DJOB_NUMPROC=8 PBS_JOBID=7 FLUX_URI=local:///f"), "none");
}

TEST(Schedulers, AnotherLaunchersOnlyTaskIsNoTask) {
  for (const char* variables :
       {"PMI_RANK=0 PMI_SIZE=1", "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1", R"(SM_HOSTS=["algo-1"])",
        "PET_NNODES=1:1", "AWS_BATCH_JOB_NODE_INDEX=0 AWS_BATCH_JOB_NUM_NODES=1"})
    EXPECT_EQ(Describe(variables), "none") << variables;
}

TEST(Schedulers, NonsenseIsRefusedByName) {
  EXPECT_TRUE(
      FailsWith(Find("RANK=x WORLD_SIZE=2 MASTER_ADDR=n0").status(), {"RANK is 'x'", "--nodes 1"}));
  EXPECT_TRUE(FailsWith(Find("RANK=2 WORLD_SIZE=2 MASTER_ADDR=n0").status(),
                        {"RANK is 2 but WORLD_SIZE is 2"}));
}

}  // namespace
}  // namespace lockstep::test
