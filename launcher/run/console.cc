#include "launcher/run/console.h"

#include <iostream>

#include "launcher/run/names.h"

namespace lockstep {

Console::Console(int64_t total_steps, bool is_quiet) : is_quiet_(is_quiet) {
  progress_.emplace(std::cerr, StandardErrorColumns, total_steps);
}

void Console::Announce(const std::string& line) {
  if (!is_quiet_) Print(line);
}

void Console::Show(const RunEvent& event) {
  if (is_quiet_) return;
  if (const auto* step = event.As<RunEvent::Step>())
    progress_->AddStep(step->report, step->seconds);
  if (const auto* fault = event.As<RunEvent::Fault>()) Warn(fault->message);
  if (const auto* fallback = event.As<Fallback>()) Note(fallback->message);
  if (const auto* eval = event.As<EvalReport>()) {
    Print(absl::StrCat("eval at step ", eval->step, ": ", FormatEval(*eval)));
    if (eval->early_stop.empty()) return;
    Print(absl::StrCat("Stopping early after step ", eval->step, ": ", eval->early_stop,
                       "; the run's result is ", run_file::kBest));
  }
}

}  // namespace lockstep
