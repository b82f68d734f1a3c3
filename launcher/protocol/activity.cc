#include "launcher/protocol/activity.h"

#include <unistd.h>

#include <array>

namespace lockstep {

absl::StatusOr<Activity> Activity::In(const Fd& file) {
  if (ftruncate(file.get(), sizeof(Board)) != 0) return SystemError("cannot size shared memory");
  Activity activity;
  LS_TRY_ASSIGN(activity.memory_, Mapping::Create(file, Mapping::Access::kReadWrite));
  return activity;
}

RankStatus Activity::ToStatus() const {
  constexpr std::array kPhases = {"start", "recovery", "step", "evaluation", "save"};
  RankStatus status = {step(), kPhases.at(static_cast<size_t>(board().phase.load()))};
  const CollectiveTrace& collectives = board().trace;
  if (const int64_t calls = collectives.calls; calls > 0) {
    status.last_collective =
        absl::StrCat(lockstep::Describe(collectives.last()), " (collective ", calls, ")");
  }
  if (collectives.is_inside) status.waits_in = status.last_collective;
  return status;
}

Strings Activity::Describe() const {
  const RankStatus status = ToStatus();
  Strings words = {status.phase};
  if (!status.waits_in.empty()) words.emplace_back("collective");
  if (board().writing && status.phase != "save") words.emplace_back("save");
  return words;
}

}  // namespace lockstep
