// Real sharded replicas, with ranks as threads, beside one rank that holds all of the state.

#include <set>

#include "core/base/fault.h"
#include "tests/core/training.h"

namespace lockstep::test {
namespace {

// Counts a rank's collectives and barriers, and reports one as failed after it has taken part.
struct Fuse {
  absl::Status After(const absl::Status& status) {
    return calls++ == blows_at ? absl::UnavailableError("the fuse has blown") : status;
  }

  int blows_at = -1;
  int calls = 0;
};

class FusedCommunicator : public ForwardingCommunicator {
  using Base = ForwardingCommunicator;

 public:
  FusedCommunicator(std::unique_ptr<Communicator> inner, Fuse& fuse)
      : Base(std::move(inner)), fuse_(fuse) {}

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    return fuse_.After(Base::AllReduce(data, count, dtype));
  }
  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    return fuse_.After(Base::Broadcast(data, bytes, root));
  }
  absl::Status AllToAll(const void* source, std::span<const size_t> sent, void* target,
                        std::span<const size_t> received) override {
    return fuse_.After(Base::AllToAll(source, sent, target, received));
  }

 private:
  Fuse& fuse_;
};

class FusedRendezvous : public Rendezvous {
 public:
  FusedRendezvous(Rendezvous& inner, Fuse& fuse) : inner_(inner), fuse_(fuse) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  absl::Status health() const override { return inner_.health(); }
  NetworkLocation location() const override { return inner_.location(); }
  absl::StatusOr<Strings> Exchange(std::string_view name, std::string_view value,
                                   absl::Duration timeout) override {
    absl::StatusOr<Strings> values = inner_.Exchange(name, value, timeout);
    LS_TRY(fuse_.After(values.status()));
    return values;
  }

 private:
  Rendezvous& inner_;
  Fuse& fuse_;
};

class Shards : public Training {
 protected:
  struct Worker {
    std::unique_ptr<Device> device;
    std::unique_ptr<Replica> replica;
    Fuse fuse;
    FaultyCommunicator::Spoil spoil;
    absl::Status status;
    int64_t allocations = 0;
  };
  using Workers = std::vector<std::unique_ptr<Worker>>;

  Shards() {
    job_.model.layers.insert(job_.model.layers.begin() + 1, {"batch_norm2d"});
    job_.optimizer = {"adamw", {{"lr", 0.01}}};
    job_.train = {.batch_size = 10,
                  .micro_batch_size = 3,
                  .steps = 4,
                  .clip_grad_norm = 0.5,
                  .reproducible = true,
                  .ema = AverageSpec()};
  }

  void Plan(bool shards) {
    job_.train.shard = shards;
    plan_ = Must(JobPlan::Create(
        registry_, job_,
        {.ranks = 4, .bucket_bytes = 300, .min_ranks = 1, .device_kind = uses_sim_ ? "sim" : "cpu"},
        files_));
  }

  void Add(Workers& workers, int count) const {
    while (count-- > 0) {
      Worker& worker = *workers.emplace_back(std::make_unique<Worker>());
      worker.device = uses_sim_ ? OpenSim(registry_, count) : OpenCpu();
      worker.replica = Must(Replica::Create(plan_->layout(), plan_->frozen(), *worker.device));
    }
  }

