// Tests the contract of core/collective/communicator.h on every communicator, and on host staging
// with the simulated device. If a GPU is under test, it tests NCCL.

#include <csignal>
#include <cstring>
#include <thread>

#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "core/collective/signature.h"
#include "core/plugin/plugin.h"
#include "tests/backends/subject.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

// Sizes in float32 elements: zero, odd sizes, and both sides of each change of algorithm.
constexpr std::array<int64_t, 10> kCounts = {0, 1, 7, 9, 65, 1024, 1025, 5003, 131073, 262147};

// Which ranks take their buffers from Communicator::Allocate.
enum class Memory { kShared, kPrivate, kMixed };
constexpr std::array kMemories = {Memory::kShared, Memory::kPrivate, Memory::kMixed};

// Returns a value that depends on the index, the sender and the receiver.
float Pattern(int64_t index, int from, int to = 0) {
  return static_cast<float>(index % 1009 + 2003 * from + 31 * to);
}

// These tests fill and read buffers directly, so the simulated device exposes its memory.
const Registry& WithOpenSim() {
  static const auto* const kRegistry = new Registry(WithSim({.exposes_memory = true}));
  return *kRegistry;
}

// Under mpirun each process is one rank, and they meet in the folder LOCKSTEP_TEST_MEETING.
const char* const kMpiPlugin = std::getenv("LOCKSTEP_TEST_MPI");

int MpiNumber(const std::string& name) {
  return std::stoi(std::getenv(("OMPI_COMM_WORLD_" + name).c_str()));
}

const Registry& Communicators() {
  static const auto* const kRegistry = [] {
    auto* registry = new Registry(Builtins());
    if (kMpiPlugin != nullptr) Must(LoadPlugin(kMpiPlugin, *registry));
    return registry;
  }();
  return *kRegistry;
}

void RunGroup(int ranks, const std::function<void(Rendezvous&)>& body) {
  if (kMpiPlugin == nullptr) return RunRanks(ranks, body);
  ASSERT_EQ(ranks, MpiNumber("SIZE"));
  static int groups = 0;
  const std::string file = absl::StrCat(std::getenv("LOCKSTEP_TEST_MEETING"), "/", ++groups);
  // Coordinators stay alive, as other processes may still need the last one.
  static std::vector<std::unique_ptr<Coordinator>> coordinators;
  if (MpiNumber("RANK") == 0) {
    coordinators.push_back(Must(Coordinator::Start({.ranks = ranks})));
    WriteText(file + "~", coordinators.back()->address());
    std::filesystem::rename(file + "~", file);
  }
  WaitUntil([&] { return std::filesystem::exists(file); });
  const Joined joined = JoinAs(ReadText(file), MpiNumber("RANK"));
  body(*joined.group.rendezvous);
  Must(joined.group.rendezvous->Exchange("the end", "", absl::Minutes(1)));
}

Strings Subjects() {
  if (kMpiPlugin != nullptr) return {"mpi"};
  if (DeviceUnderTest() == "cuda") return {"nccl"};
  Strings names = Builtins().Names<CommunicatorDef>();
  for (const std::string& name : Builtins().Names<CommunicatorDef>())
    names.push_back("staged_" + name);
  names.insert(names.end(),
               {"host_by_ring", "host_by_one_device", "tcp_by_ring", "tcp_by_one_device",
                "split_host", "split_tcp", "split_host_by_hierarchical"});
  return names;
}

class Rank {
 public:
  Rank(const std::string& name, Rendezvous& group, LinkTap* tap = nullptr)
      : rank(group.rank()),
        size(group.size()),
        device_(name.starts_with("staged_") ? OpenSim(WithOpenSim(), rank)
                                            : OpenDeviceUnderTest({rank})),
        comm(name, group, *device_, Communicators(), tap) {}

