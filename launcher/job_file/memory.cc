#include "launcher/job_file/memory.h"

#include <algorithm>

#include "core/base/text.h"

namespace lockstep {
namespace {

std::string HowToShrinkRank(const JobPlan& plan, const MemoryEstimate& memory) {
  Strings ways;
  if (10 * memory.activations > memory.OnDevice()) {
    if (plan.mode() == Mode::kTraining && plan.job().train.recompute != true)
      ways.emplace_back("set train.recompute: true");
    if (const int64_t half = plan.micro_batch_size() / 2; half >= SmallestMicroBatch(plan)) {
      const std::string effect = EffectOfMicroBatches(plan, half);
      ways.push_back(absl::StrCat("set train.micro_batch_size: ", half,
                                  effect.empty() ? "" : ", which changes the result, as ", effect));
    }
  }
  if (plan.ranks() > 2 && 10 * memory.optimizer > memory.OnDevice())
    ways.emplace_back("set train.shard: true");
  return ways.empty() ? "use a smaller model" : absl::StrJoin(ways, ", or ");
}

}  // namespace

int64_t SmallestMicroBatch(const JobPlan& plan) {
  return plan.model().needs_several_samples.empty() ? 1 : 2;
}

std::string EffectOfMicroBatches(const JobPlan& plan, int64_t size) {
  if (const std::string& layer = plan.model().mixes_samples; !layer.empty())
    return absl::StrCat("layer '", layer, "' then normalizes groups of ", Plural(size, "sample"));
  return plan.job().train.reproducible ? "it rounds the sums in another order" : "";
}

// Activations grow in proportion to the share, which is only an estimate, so it keeps some memory
// spare. The survivors may all be on this machine.
int FewestRanksThatFit(const JobPlan& plan, MemoryEstimate memory, MemoryRoom room,
                       bool is_sharded) {
  const BatchSplit& split = plan.split(plan.mode());
  const StateLayout layout = is_sharded ? plan.ShardedLayout() : plan.layout();
  const MemoryEstimate planned = memory;
  for (int left = plan.ranks() - 1; left >= 1; --left) {
    const int64_t samples =
        split.is_one_group() ? split.MicroBatchSize(left) : plan.micro_batch_size();
    const bool grows = samples != plan.micro_batch_size();
    if (!grows && !is_sharded) continue;
    for (const auto part :
         {&MemoryEstimate::activations, &MemoryEstimate::scratch, &MemoryEstimate::batches}) {
      memory.*part = planned.*part / plan.micro_batch_size() * samples;
    }
    if (is_sharded) memory = WithShards(memory, layout, left);
    room.ranks = std::min(room.ranks, left);
    if (room.FindShortage(memory, /*share=*/grows ? 0.9 : 1)) return left + 1;
  }
  return 1;
}

// Fewer shards than ranks are dealt only to keep twins apart, and a machine then has no shard
// twice.
int FewestShardsThatFit(const JobPlan& plan, const MemoryEstimate& memory, const MemoryRoom& room) {
  const StateLayout layout = plan.ShardedLayout();
  for (int count = std::min(plan.ranks(), kMostShards) - 1; count >= 2; --count) {
    MemoryEstimate larger = WithShards(memory, layout, count);
    if (room.devices.empty()) larger.shards = std::min(larger.shards, layout.bytes() / room.ranks);
    if (room.FindShortage(larger)) return count + 1;
  }
  return 1;
}

std::string HowToNeedLessMemory(const JobPlan& plan, const MemoryEstimate& memory) {
  return absl::StrCat(plan.ranks() > 1 ? "use fewer ranks, or " : "",
                      HowToShrinkRank(plan, memory));
}

absl::Status AdviseOnMemory(const JobPlan& plan, std::string_view device_kind,
                            const absl::Status& error) {
  if (!IsOutOfDeviceMemory(error)) return error;
  const MemoryEstimate memory = EstimateMemory(plan, device_kind);
  return OutOfDeviceMemory(
      absl::StrCat(error.message(), "; a rank needs at least ", FormatBytes(memory.OnDevice()),
                   " in all, so stop other programs there or ", HowToShrinkRank(plan, memory)));
}

}  // namespace lockstep
