#include "core/train/memory_savers.h"

#include "absl/strings/str_join.h"

namespace lockstep {

std::vector<TrainSpec> LeanerSpecs(const TrainSpec& train, int ranks) {
  std::vector<TrainSpec> specs = {train};
  const auto add_each_with = [&](std::optional<bool> TrainSpec::* setting) {
    for (TrainSpec spec : std::vector(specs)) {
      spec.*setting = true;
      specs.push_back(std::move(spec));
    }
  };
  if (!train.recompute.has_value()) add_each_with(&TrainSpec::recompute);
  // Each of two ranks would own every shard.
  if (!train.shard.has_value() && ranks > 2) add_each_with(&TrainSpec::shard);
  specs.erase(specs.begin());
  return specs;
}

std::string DescribeSavings(const TrainSpec& train, const TrainSpec& lean) {
  Strings savings;
  if (lean.shard != train.shard) savings.emplace_back("shards its state (train.shard: auto)");
  if (lean.recompute != train.recompute)
    savings.emplace_back("recomputes activations (train.recompute: auto)");
  return absl::StrJoin(savings, " and ");
}

}  // namespace lockstep