  // Returns an array whose address is not aligned to a vector.
  template <typename T = float>
  std::span<T> Array(Memory memory, int64_t count) {
    const size_t bytes = (count + 1) * sizeof(T);
    Buffer buffer =
        Must(memory == Memory::kPrivate ? device_->Allocate(bytes) : comm->Allocate(bytes));
    if (memory == Memory::kMixed && rank % 2 == 1) buffer = Must(device_->Allocate(bytes));
    return {buffers_.emplace_back(buffer).as<T>() + 1, static_cast<size_t>(count)};
  }

  const int rank;
  const int size;

 private:
  std::unique_ptr<Device> device_;
  std::vector<Buffer> buffers_;

 public:
  const Subject comm;
};

template <typename T, typename F>
void Fill(std::span<T> values, F f) {
  T* data = values.data();
  for (int64_t i = 0, count = std::ssize(values); i < count; ++i) data[i] = f(i);
}

// Checks the values and then overwrites them, so a peer that still read the buffer would fail.
template <typename T, typename F>
void ExpectThenSpoil(std::span<T> values, F f) {
  const T* data = values.data();
  int64_t wrong = 0;
  for (int64_t i = 0, count = std::ssize(values); i < count; ++i) wrong += data[i] == f(i) ? 0 : 1;
  std::memset(values.data(), 0xff, values.size_bytes());
  EXPECT_EQ(wrong, 0) << "of " << values.size();
}

class Contract : public testing::TestWithParam<std::tuple<std::string, int>> {
 protected:
  static void OnEveryRank(const std::function<void(Rank&)>& body) {
    RunGroup(std::get<1>(GetParam()), [&](Rendezvous& group) {
      Rank self(std::get<0>(GetParam()), group);
      body(self);
    });
  }

  static void ForEachMemoryAndCount(const std::function<void(Rank&, Memory, int64_t)>& body) {
    OnEveryRank([&](Rank& self) {
      for (const Memory memory : kMemories) {
        for (const int64_t count : kCounts) body(self, memory, count);
      }
    });
  }
};

TEST_P(Contract, AllReduceSums) {
  ForEachMemoryAndCount([](Rank& self, Memory memory, int64_t count) {
    const std::span<float> values = self.Array(memory, count);
    Fill(values, [&](int64_t i) { return Pattern(i, self.rank); });
    Must(self.comm->AllReduce(values.data(), count, DType::kF32));
    const int n = self.size;
    ExpectThenSpoil(values, [&](int64_t i) { return n * (Pattern(i, 0) + Pattern(i, n - 1)) / 2; });
  });
}

template <typename T>
void CheckWideSum(Rank& self, DType dtype, T unit) {
  for (const int64_t count : {3, 1031}) {
    const std::span<T> values = self.Array<T>(Memory::kPrivate, count);
    Fill(values, [&](int64_t i) { return static_cast<T>(unit * self.rank - i); });
    Must(self.comm->AllReduce(values.data(), count, dtype));
    const int n = self.size;
    ExpectThenSpoil(values,
                    [&](int64_t i) { return static_cast<T>(unit * (n - 1) * n / 2 - i * n); });
  }
}

TEST_P(Contract, AllReduceKeepsEveryTypesPrecision) {
  OnEveryRank([](Rank& self) {
    CheckWideSum<double>(self, DType::kF64, 0x1p40 + 1);
    CheckWideSum<int32_t>(self, DType::kI32, (1 << 25) + 1);
    CheckWideSum<int64_t>(self, DType::kI64, (int64_t{1} << 55) + 1);
  });
}

TEST_P(Contract, AllReduceLeavesTheSameBitsOnEveryRank) {
  const uint64_t seed = SeededRandom()();
  OnEveryRank([&](Rank& self) {
    std::mt19937_64 random(seed + self.rank);
    for (const size_t count : {5, 3001}) {
      std::vector<float> values(count);
      for (float& value : values) value = std::lognormal_distribution<float>(0, 5)(random);
      std::vector<float> all(count * self.size);
      Must(self.comm->AllReduce(values.data(), count, DType::kF32));
      Must(self.comm->AllGather(values.data(), all.data(), count * sizeof(float)));
      ExpectThenSpoil<float>(all, [&](int64_t i) { return values[i % count]; });
    }
  });
}

