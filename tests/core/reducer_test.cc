// The order of sums in reproducible mode, against a plain recursive one.

#include "core/reduce/reducer.h"

#include <cmath>

#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace lockstep::test {
namespace {

constexpr int64_t kElements = 301;
using Leaf = std::vector<float>;

// Adds neighbours in pairs, level by level.
Leaf PairwiseSum(std::vector<Leaf> level) {
  while (level.size() > 1) {
    std::vector<Leaf> above;
    for (size_t i = 0; i < level.size(); i += 2) {
      Leaf& sum = above.emplace_back(level[i]);
      for (int64_t e = 0; e < kElements && i + 1 < level.size(); ++e) sum[e] += level[i + 1][e];
    }
    level = std::move(above);
  }
  return level.front();
}

TEST(Reducer, AddsMicroBatchesInOneTreeOnAnyNumberOfRanks) {
  auto random = SeededRandom();
  std::vector<Leaf> leaves(37);
  ReducerOptions options = {.slots = 8};
  for (Leaf& leaf : leaves) {
    for (const double x : Array::Normal({kElements}, random).values) {
      leaf.push_back(std::ldexp(static_cast<float>(x), static_cast<int>(random() % 20)));
    }
    options.batch_sizes.insert(std::ssize(options.batch_sizes) + 1);
  }
  const TensorSpec bucket = {DType::kF32, {kElements}};
  const BucketTensor tensor = {0, {0, kElements}, "w"};
  for (const int ranks : {1, 2, 3, 5, 7}) {
    RunRanks(ranks, [&](Rendezvous& group) {
      const auto device = OpenCpu();
      const auto stream = Must(device->NewStream("test"));
      const auto communicator = Connect(ranks == 3 ? "tcp" : "host", group, *device);
      ReducerOptions own = options;
      own.share = {group.rank(), ranks, 1, /*reproducible=*/true};
      const auto reducer = Must(Reducer::Create(Builtins(), {*device, *communicator, group},
                                                *stream, {&bucket, 1}, {&tensor, 1}, own));
      for (const int64_t count : own.batch_sizes) {
        Must(reducer->Begin(count));
        for (int64_t i = 0; i < own.share.CountMicroBatches(count); ++i) {
          std::ranges::copy(leaves[own.share.MicroBatch(count, i).begin],
                            reducer->Target(0, i).buffer().as<float>());
          Must(reducer->Written(0, i));
        }
        Must(reducer->Finish());
        const float* sum = reducer->sum(0).buffer().as<float>();
        EXPECT_TRUE(Leaf(sum, sum + kElements) ==
                    PairwiseSum({leaves.begin(), leaves.begin() + count}))
            << count << " leaves on " << ranks << " ranks";
      }
    });
  }
}

TEST(SumPlan, AsksForExactlyTheSlotsThatItUses) {
  for (int64_t leaves = 1; leaves < 70; ++leaves) {
    for (Share share = {0, 3, 1, true}; share.rank < share.ranks; ++share.rank) {
      const SumPlan plan(share, leaves);
      int highest = 0;
      for (int64_t i = 0; i < plan.micro_batches(); ++i)
        highest = std::max(highest, plan.MoveOf(i).slot);
      EXPECT_EQ(plan.slots(), highest + 1);
    }
  }
}

}  // namespace
}  // namespace lockstep::test