  // One group, which trains up to that step.
  void TrainTo(int64_t step, Workers& workers) {
    RunRanks(static_cast<int>(workers.size()), [&](Rendezvous& group) {
      Worker& worker = *workers[group.rank()];
      worker.fuse.calls = 0;
      auto connected = ConnectCommunicator(registry_, "host", group, *worker.device);
      FusedCommunicator fused(Must(std::move(connected)), worker.fuse);
      FaultyCommunicator communicator(fused, worker.spoil);
      FusedRendezvous rendezvous(group, worker.fuse);
      const RankContext rank = {*worker.device, communicator, rendezvous};
      Replica& replica = *worker.replica;
      worker.status = [&] {
        LS_TRY(replica.Synchronize(rank, [&] {
          if (group.rank() == 0) ++loads_;
          return plan_->InitialStateOn(group.rank());
        }));
        LS_TRY_ASSIGN(const auto trainer, Trainer::Create(*plan_, replica, rank));
        for (bool is_first = true; replica.position().steps < step; is_first = false) {
          if (!is_first) allocation_count = &worker.allocations;
          const absl::Status status = trainer->Step().status();
          allocation_count = nullptr;
          LS_TRY(status);
        }
        return absl::OkStatus();
      }();
      worker.fuse.blows_at = -1;
    });
  }

  // Each array of the state and each copy of its buffers, as the last worker to hold them has them.
  Strings StateOf(Workers& workers) const {
    const StateLayout& layout = plan_->layout();
    std::string arena(layout.bytes(), '?');
    for (const auto& worker : workers) {
      Must(worker->status);
      Replica& replica = *worker->replica;
      Must(Download(replica.stream(), arena.data(), replica.variables().region()));
      if (replica.shards() == nullptr) continue;
      ShardSet& set = replica.shards()->set();
      std::string shards(set.region().size(), '\0');
      Must(Download(replica.stream(), shards.data(), set.region()));
      for (const auto& part :
           set.map().Cut(layout.mirrored_bytes(), layout.bytes() - layout.mirrored_bytes())) {
        if (std::ranges::count(set.shards(), part.shard) > 0)
          arena.replace(part.in_arena, part.bytes, shards, set.OffsetOf(part.shard) + part.in_shard,
                        part.bytes);
      }
    }
    Strings parts;
    for (int array = 0; array < layout.num_arrays(); ++array) {
      parts.push_back(arena.substr(layout.ArrayOffset(array), layout.trained_bytes()));
      if (array <= layout.result_array())
        parts.push_back(arena.substr(layout.BuffersOffset(array), layout.buffers_bytes()));
    }
    return parts;
  }

  Strings Train(bool shards, int ranks) {
    Plan(shards);
    Workers workers;
    Add(workers, ranks);
    TrainTo(4, workers);
    for (const auto& worker : workers) EXPECT_TRUE(uses_sim_ || worker->allocations == 0);
    return StateOf(workers);
  }

  Registry registry_ = WithSim({.seed = SeededRandom()()});
  bool uses_sim_ = false;
  InputFiles files_;
  std::unique_ptr<JobPlan> plan_;
  int loads_ = 0;
};

// The simulated device runs its streams in a random order, and overlaps the collectives.
TEST_F(Shards, ChangeNoBitOnAnyDeviceAndAStepAllocatesNothing) {
  for (const bool uses_sim : {false, true}) {
    uses_sim_ = uses_sim;
    for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
      job_.train.precision = precision;
      const Strings alone = Train(false, 1);
      for (const int ranks : {1, 3, 4}) EXPECT_TRUE(Train(true, ranks) == alone) << ranks;
    }
  }
}

// The second group deals the shards again and makes two steps. At each of its calls in turn, one
// rank is lost and another falls behind.
TEST_F(Shards, OutliveTheLossOfARankAtEveryCall) {
  const Strings alone = Train(false, 1);
  Plan(true);
  int rolled_forward = 0;
  for (int call = 0, calls = 1; call < calls; ++call) {
    SCOPED_TRACE(absl::StrCat("call ", call));
    Workers workers;
    Add(workers, 3);
    TrainTo(1, workers);
    Add(workers, 1);
    std::rotate(workers.begin(), workers.begin() + 1, workers.end());
    const int lost = call % 4;
    workers[lost]->fuse.blows_at = workers[(lost + 1) % 4]->fuse.blows_at = call;
    TrainTo(3, workers);
    if (!workers[lost]->status.ok()) calls = call + 2;
    workers.erase(workers.begin() + lost);
    std::set<int64_t> steps;
    for (const auto& worker : workers) {
      if (const auto& position = worker->replica->position_if_any()) steps.insert(position->steps);
    }
    rolled_forward += steps.size() > 1 ? 1 : 0;
    loads_ = 0;
    TrainTo(0, workers);
    EXPECT_EQ(workers[0]->replica->position().steps, *steps.rbegin());
    TrainTo(4, workers);
    ASSERT_EQ(loads_, 0);
    ASSERT_TRUE(StateOf(workers) == alone);
  }
  EXPECT_EQ(rolled_forward, 2);  // At the two ballots.
}