TEST_P(Contract, BroadcastCopiesFromAnyRoot) {
  ForEachMemoryAndCount([](Rank& self, Memory memory, int64_t count) {
    const int root = static_cast<int>(count % self.size);
    const std::span<float> values = self.Array(memory, count);
    Fill(values, [&](int64_t i) { return Pattern(i, self.rank); });
    Must(self.comm->Broadcast(values.data(), values.size_bytes(), root));
    ExpectThenSpoil(values, [&](int64_t i) { return Pattern(i, root); });
  });
}

TEST_P(Contract, AllGatherJoinsInRankOrderAlsoInPlace) {
  ForEachMemoryAndCount([](Rank& self, Memory memory, int64_t count) {
    if (count * self.size > 600'000) count /= self.size;
    const std::span<float> all = self.Array(memory, count * self.size);
    const std::span<float> own =
        count % 2 == 1 ? all.subspan(self.rank * count, count) : self.Array(memory, count);
    Fill(own, [&](int64_t i) { return Pattern(i, self.rank); });
    Must(self.comm->AllGather(own.data(), all.data(), own.size_bytes()));
    ExpectThenSpoil(all,
                    [&](int64_t i) { return Pattern(i % count, static_cast<int>(i / count)); });
  });
}

TEST_P(Contract, AllToAllMovesUnequalAndEmptyParts) {
  ForEachMemoryAndCount([](Rank& self, Memory memory, int64_t count) {
    const auto elements = [&](int from, int to) {
      return (2 * from + to + 1) % 3 * count / self.size;
    };
    const std::span<float> source = self.Array(memory, 2 * count);
    const std::span<float> target = self.Array(memory, 2 * count);
    std::vector<size_t> send_bytes;
    std::vector<size_t> receive_bytes;
    for (int r = 0, at = 0; r < self.size; at += elements(self.rank, r++)) {
      Fill(source.subspan(at, elements(self.rank, r)),
           [&](int64_t i) { return Pattern(i, self.rank, r); });
      send_bytes.push_back(elements(self.rank, r) * sizeof(float));
      receive_bytes.push_back(elements(r, self.rank) * sizeof(float));
    }
    Must(self.comm->AllToAll(source.data(), send_bytes, target.data(), receive_bytes));
    std::memset(source.data(), 0xff, source.size_bytes());
    for (int r = 0, at = 0; r < self.size; at += elements(r++, self.rank)) {
      ExpectThenSpoil(target.subspan(at, elements(r, self.rank)),
                      [&](int64_t i) { return Pattern(i, r, self.rank); });
    }
  });
}

// Slices of unequal sizes, some empty, and not in the ranks' order. A twin may be the rank itself.
std::vector<TwinnedSlice> UnevenSlices(int64_t count, int ranks) {
  std::mt19937_64 random(count);
  std::vector<int64_t> cuts = {0, count};
  while (std::ssize(cuts) <= ranks) cuts.push_back(random() % 4 == 0 ? 0 : random() % (count + 1));
  std::ranges::sort(cuts);
  std::vector<TwinnedSlice> slices(ranks);
  for (int r = 0; r < ranks; ++r)
    slices[r] = {{cuts[r], cuts[r + 1]}, static_cast<int>(random() % ranks)};
  std::ranges::shuffle(slices, random);
  return slices;
}

std::vector<Range> BytesOf(const std::vector<TwinnedSlice>& slices) {
  std::vector<Range> bytes(slices.size());
  for (size_t r = 0; r < slices.size(); ++r)
    bytes[r] = {4 * slices[r].elements.begin, 4 * slices[r].elements.end};
  return bytes;
}

TEST_P(Contract, ReduceScatterGivesEachSumToItsRankAndItsTwin) {
  ForEachMemoryAndCount([](Rank& self, Memory memory, int64_t count) {
    const std::span<float> values = self.Array(memory, count);
    Fill(values, [&](int64_t i) { return Pattern(i, self.rank); });
    const int n = self.size;
    const std::vector<TwinnedSlice> slices = UnevenSlices(count, n);
    Must(self.comm->ReduceScatter(values.data(), count, DType::kF32, slices));
    for (int r = 0; r < n; ++r) {
      const Range own = slices[r].elements;
      if (r != self.rank && slices[r].twin != self.rank) continue;
      ExpectThenSpoil(values.subspan(own.begin, own.size()), [&](int64_t i) {
        return n * (Pattern(own.begin + i, 0) + Pattern(own.begin + i, n - 1)) / 2;
      });
    }
    std::memset(values.data(), 0xff, values.size_bytes());
  });
}

TEST_P(Contract, ReduceScatterLeavesTheSameBitsOnTwins) {
  const uint64_t seed = SeededRandom()();
  OnEveryRank([&](Rank& self) {
    constexpr int64_t kEach = 3001;
    std::mt19937_64 random(seed + self.rank);
    const std::span<float> values = self.Array(Memory::kShared, kEach * self.size);
    Fill(values, [&](int64_t) { return std::lognormal_distribution<float>(0, 5)(random); });
    std::vector<TwinnedSlice> slices(self.size);
    for (int r = 0; r < self.size; ++r)
      slices[r] = {{r * kEach, (r + 1) * kEach}, (r + 1) % self.size};
    Must(self.comm->ReduceScatter(values.data(), std::ssize(values), DType::kF32, slices));
    const std::span<float> twinned =
        values.subspan((self.rank + self.size - 1) % self.size * kEach, kEach);
    const std::vector<float> own(twinned.begin(), twinned.end());
    Must(self.comm->AllGatherSlices(values.data(), BytesOf(slices)));
    ExpectThenSpoil(twinned, [&](int64_t i) { return own[i]; });
  });
}

TEST_P(Contract, AllGatherSlicesFillsEverySlice) {
  ForEachMemoryAndCount([](Rank& self, Memory memory, int64_t count) {
    const std::span<float> values = self.Array(memory, count);
    Fill(values, [&](int64_t i) { return Pattern(i, self.rank); });
    const std::vector<TwinnedSlice> slices = UnevenSlices(count, self.size);
    Must(self.comm->AllGatherSlices(values.data(), BytesOf(slices)));
    for (int r = 0; r < self.size; ++r) {
      const Range theirs = slices[r].elements;
      ExpectThenSpoil(values.subspan(theirs.begin, theirs.size()),
                      [&](int64_t i) { return Pattern(theirs.begin + i, r); });
    }
  });
}

TEST_P(Contract, ManySmallCallsNeverMix) {
  OnEveryRank([](Rank& self) {
    for (int64_t call = 0; call < 300; ++call) {
      int64_t value = call + self.rank;
      Must(self.comm->AllReduce(&value, 1, DType::kI64));
      ASSERT_EQ(value, call * self.size + self.size * (self.size - 1) / 2);
    }
  });
}

std::vector<std::tuple<std::string, int>> SubjectsAndRanks() {
  std::vector<std::tuple<std::string, int>> cases;
  for (const std::string& name : Subjects()) {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      const bool is_main = name == "host" || name == "tcp";
      if (name == "mpi" ? ranks == MpiNumber("SIZE") : is_main || ranks <= 3 || ranks == 7)
        cases.emplace_back(name, ranks);
    }
  }
  return cases;
}

