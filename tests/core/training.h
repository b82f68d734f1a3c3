// A fixture that trains from C++, with ranks as threads.

#ifndef LOCKSTEP_TESTS_CORE_TRAINING_H_
#define LOCKSTEP_TESTS_CORE_TRAINING_H_

#include <cmath>

#include "core/train/trainer.h"
#include "tests/sim/forwarding_communicator.h"
#include "tests/support/files.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace lockstep::test {

// While this is set, train_test.cc's operator new counts the thread's allocations there.
inline thread_local int64_t* allocation_count = nullptr;

// Passes everything on, and then lets a test spoil what arrived.
class FaultyCommunicator : public ForwardingCommunicator {
 public:
  using Spoil = std::function<void(std::string_view call, int rank, std::span<char> data)>;

  FaultyCommunicator(Communicator& inner, Spoil spoil)
      : ForwardingCommunicator({std::shared_ptr<Communicator>(), &inner}),
        spoil_(std::move(spoil)) {}

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    LS_TRY(ForwardingCommunicator::AllReduce(data, count, dtype));
    return After(DTypeName(dtype), data, count * SizeOf(dtype));
  }
  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    LS_TRY(ForwardingCommunicator::Broadcast(data, bytes, root));
    return After("broadcast", data, bytes);
  }

 private:
  absl::Status After(std::string_view call, void* data, size_t bytes) {
    if (spoil_) spoil_(call, rank(), {static_cast<char*>(data), bytes});
    return absl::OkStatus();
  }

  Spoil spoil_;
};

struct Cluster {
  int ranks = 1;
  std::string communicator = "host";
  size_t bucket_bytes = PlanOptions().bucket_bytes;
  TrainerOptions options;
  std::function<std::unique_ptr<Device>()> open = [] { return OpenCpu(); };
  FaultyCommunicator::Spoil spoil;
  std::optional<uint64_t> sim_seed;  // Takes the simulated device instead.
};

struct Trained {
  absl::Status status;
  std::vector<StepReport> steps;
  EvalReport eval;
  Arrays initial;
  Arrays weights;
  int64_t allocations = 0;  // In the steps after the first.
};

class Training : public InTempFolder {
 protected:
  Training() {
    auto random = SeededRandom();
    inputs_ = Array::Normal({23, 2, 6, 6}, random);
    WriteNpy("x.npy", inputs_);
    WriteNpy("y.npy", Array::Below({23}, 5, random), DType::kI64);
    job_.seed = random() >> 1;
    job_.data = {.train = {"npy", "x.npy", "y.npy"}, .eval = DataSource{"npy", "x.npy", "y.npy"}};
    job_.model.layers = {{"conv2d", {{"out_channels", 4}, {"kernel_size", 3}}, "conv"},
                         {"tanh"},
                         {"avg_pool2d", {{"kernel_size", 2}}},
                         {"dropout", {{"p", 0.3}}},
                         {"flatten"},
                         {"layer_norm", {}, "norm"},
                         {"linear", {{"out_features", 5}}, "head"}};
    job_.loss = {"cross_entropy"};
    job_.optimizer = {"sgd", {{"lr", 0.05}, {"momentum", 0.5}}};
    job_.train = {.batch_size = 10, .steps = 7};
  }

  static absl::Status RunRank(const JobPlan& plan, const RankContext& rank,
                              const TrainerOptions& options, Trained& result) {
    LS_TRY_ASSIGN(const auto replica, Replica::Create(plan.layout(), plan.frozen(), rank.device));
    const auto read = [&]() -> absl::StatusOr<Arrays> {
      LS_TRY_ASSIGN(const auto arena, replica->variables().ReadAgreed(rank.rendezvous));
      const TensorSources state = NameWeights(plan.model(), plan.layout(), SourceOfArena(arena));
      return ParseArrays(Must(JoinWeightsFile(Must(plan.WholeWeights(state)))));
    };
    LS_TRY(replica->Synchronize(rank, [&] { return plan.InitialStateOn(rank.rendezvous.rank()); }));
    LS_TRY_ASSIGN(const auto trainer, Trainer::Create(plan, *replica, rank, options));
    LS_TRY_ASSIGN(result.initial, read());
    while (replica->position().steps < plan.total_steps()) {
      if (replica->position().steps > 0) allocation_count = &result.allocations;
      const absl::StatusOr<StepReport> report = trainer->Step();
      allocation_count = nullptr;
      LS_TRY_ASSIGN(result.steps.emplace_back(), report);
    }
    LS_TRY_ASSIGN(result.eval, trainer->Evaluate());
    LS_TRY_ASSIGN(result.weights, read());
    return absl::OkStatus();
  }

  // Gives the last rank's view.
  Trained Attempt(const Cluster& cluster) const {
    InputFiles files;
    const Registry registry = WithSim({.seed = cluster.sim_seed.value_or(0)});
    const auto plan = Must(JobPlan::Create(
        registry, job_, {cluster.ranks, Mode::kTraining, cluster.bucket_bytes}, files));
    Must(plan->CheckValues());
    std::vector<Trained> results(cluster.ranks);
    RunRanks(cluster.ranks, [&](Rendezvous& group) {
      const auto device = cluster.sim_seed ? OpenSim(registry, group.rank()) : cluster.open();
      const auto inner = Connect(cluster.communicator, group, *device, registry);
      FaultyCommunicator communicator(*inner, cluster.spoil);
      Trained& result = results[group.rank()];
      result.status = RunRank(*plan, {*device, communicator, group}, cluster.options, result);
    });
    for (const Trained& result : results) EXPECT_EQ(result.status.ok(), results.back().status.ok());
    return results.back();
  }

  Trained Train(const Cluster& cluster = {}) const {
    Trained result = Attempt(cluster);
    Must(result.status);
    return result;
  }

  static double Distance(const Arrays& a, const Arrays& b) {
    double squares = 0;
    for (const auto& [name, array] : a) {
      for (size_t i = 0; i < array.values.size(); ++i) {
        squares += std::pow(array.values[i] - b.at(name).values[i], 2);
      }
    }
    return std::sqrt(squares);
  }

  Array inputs_;
  Job job_;
};

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_CORE_TRAINING_H_