TEST_F(Shards, ThatLoseBothOwnersAreLoadedAgainWithAllTheOthers) {
  const Strings alone = Train(false, 1);
  Plan(true);
  Workers workers;
  Add(workers, 4);
  TrainTo(2, workers);
  const std::vector<int> twins = workers[0]->replica->shards()->owners().front();
  for (const int twin : twins) workers[twin] = nullptr;
  std::erase(workers, nullptr);
  loads_ = 0;
  TrainTo(4, workers);
  EXPECT_EQ(loads_, 1);
  EXPECT_TRUE(StateOf(workers) == alone);
}

TEST_F(Shards, HaveEveryFlippedBitFoundBeforeTheyMove) {
  Plan(true);
  auto random = SeededRandom();
  for (int trial = 0; trial < 10; ++trial) {
    Workers workers;
    Add(workers, 3);
    TrainTo(1, workers);
    Region& shards = workers[1]->replica->shards()->set().region();
    shards.data()[random() % shards.size()] ^= static_cast<char>(1 << random() % 8);
    Add(workers, 1);
    TrainTo(2, workers);
    EXPECT_TRUE(IsDamage(workers[1]->status)) << workers[1]->status;
    EXPECT_FALSE(workers[3]->replica->position_if_any());
  }
}

// These communicators gather by broadcasts, and have no checksums of their own.
TEST_F(Shards, AWrongGatheredWeightOrSumStopsTheStepOnAllRanks) {
  job_.train.reproducible = false;
  Plan(true);
  for (const auto& [call, words] :
       {std::pair{"broadcast", "gathered weights came out wrong on rank 1"},
        {"float32", "came out wrong on rank 1"}}) {
    Workers workers;
    Add(workers, 3);
    TrainTo(1, workers);
    workers[1]->spoil = [&](std::string_view made, int, std::span<char> data) {
      for (size_t at = 3; made == call && at < data.size(); at += 4) data[at] ^= 16;
    };
    TrainTo(2, workers);
    EXPECT_TRUE(FailsWith(workers[1]->status, {words}));
    for (const auto& worker : workers) EXPECT_EQ(worker->replica->position().steps, 1);
  }
}

TEST_F(Shards, AreNearlyEqualAndCoverEveryByteOnce) {
  job_.model.layers = {{"flatten"}};
  for (const int width : {3000, 700, 900, 1100, 5})
    job_.model.layers.push_back({"linear", {{"out_features", width}}});
  Plan(true);
  const StateLayout& layout = plan_->layout();
  for (const int count : {1, 2, 7, 8, kMostShards}) {
    const ShardMap map(layout, count);
    std::vector<size_t> ends(count);
    for (const auto& part :
         map.Cut(layout.mirrored_bytes(), layout.bytes() - layout.mirrored_bytes()))
      ASSERT_EQ(std::exchange(ends[part.shard], part.in_shard + part.bytes), part.in_shard);
    for (int shard = 0; shard < count; ++shard) {
      EXPECT_EQ(ends[shard], map.Bytes(shard));
      EXPECT_NEAR(static_cast<double>(map.ArrayBytes(shard)),
                  static_cast<double>(layout.trained_bytes()) / count,
                  kPieceElements * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace lockstep::test