std::string NameOfCase(const testing::TestParamInfo<std::tuple<std::string, int>>& info) {
  return absl::StrCat(std::get<0>(info.param), "_", std::get<1>(info.param));
}

INSTANTIATE_TEST_SUITE_P(All, Contract, testing::ValuesIn(SubjectsAndRanks()), NameOfCase);

// Counts the transfers that arrive at a rank, and corrupts the one whose number is `victim`.
struct OneBadTransfer : LinkTap {
  explicit OneBadTransfer(LinkFault fault) : fault(std::move(fault)) {}

  bool Taps(int) const override { return true; }
  void Deliver(int from, const char* source, char* target, size_t bytes) override {
    if (bytes > 0 && transfers++ == victim) {
      if (fault.Deliver(source, target, bytes)) bad_sender = from;
      return;
    }
    fault.Remember(source, bytes);
    std::copy_n(source, bytes, target);
  }

  LinkFault fault;
  int transfers = 0;
  int victim = -1;
  std::optional<int> bad_sender;
};

class Checksums : public Contract {
 protected:
  struct Trial {
    Signature::Kind collective;
    Memory memory;
    int64_t count;
    LinkFault fault;
    uint64_t choice;  // Picks the root, and the transfer that goes wrong.
  };

  // Runs the collective on values that depend on `round`, and returns what this rank then holds.
  static absl::StatusOr<std::string> Run(const Trial& trial, Rank& self, std::span<float> source,
                                         std::span<float> target, int round) {
    using enum Signature::Kind;
    Fill(source, [&](int64_t i) { return Pattern(i, self.rank, round) / 7; });
    if (trial.collective == kReduceScatter || trial.collective == kAllGatherSlices) {
      std::vector<TwinnedSlice> slices(self.size);
      for (int r = 0; r < self.size; ++r)
        slices[r] = {EvenShare(trial.count, self.size, r), (r + 1) % self.size};
      LS_TRY(trial.collective == kReduceScatter
                 ? self.comm->ReduceScatter(source.data(), trial.count, DType::kF32, slices)
                 : self.comm->AllGatherSlices(source.data(), BytesOf(slices)));
      const Range twinned = slices[(self.rank + self.size - 1) % self.size].elements;
      return std::string(reinterpret_cast<const char*>(source.data() + twinned.begin),
                         twinned.size() * sizeof(float));
    }
    const bool is_in_place = trial.collective == kAllReduce || trial.collective == kBroadcast;
    const std::vector<size_t> each(self.size, source.size_bytes() / self.size);
    const int root = static_cast<int>(trial.choice % self.size);
    LS_TRY(trial.collective == kAllReduce
               ? self.comm->AllReduce(source.data(), trial.count, DType::kF32)
           : trial.collective == kBroadcast
               ? self.comm->Broadcast(source.data(), source.size_bytes(), root)
           : trial.collective == kAllGather
               ? self.comm->AllGather(source.data(), target.data(), each[0])
               : self.comm->AllToAll(source.data(), each, target.data(), each));
    return std::string(reinterpret_cast<const char*>((is_in_place ? source : target).data()),
                       is_in_place ? source.size_bytes() : each[0] * self.size);
  }

