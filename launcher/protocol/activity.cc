#include "launcher/protocol/activity.h"

#include <unistd.h>

#include <array>

namespace lockstep {
namespace {

const char* PhaseName(Activity::Phase phase) {
  constexpr std::array kNames = {"start", "recovery", "step", "evaluation", "save"};
  return kNames.at(static_cast<size_t>(phase));
}

}  // namespace

absl::StatusOr<Activity> Activity::In(const Fd& file) {
  if (ftruncate(file.get(), sizeof(Shared)) != 0) return SystemError("cannot size shared memory");
  Activity activity;
  LS_TRY_ASSIGN(activity.memory_, Mapping::Create(file, Mapping::Access::kReadWrite));
  return activity;
}

RankStatus Activity::ToStatus() const {
  RankStatus status = {step(), PhaseName(shared().phase)};
  const CollectiveTrace& collectives = shared().trace;
  if (const int64_t calls = collectives.calls; calls > 0) {
    status.last_collective =
        absl::StrCat(lockstep::Describe(collectives.last()), " (collective ", calls, ")");
  }
  if (collectives.is_inside) status.waits_in = status.last_collective;
  return status;
}

bool Activity::IsComputing() const {
  const Phase phase = shared().phase;
  return shared().writing ||
         (!is_in_collective() && (phase == Phase::kStep || phase == Phase::kEvaluation));
}

Strings Activity::Describe() const {
  const Phase phase = shared().phase;
  Strings words = {PhaseName(phase)};
  if (is_in_collective()) words.emplace_back("collective");
  if (shared().writing && phase != Phase::kSave) words.emplace_back(PhaseName(Phase::kSave));
  return words;
}

}  // namespace lockstep
