#include "launcher/worker/fault_injector.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "launcher/system/log.h"

namespace lockstep {
namespace {

template <typename Change>
absl::Status ChangeFirstWord(Stream& stream, Region& region, Change change) {
  uint32_t word = 0;
  LS_TRY(region.AwaitIdle());
  LS_TRY(stream.Copy(&word, region.data(), sizeof(word)));
  LS_TRY(stream.Synchronize());
  word = change(word);
  LS_TRY(stream.Copy(region.data(), &word, sizeof(word)));
  return stream.Synchronize();
}

}  // namespace

FaultInjector::FaultInjector(const std::vector<Drill>& drills, const std::string& direct_path) {
  for (const Drill& drill : drills) {
    Armed& armed = drills_.emplace_back(drill, LinkFault(drill.link_fault, drill.bit, drill.at));
    if (drill.path.empty()) armed.drill.path = direct_path;
    armed.is_on = drill.step == 0;
  }
}

LinkTap* FaultInjector::TapFor(const std::string& communicator, int rank) {
  communicator_ = communicator;
  rank_ = rank;
  bool is_concerned = false;
  for (Armed& armed : drills_) {
    // A passing fault is over by the time that the ranks connect again.
    if (armed.drill.lasts_steps && armed.steps_begun > 0) armed.is_on = false;
    is_concerned |= Breaks(armed, armed.drill.from);
  }
  return is_concerned ? this : nullptr;
}

absl::Status FaultInjector::BeforeStep(int64_t step, Stream& stream, Region* weights) {
  for (Armed& armed : drills_) {
    const Drill& drill = armed.drill;
    const bool is_once =
        drill.kind == Drill::Kind::kFlipWeight || drill.kind == Drill::Kind::kNanGradient;
    const bool is_due = is_once ? step == drill.step : step >= drill.step || armed.steps_begun > 0;
    if (is_due) ++armed.steps_begun;
    armed.is_on =
        is_due && armed.steps_begun <= drill.lasts_steps.value_or(is_once ? 1 : armed.steps_begun);
    if (!armed.is_on || drill.rank != rank_) continue;
    if (drill.kind == Drill::Kind::kSlow) {
      Fire(armed);
      absl::SleepFor(absl::Milliseconds(drill.milliseconds));
    } else if (drill.kind == Drill::Kind::kFlipWeight && weights != nullptr) {
      Fire(armed);
      LS_TRY(
          ChangeFirstWord(stream, *weights, [&](uint32_t word) { return word ^ 1U << drill.bit; }));
    }
  }
  return absl::OkStatus();
}

absl::Status FaultInjector::OnGradient(Stream& stream, Region& gradient) {
  for (Armed& armed : drills_) {
    if (armed.drill.kind != Drill::Kind::kNanGradient || !armed.is_on || armed.drill.rank != rank_)
      continue;
    Fire(armed);
    LS_TRY(ChangeFirstWord(stream, gradient, [](uint32_t) {
      return std::bit_cast<uint32_t>(std::numeric_limits<float>::quiet_NaN());
    }));
  }
  return absl::OkStatus();
}

bool FaultInjector::Breaks(const Armed& armed, int from) const {
  const Drill& drill = armed.drill;
  return drill.kind == Drill::Kind::kLink && drill.from == from && drill.rank == rank_ &&
         (drill.path == "all" || drill.path == communicator_);
}

bool FaultInjector::Taps(int from) const {
  return std::ranges::any_of(drills_, [&](const Armed& armed) { return Breaks(armed, from); });
}

void FaultInjector::Deliver(int from, const char* source, char* target, size_t bytes) {
  for (Armed& armed : drills_) {
    if (!Breaks(armed, from)) continue;
    if (armed.is_on && bytes > 0 &&
        (!armed.drill.only_transfer || ++armed.transfers == armed.drill.only_transfer)) {
      if (armed.fault.Deliver(source, target, bytes)) Fire(armed);
      return;
    }
    armed.fault.Remember(source, bytes);
  }
  std::copy_n(source, bytes, target);
}

void FaultInjector::Fire(Armed& armed) {
  if (!armed.has_fired.exchange(true)) Log("drill fired: ", armed.drill.text);
}

}  // namespace lockstep