  // Returns whether the fault changed any byte. Zeros, for one, may be just what was sent.
  static bool ExpectFound(const Trial& trial) {
    const auto& [name, ranks] = GetParam();
    std::atomic<bool> has_fired = false;
    RunGroup(ranks, [&](Rendezvous& group) {
      OneBadTransfer tap(trial.fault);
      Rank self(name, group, &tap);
      const std::span<float> source = self.Array(trial.memory, trial.count);
      const std::span<float> target = self.Array(Memory::kPrivate, trial.count);
      const std::string right = Must(Run(trial, self, source, target, 1));
      tap.transfers = 0;
      Must(Run(trial, self, source, target, 2));  // Stale and dropped transfers leave its data.

      const std::string marks(std::exchange(tap.transfers, 0), static_cast<char>('0' + self.rank));
      const std::string all =
          absl::StrJoin(Must(group.Exchange("transfers", marks, absl::Minutes(1))), "");
      const size_t chosen = trial.choice / ranks % all.size();
      if (all[chosen] == '0' + self.rank)
        tap.victim = static_cast<int>(chosen - all.find(all[chosen]));

      const absl::StatusOr<std::string> result = Run(trial, self, source, target, 1);
      if (tap.bad_sender) {
        has_fired = true;
        EXPECT_EQ(FaultKindOf(result.status()), fault::kBadLink) << result.status();
        EXPECT_THAT(FaultRanksOf(result.status()), ElementsAre(*tap.bad_sender, self.rank));
        EXPECT_EQ(self.comm->Broadcast(source.data(), 0, 0), result.status());
      } else {
        EXPECT_TRUE(result.ok() ? *result == right : absl::IsUnavailable(result.status()))
            << "rank " << self.rank << ": " << result.status();
      }
      Must(group.Exchange("done", "", absl::Minutes(1)));
    });
    return has_fired;
  }
};

