// Training from C++, with ranks as threads.

#include <dlfcn.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "core/state/saver.h"
#include "core/train/trainer.h"
#include "tests/sim/forwarding_communicator.h"
#include "tests/support/files.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace {

thread_local int64_t* allocation_count = nullptr;

}  // namespace

// oneDNN builds a small table of arguments each time that it runs a primitive.
void* operator new(size_t bytes) {
  if (Dl_info caller;
      allocation_count != nullptr && dladdr(__builtin_return_address(0), &caller) != 0 &&
      std::string_view(caller.dli_fname).find("libdnnl") == std::string_view::npos) {
    ++*allocation_count;
  }
  return std::malloc(bytes);
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t) noexcept { std::free(data); }

namespace lockstep::test {
namespace {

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

absl::StatusOr<std::optional<HostState>> LoadOnRank0(const JobPlan& plan, const Rendezvous& group) {
  if (group.rank() > 0) return std::nullopt;
  return plan.InitialState();
}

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
    LS_TRY_ASSIGN(const auto replica, Replica::Create(plan.layout(), rank.device));
    const auto read = [&]() -> absl::StatusOr<Arrays> {
      LS_TRY_ASSIGN(const auto arena, replica->variables().ReadAgreed(rank.rendezvous));
      return ParseArrays(
          SafetensorsFile(Must(NameWeights(plan.model(), plan.layout(), arena))).Join());
    };
    LS_TRY(replica->Synchronize(rank, [&] { return LoadOnRank0(plan, rank.rendezvous); }));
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

TEST_F(Training, AnySplitIntoRanksMicroBatchesAndBucketsMatchesOneRank) {
  job_.train.clip_grad_norm = 1.5;
  const Trained alone = Train();
  EXPECT_GT(Distance(alone.weights, alone.initial), 0.05);
  for (const auto& [cluster, micro_batch_size] :
       std::vector<std::pair<Cluster, int64_t>>{{{1}, 3},
                                                {{2}, 10},
                                                {{3, "tcp", 1}, 2},
                                                {{7, "host", 1, {.overlaps = true}}, 1},
                                                {{.open = [] { return OpenCpu(2); }}, 10}}) {
    job_.train.micro_batch_size = micro_batch_size;
    const Trained split = Train(cluster);
    EXPECT_TRUE(Close(split.weights, alone.weights, 1e-5)) << cluster.ranks;
    EXPECT_NEAR(split.eval.loss, alone.eval.loss, 1e-5);
    for (size_t i = 0; i < alone.steps.size(); ++i) {
      EXPECT_NEAR(split.steps[i].loss, alone.steps[i].loss, 1e-5);
      EXPECT_NEAR(split.steps[i].grad_norm, alone.steps[i].grad_norm, 1e-4);
      EXPECT_EQ(split.steps[i].samples, i % 3 == 2 ? 3 : 10);
    }
  }
}

// tests/scenarios/checks_test.cc shows that this would fail without any one kind of wait.
TEST_F(Training, AnyScheduleOfTheStreamsGivesTheSameBits) {
  job_.train.micro_batch_size = 1;
  auto random = SeededRandom();
  for (const bool reproducible : {false, true}) {
    job_.train.reproducible = reproducible;
    const Trained inline_run = Train({2, "host", 1});
    for (int schedule = 0; schedule < (IsLongRun() ? 100 : 15); ++schedule) {
      const char* communicator = std::array{"sim_peer", "host", "tcp"}[schedule % 3];
      const Trained late = Train(
          {.ranks = 2, .communicator = communicator, .bucket_bytes = 1, .sim_seed = random()});
      ASSERT_TRUE(Close(late.weights, inline_run.weights, 0)) << schedule;
      EXPECT_EQ(late.eval.loss, inline_run.eval.loss);
    }
  }
}

TEST_F(Training, ReproducibleModeIgnoresBucketsOverlapAndLateStreams) {
  job_.train = {.batch_size = 10, .micro_batch_size = 1, .steps = 7, .clip_grad_norm = 0.5};
  const Trained plain = Train();
  job_.train.reproducible = true;
  const Trained alone = Train();
  EXPECT_TRUE(Close(alone.weights, plain.weights, 1e-5));
  for (const Cluster& cluster : std::vector<Cluster>{
           {3, "tcp", 1, {.overlaps = true}}, {.ranks = 4, .bucket_bytes = 1, .sim_seed = 1}}) {
    const Trained split = Train(cluster);
    EXPECT_TRUE(Close(split.weights, alone.weights, 0));
    EXPECT_EQ(split.steps.back().grad_norm, alone.steps.back().grad_norm);
    EXPECT_EQ(split.eval.loss, alone.eval.loss);
  }
}

TEST_F(Training, ReproducibleModeRefusesRanksThatAreNotAlike) {
  job_.train.micro_batch_size = 2;
  job_.train.reproducible = true;
  std::atomic<int> threads = 0;
  EXPECT_TRUE(FailsWith(Attempt({.ranks = 2, .open = [&] { return OpenCpu(++threads); }}).status,
                        {"alike", "1 thread", "2 threads"}));
}

// Rank 1 is a step behind rank 0 and rank 2 has no state. The first transfer is spoiled.
TEST_F(Training, RanksTakeTheFurthestStateAndKeepTheirOwnUntilItHasArrived) {
  InputFiles files;
  const auto plan = Must(JobPlan::Create(Builtins(), job_, {3}, files));
  RunRanks(3, [&](Rendezvous& group) {
    const auto device = OpenCpu();
    const auto sound = Connect("host", group, *device);
    FaultyCommunicator faulty(*sound,
                              [](std::string_view, int, std::span<char> data) { data[0] ^= 1; });
    const auto replica = Must(Replica::Create(plan->layout(), *device));
    const auto load = [&] { return LoadOnRank0(*plan, group); };
    Must(replica->Synchronize({*device, *sound, group}, load));
    const uint64_t old_hash = Must(replica->variables().Hash());
    const auto newcomer = Must(Replica::Create(plan->layout(), *device));
    Replica& own = group.rank() == 2 ? *newcomer : *replica;
    const std::vector<char> later(plan->layout().bytes(), 7);
    if (group.rank() == 0) {
      Must(own.variables().Assign(later));
      own.position() = {1, false, 0.5};
    }
    EXPECT_TRUE(
        FailsWith(own.Synchronize({*device, faulty, group}, load), {"ranks 1, 2 did not arrive"}));
    EXPECT_TRUE(group.rank() != 1 || Must(own.variables().Hash()) == old_hash);
    Must(own.Synchronize({*device, *sound, group}, load));
    EXPECT_TRUE(Must(own.variables().ReadAgreed(group)) == later);
    EXPECT_TRUE(own.position().steps == 1 && !own.position().settled && own.position().best == 0.5);
  });
}

TEST_F(Training, ASnapshotThatRanksDisagreeOnIsNotWritten) {
  InputFiles files;
  const auto plan = Must(JobPlan::Create(Builtins(), job_, {2}, files));
  std::atomic<int> writes = 0;
  RunRanks(2, [&](Rendezvous& group) {
    const auto device = OpenCpu();
    const auto replica = Must(Replica::Create(plan->layout(), *device));
    const auto saver = Must(Saver::Create(plan->layout(), 2, *device, [&](const Snapshot&) {
      ++writes;
      return absl::OkStatus();
    }));
    saver->Attach({std::shared_ptr<Rendezvous>(), &group});
    for (const int value : {0, group.rank()}) {
      Must(replica->variables().Assign(
          std::vector(plan->layout().bytes(), static_cast<char>(value))));
      Must(saver->Save(*replica, {.checkpoint = true}));
    }
    EXPECT_TRUE(FailsWith(saver->Wait(), {"ranks 0, 1", "differ from each other"}));
  });
  EXPECT_EQ(writes, 1);
}

TEST_F(Training, AStepAllocatesNothing) {
  job_.model.layers.insert(job_.model.layers.begin() + 1,
                           {{"batch_norm2d"}, {"relu"}, {"max_pool2d", {{"kernel_size", 2}}}});
  job_.optimizer = {"adamw"};
  job_.train.micro_batch_size = 3;
  for (const char* communicator : {"host", "tcp"}) {
    EXPECT_EQ(Train({2, communicator, 1}).allocations, 0);
  }
  job_.train.reproducible = true;
  EXPECT_EQ(Train({3, "host", 1}).allocations, 0);
  EXPECT_GT(Train({.sim_seed = 1}).allocations, 0) << "the counter is broken";
}

TEST_F(Training, ACopyThatArrivesAsZerosIsCaughtBeforeStep1) {
  const Trained run =
      Attempt({.ranks = 3, .spoil = [](std::string_view call, int rank, std::span<char> data) {
                 if (call == "broadcast" && rank == 1) std::ranges::fill(data, 0);
               }});
  EXPECT_TRUE(FailsWith(run.status, {"weights on rank 1 did not arrive as sent"}));
}

TEST_F(Training, ReplicasThatDriftedApartAreNotSaved) {
  job_.checks.reduction = false;
  const Trained run =
      Attempt({.ranks = 2, .spoil = [](std::string_view call, int rank, std::span<char> data) {
                 if (call == "float32" && rank == 1) data[2] ^= 1;
               }});
  EXPECT_TRUE(FailsWith(run.status, {"ranks 0, 1", "differ from each other"}));
}

TEST_F(Training, ASumThatMissesSamplesIsCaught) {
  job_.checks.reduction = false;
  const Trained run =
      Attempt({.ranks = 2, .spoil = [](std::string_view call, int, std::span<char> data) {
                 if (call == "float64") std::ranges::fill(data, 0);
               }});
  EXPECT_TRUE(FailsWith(run.status, {"cover 0 samples of a batch of 10"}));
}

TEST_F(Training, ClippingScalesTheReducedGradientToTheLimit) {
  job_.optimizer = {"sgd", {{"lr", 1.0}}};
  job_.train.steps = 1;
  const Trained free = Train({2});
  EXPECT_NEAR(Distance(free.weights, free.initial), free.steps[0].grad_norm, 1e-5);
  job_.train.clip_grad_norm = 0.01;
  const Trained clipped = Train({2});
  EXPECT_NEAR(Distance(clipped.weights, clipped.initial), 0.01, 1e-6);
  EXPECT_EQ(clipped.steps[0].grad_norm, free.steps[0].grad_norm);
}

TEST_F(Training, FreezeAndNoDecayTouchOnlyWhatTheyName) {
  job_.train.steps = 1;
  job_.model.freeze = {{"conv.*", "norm.bias"}};
  job_.no_decay = {{"*.bias"}};
  const Trained plain = Train({2});
  job_.optimizer.attrs.Set("weight_decay", 2.0);
  const Trained decayed = Train({2});
  for (const auto& [name, start] : plain.initial) {
    const bool frozen = name.starts_with("conv") || name == "norm.bias";
    EXPECT_EQ(plain.weights.at(name).values == start.values, frozen) << name;
    Array expected = plain.weights.at(name);
    for (size_t i = 0; i < start.values.size() && !frozen && name.ends_with("weight"); ++i) {
      expected.values[i] -= 0.05 * 2 * start.values[i];
    }
    EXPECT_TRUE(Close(decayed.weights.at(name), expected, 1e-6)) << name;
  }
}

TEST_F(Training, RunningStatisticsComeFromTheWholeBatchOnceAStep) {
  job_.model.layers.insert(job_.model.layers.begin(), {"batch_norm2d", {{"momentum", 0.25}}, "bn"});
  job_.train = {.batch_size = 23, .micro_batch_size = 3, .steps = 1};
  const Arrays weights = Train({3}).weights;
  EXPECT_THAT(weights.at("bn.num_batches_tracked").values, ElementsAre(1));
  for (size_t channel = 0; channel < 2; ++channel) {
    Floats x;
    for (size_t i = 0; i < inputs_.values.size(); ++i) {
      if (i / 36 % 2 == channel) x.push_back(inputs_.values[i]);
    }
    const double mean = std::reduce(x.begin(), x.end()) / std::ssize(x);
    double variance = 0;
    for (const double value : x) variance += (value - mean) * (value - mean) / (std::ssize(x) - 1);
    EXPECT_NEAR(weights.at("bn.running_mean").values[channel], 0.25 * mean, 1e-6);
    EXPECT_NEAR(weights.at("bn.running_var").values[channel], 0.75 + 0.25 * variance, 1e-6);
  }
  job_.model.freeze = {{"bn.*"}};
  const Trained frozen = Train({2});
  for (const char* name : {"bn.running_mean", "bn.running_var", "bn.num_batches_tracked"}) {
    EXPECT_EQ(frozen.weights.at(name).values, frozen.initial.at(name).values);
  }
}

TEST_F(Training, InitialWeightsFollowPyTorchsDistributionsAndTheSeed) {
  WriteNpy("x.npy", Array::Filled({23, 1}, 1));
  job_.model.layers = {{"embedding",
                        {{"num_embeddings", 100}, {"embedding_dim", 400}, {"padding_idx", -1}},
                        "table"},
                       {"flatten"},
                       {"linear", {{"out_features", 100}}, "head"}};
  job_.train.steps = 1;
  const Arrays initial = Train().initial;
  const auto deviation = [](const Floats& x) {
    return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / std::ssize(x));
  };
  const Floats& table = initial.at("table.weight").values;
  EXPECT_NEAR(deviation({table.begin(), table.end() - 400}), 1, 0.02);
  EXPECT_EQ(deviation({table.end() - 400, table.end()}), 0);
  const Floats& head = initial.at("head.weight").values;
  EXPECT_NEAR(deviation(head), 0.05 / std::sqrt(3), 0.0005);
  EXPECT_NEAR(std::ranges::min(head), -0.05, 1e-4);
  EXPECT_NEAR(std::ranges::max(head), 0.05, 1e-4);
  EXPECT_TRUE(Close(Train({2}).initial, initial, 0));
  ++job_.seed;
  EXPECT_GT(Distance(Train().initial, initial), 100);
}

}  // namespace
}  // namespace lockstep::test
