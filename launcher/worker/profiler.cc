#include "launcher/worker/profiler.h"

#include <algorithm>

#include "core/base/hash.h"
#include "core/base/resources.h"
#include "core/device/region.h"
#include "launcher/protocol/encoding.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

constexpr int64_t kWarmUpSteps = 3;
constexpr int64_t kWindowSteps = 100;
// Every rank gets all the ranks' spans, so many ranks record fewer steps.
constexpr int kSpansOfAllRanks = 400'000;
constexpr int kFewestSpans = 4'000;
constexpr int kMostSpans = 30'000;
constexpr size_t kMostBytes =
    16 << 20;  // Limits one rank's profile, in case a bad link garbles its size.

}  // namespace

void Profiler::Plan(int64_t steps_done, int64_t total_steps, int ranks) {
  first_step_ = steps_done + 1 + std::min(kWarmUpSteps, (total_steps - steps_done) / 2);
  last_step_ = std::min(first_step_ + kWindowSteps - 1, total_steps);
  capacity_ = std::clamp(kSpansOfAllRanks / ranks, kFewestSpans, kMostSpans);
}

void Profiler::TimeStep(int64_t step, std::optional<Timeline::Scope>& scope) {
  if (step == first_step_) {
    timeline_.Start(capacity_);
    is_open_ = true;
  }
  scope.emplace(&timeline_, step_label_);
}

absl::StatusOr<std::vector<RankProfile>> Profiler::Collect(const RankContext& rank,
                                                           Stream& stream) {
  is_open_ = false;
  const std::string own =
      EncodeMessage(RankProfile{HostName(), MachineId(), first_step_, timeline_.Stop()});
  Communicator& communicator = rank.communicator;
  const int ranks = communicator.size();
  const int self = communicator.rank();
  std::vector<uint64_t> sizes(ranks), hashes(ranks);
  sizes[self] = own.size();
  hashes[self] = HashBytes(own);
  for (auto* each : {&sizes, &hashes})
    LS_TRY(communicator.AllReduceHost(each->data(), ranks, DType::kI64));

  const size_t room = std::min<size_t>(std::ranges::max(sizes), kMostBytes);
  std::string all(ranks * room, ' ');
  own.copy(all.data() + self * room, room);
  LS_TRY_ASSIGN(Region region, Region::OnDevice(rank.device, all.size()));
  LS_TRY(Upload(stream, region, all.data()));
  LS_TRY(communicator.AllGather(region.data() + self * room, region.data(), room));
  LS_TRY(Download(stream, all.data(), region));
  std::vector<RankProfile> profiles(ranks);
  for (int r = 0; r < ranks; ++r) {
    const std::string_view encoded = std::string_view(all).substr(r * room, sizes[r]);
    if (HashBytes(encoded) != hashes[r]) return std::vector<RankProfile>();
    LS_TRY_ASSIGN(profiles[r], DecodeMessage<RankProfile>(encoded));
  }
  return profiles;
}

}  // namespace lockstep
