#include "core/collective/drills.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace lockstep {

Drills::Drills(const std::vector<Drill>& drills, const std::string& direct_path,
               std::function<void(const Drill&)> on_fire)
    : on_fire_(std::move(on_fire)) {
  for (const Drill& drill : drills) {
    Armed& armed = drills_.emplace_back(drill, LinkFault(drill.link_fault, drill.bit, drill.at));
    if (drill.path.empty()) armed.drill.path = direct_path;
    armed.is_on = drill.step == 0;
  }
}

LinkTap* Drills::TapFor(const std::string& communicator, int rank) {
  communicator_ = communicator;
  rank_ = rank;
  first_rank_ = first_rank_.value_or(rank);
  bool is_concerned = false;
  for (Armed& armed : drills_) {
    // A passing fault is over by the time that the ranks connect again.
    if (armed.drill.lasts_steps && armed.steps_begun > 0) armed.is_on = false;
    is_concerned |= Breaks(armed, armed.drill.from);
  }
  return is_concerned ? this : nullptr;
}

void Drills::BeginStep(int64_t step) {
  for (Armed& armed : drills_) {
    const Drill& drill = armed.drill;
    const bool is_once =
        drill.kind == Drill::Kind::kFlipWeight || drill.kind == Drill::Kind::kNanGradient;
    const bool is_due = is_once ? step == drill.step : step >= drill.step || armed.steps_begun > 0;
    if (is_due) ++armed.steps_begun;
    armed.is_on =
        is_due && armed.steps_begun <= drill.lasts_steps.value_or(is_once ? 1 : armed.steps_begun);
  }
  Fire(Drill::Kind::kSlow, [](const Drill& drill) {
    absl::SleepFor(absl::Milliseconds(drill.milliseconds));
    return absl::OkStatus();
  }).IgnoreError();
}

bool Drills::Includes(Drill::Kind kind) const {
  return std::ranges::any_of(drills_, [&](const Armed& armed) { return armed.drill.kind == kind; });
}

absl::Status Drills::Fire(Drill::Kind kind, absl::FunctionRef<absl::Status(const Drill&)> act) {
  const std::optional<int> self = kind == Drill::Kind::kWrongCompute ? first_rank_ : rank_;
  for (Armed& armed : drills_) {
    if (armed.drill.kind != kind || !armed.is_on || armed.drill.rank != self) continue;
    NoteFired(armed);
    LS_TRY(act(armed.drill));
  }
  return absl::OkStatus();
}

bool Drills::Breaks(const Armed& armed, int from) const {
  const Drill& drill = armed.drill;
  return drill.kind == Drill::Kind::kLink && drill.from == from && drill.rank == rank_ &&
         (drill.path == "all" || drill.path == communicator_);
}

bool Drills::Taps(int from) const {
  return std::ranges::any_of(drills_, [&](const Armed& armed) { return Breaks(armed, from); });
}

void Drills::Deliver(int from, const char* source, char* target, size_t bytes) {
  for (Armed& armed : drills_) {
    if (!Breaks(armed, from)) continue;
    if (armed.is_on && bytes > 0 &&
        (!armed.drill.only_transfer || ++armed.transfers == armed.drill.only_transfer)) {
      if (armed.fault.Deliver(source, target, bytes)) NoteFired(armed);
      return;
    }
    armed.fault.Remember(source, bytes);
  }
  std::copy_n(source, bytes, target);
}

void Drills::NoteFired(Armed& armed) const {
  if (!armed.has_fired.exchange(true)) on_fire_(armed.drill);
}

}  // namespace lockstep
