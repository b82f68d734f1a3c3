#include "launcher/system/progress.h"

#include <sys/ioctl.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "launcher/system/output_relay.h"
#include "launcher/system/printable.h"

namespace lockstep {
namespace {

constexpr double kSecondsBetweenRedraws = 0.1;
constexpr double kSecondsBetweenLines = 5;
// The averages cover about this many steps, or fewer while the loss still falls quickly.
constexpr int64_t kMostAveragedSteps = 33;
constexpr int64_t kStepsPerAveragedStep = 10;

std::string FormatClock(double seconds) {
  const int64_t s = std::llround(seconds);
  return s < 3600 ? absl::StrFormat("%d:%02d", s / 60, s % 60)
                  : absl::StrFormat("%d:%02d:%02d", s / 3600, s / 60 % 60, s % 60);
}

}  // namespace

Progress::~Progress() {
  if (bar_is_drawn_) out_ << std::endl;  // NOLINT(performance-avoid-endl)
}

void Progress::AddStep(const StepReport& report, double seconds) {
  const bool is_first = std::exchange(latest_, report).step == 0;
  // A step that was skipped may have no loss.
  const double loss =
      std::isfinite(report.loss) ? report.loss : recent_loss_ / std::max(recent_steps_, 1.0);
  const int64_t window =
      std::clamp<int64_t>(report.step / kStepsPerAveragedStep, 1, kMostAveragedSteps);
  const double kept = 1 - 1 / static_cast<double>(window);
  recent_steps_ = recent_steps_ * kept + 1;
  recent_loss_ = recent_loss_ * kept + loss;
  recent_samples_ = recent_samples_ * kept + static_cast<double>(report.samples);
  recent_seconds_ = recent_seconds_ * kept + std::max(seconds, 1e-9);
  seconds_since_shown_ += seconds;

  const bool on_terminal = columns_() > 0;
  if (!is_first && report.step < total_steps_ &&
      seconds_since_shown_ < (on_terminal ? kSecondsBetweenRedraws : kSecondsBetweenLines)) {
    return;
  }
  seconds_since_shown_ = 0;
  if (on_terminal) {
    DrawBar();
  } else {
    PrintLine(Figures(std::string::npos));
  }
}

void Progress::PrintLine(const std::string& line) {
  if (bar_is_drawn_) out_ << EraseLine;
  out_ << OneLine(line) + "\n" << std::flush;
  if (bar_is_drawn_) DrawBar();
}

// Drops the epoch, and then the step, if the text would not fit in `room` columns.
std::string Progress::Figures(size_t room) const {
  const double loss = recent_loss_ / recent_steps_;
  const double seconds_left =
      static_cast<double>(total_steps_ - latest_.step) * recent_seconds_ / recent_steps_;
  const double rate = recent_samples_ / recent_seconds_;
  const std::string step = absl::StrFormat("step %d/%d  ", latest_.step, total_steps_);
  const std::string rest = absl::StrFormat(
      "loss %s  %s samples/s  %s left",
      loss >= 1e-3 && loss < 100 ? absl::StrFormat("%.4f", loss) : absl::StrFormat("%.1e", loss),
      rate < 9.95 ? absl::StrFormat("%.2g", rate) : FormatCount(std::llround(rate)),
      FormatClock(seconds_left));
  for (const std::string& start : {absl::StrCat(step, "epoch ", latest_.epoch, "  "), step}) {
    if (start.size() + rest.size() <= room) return start + rest;
  }
  return rest.substr(0, room);
}

// The line is kept within the terminal's width, because a wrapped line could not be erased.
void Progress::DrawBar() {
  constexpr int64_t kBrackets = 3;
  constexpr int64_t kNarrowestBar = 5;
  const int64_t columns = std::max(columns_() - 1, 0);
  std::string line = Figures(columns);
  widest_figures_ = std::max(widest_figures_, std::ssize(line));  // Keeps the bar from jittering.
  const int64_t width = std::min<int64_t>(columns - widest_figures_ - kBrackets, 30);
  if (width >= kNarrowestBar) {
    const int64_t done = width * latest_.step / total_steps_;
    line = absl::StrCat("[", std::string(done, '#'), std::string(width - done, '.'), "] ", line);
  }
  out_ << EraseLine << line << std::flush;
  bar_is_drawn_ = true;
}

int StandardErrorColumns() {
  const char* terminal = std::getenv("TERM");
  winsize size{};
  if ((terminal != nullptr && std::string_view(terminal) == "dumb") ||
      ioctl(OriginalStandardError(), TIOCGWINSZ, &size) != 0) {
    return 0;
  }
  return size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace lockstep