TEST_P(Checksums, AWrongTransferNamesItsLinkAndNoRankReturnsWrongData) {
  using enum Signature::Kind;
  using enum LinkFault::Kind;
  std::mt19937_64 random = SeededRandom();
  random.seed(random() + std::hash<std::string>()(NameOfCase({GetParam(), 0})));
  // In the header's first line, in the header, in one window, and in two.
  constexpr std::array<int64_t, 4> kSizes = {3, 61, 5003, 140'001};
  for (int round = 0; round < (IsLongRun() ? 20 : 1); ++round) {
    for (const Signature::Kind collective :
         {kAllReduce, kBroadcast, kAllGather, kAllToAll, kReduceScatter, kAllGatherSlices}) {
      for (const int64_t count : kSizes) {
        for (bool has_fired = false; !has_fired;) {
          const LinkFault::Kind kind =
              std::array{kFlip, kFlip, kFlip, kZero, kStale, kDrop}[random() % 6];
          const Trial trial = {collective, kMemories[random() % 3], count,
                               LinkFault(kind, static_cast<int>(random() % 32), random()),
                               random()};
          SCOPED_TRACE(absl::StrCat("collective ", collective, ", count ", count));
          has_fired = ExpectFound(trial);
          ASSERT_TRUE(has_fired || kind != kFlip);
        }
      }
    }
  }
}

// The communicators that move host memory, with shared memory on all or some of their links.
std::vector<std::tuple<std::string, int>> SharingSubjectsAndRanks() {
  std::vector<std::tuple<std::string, int>> cases = SubjectsAndRanks();
  std::erase_if(cases, [](const auto& one) {
    const auto& [name, ranks] = one;
    return !(name.starts_with("host") && ranks >= 2) &&
           !(name.starts_with("split_host") && ranks >= 3);
  });
  return cases;
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Checksums);
INSTANTIATE_TEST_SUITE_P(All, Checksums, testing::ValuesIn(SharingSubjectsAndRanks()), NameOfCase);

class Failures : public testing::TestWithParam<std::string> {
 protected:
  // Ranks 0 and 1 all-reduce with a third in another process, which then gets `signal`.
  static void SignalAPeerMidway(int signal, int64_t count, absl::Duration heartbeat_timeout,
                                const std::function<void(const absl::Status&)>& check) {
    const auto coordinator =
        Must(Coordinator::Start({.ranks = 3, .heartbeat_timeout = heartbeat_timeout}));
    const Process peer({"tests/backends/doomed_peer", coordinator->address(), "2", GetParam(),
                        absl::StrCat(count)});
    RunWorkers(*coordinator, 2, [&](Rendezvous& group) {
      Rank self(GetParam(), group);
      const Buffer buffer = Must(self.comm->Allocate(count * sizeof(float)));
      absl::Status status;
      for (int call = 0; status.ok(); ++call) {
        if (call == 5 && self.rank == 0) kill(peer.pid(), signal);
        status = self.comm->AllReduce(buffer.data(), count, DType::kF32);
      }
      check(status);
      EXPECT_EQ(self.comm->Broadcast(buffer.data(), 0, 0), status);
    });
  }
};

// The heartbeat timeout is beyond the test's own, so only the communicator can have noticed.
TEST_P(Failures, APeerThatDiesFailsEveryOtherRank) {
  for (const int64_t count : {1, 1'000'003}) {
    SignalAPeerMidway(SIGKILL, count, absl::Hours(1), [](const absl::Status& status) {
      EXPECT_TRUE(absl::IsUnavailable(status)) << status;
      EXPECT_TRUE(FailsWith(status, {GetParam() == "nccl" ? "lost the connection to"
                                                          : "lost the connection to rank"}));
    });
  }
}

TEST_P(Failures, APeerThatFreezesEndsTheWaitWhenItsHeartbeatsStop) {
  SignalAPeerMidway(SIGSTOP, 1'000'003, absl::Seconds(1), [](const absl::Status& status) {
    EXPECT_TRUE(absl::IsUnavailable(status) || FailsWith(status, {"rank 2", "no heartbeat"}))
        << status;
  });
}

TEST_P(Failures, AbortFromAnotherThreadEndsAWaitAndFailsThePeers) {
  RunGroup(2, [](Rendezvous& group) {
    Rank self(GetParam(), group);
    float value = 0;
    if (self.rank == 0) {
      const std::jthread aborter([&] {
        absl::SleepFor(absl::Milliseconds(50));
        self.comm->Abort(absl::CancelledError("enough"));
      });
      EXPECT_EQ(self.comm->AllReduce(&value, 1, DType::kF32), absl::CancelledError("enough"));
    }
    Must(group.Exchange("aborted", "", absl::Minutes(1)));
    // Rank 0's contribution to the first call may have arrived whole.
    absl::Status status = self.comm->AllReduce(&value, 1, DType::kF32);
    status.Update(self.comm->AllReduce(&value, 1, DType::kF32));
    EXPECT_EQ(status.code(),
              self.rank == 0 ? absl::StatusCode::kCancelled : absl::StatusCode::kUnavailable);
    Must(group.Exchange("done", "", absl::Minutes(1)));
  });
}

TEST_P(Failures, AProbeFindsAFailedPeerBetweenCalls) {
  RunGroup(2, [](Rendezvous& group) {
    Rank self(GetParam(), group);
    Must(self.comm->ProbePeers());
    Must(group.Exchange("probed", "", absl::Minutes(1)));
    if (self.rank == 0) self.comm->Abort(absl::CancelledError("enough"));
    if (self.rank == 1) WaitUntil([&] { return absl::IsUnavailable(self.comm->ProbePeers()); });
    Must(group.Exchange("done", "", absl::Minutes(1)));
  });
}

TEST_P(Failures, DifferentCallsFailWithBothNamed) {
  const auto check = [](const std::function<absl::Status(Communicator&, void*)>& odd_call,
                        const std::string& name) {
    RunGroup(2, [&](Rendezvous& group) {
      Rank self(GetParam(), group);
      std::vector<double> data(9);
      const absl::Status status = self.rank == 0 ? self.comm->AllReduce(data.data(), 8, DType::kF32)
                                                 : odd_call(*self.comm, data.data());
      EXPECT_TRUE(
          FailsWith(status, {"rank 0 is in all_reduce of 8 float32", "rank 1 is in " + name}));
    });
  };
  check([](Communicator& c, void* data) { return c.AllReduce(data, 9, DType::kF32); },
        "all_reduce of 9 float32");
  check([](Communicator& c, void* data) { return c.AllReduce(data, 8, DType::kF64); },
        "all_reduce of 8 float64");
  check([](Communicator& c, void* data) { return c.Broadcast(data, 8, 1); },
        "broadcast of 8 bytes from rank 1");
}

TEST_P(Failures, ImpossibleCallsAreRefused) {
  RunGroup(1, [](Rendezvous& group) {
    char byte = 0;
    EXPECT_TRUE(absl::IsInvalidArgument(Rank(GetParam(), group).comm->Broadcast(&byte, 1, 1)));
    EXPECT_TRUE(
        absl::IsInvalidArgument(Rank(GetParam(), group).comm->AllReduce(&byte, 1, DType::kU8)));
    const std::vector<size_t> one = {1};
    const std::vector<size_t> none = {0};
    EXPECT_TRUE(absl::IsFailedPrecondition(
        Rank(GetParam(), group).comm->AllToAll(&byte, one, nullptr, none)));
  });
}

INSTANTIATE_TEST_SUITE_P(All, Failures, testing::ValuesIn(Subjects()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace lockstep::test
