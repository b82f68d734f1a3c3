#include "launcher/run/run_log.h"

#include "core/base/text.h"

namespace lockstep {
namespace {

constexpr size_t kMostHeldEvents = 10'000;

}  // namespace

void RunLog::Add(const RunEvent& event) {
  if (!is_writing_) {
    held_.push_back(event);
    if (held_.size() > kMostHeldEvents) held_.pop_front();
    return;
  }
  const auto warn_once = [&](const absl::Status& status, bool& lags, const char* name,
                             const char* outlook) {
    if (std::exchange(lags, !status.ok()) || status.ok()) return;
    console_.Warn(folder_.output().Show(
        absl::StrCat((folder_.path() / name).string(), ": ", status.message(), outlook)));
  };
  warn_once(folder_.metrics().Append(FormatEvent(event)), metrics_lag_, run_file::kMetrics,
            "; its lines are held until there is room");
  warn_once(folder_.ShowInTensorBoard(event), tensorboard_lags_, run_file::kTensorBoard,
            "; training goes on, and its events are held until they can be written");
}

void RunLog::WriteHeldEvents(bool is_first_keeper) {
  const int64_t written = LastWrittenStep();
  bool is_new = is_first_keeper;
  for (const RunEvent& event : std::exchange(held_, {})) {
    const auto* step = event.As<RunEvent::Step>();
    const auto* eval = event.As<EvalReport>();
    is_new |= (step != nullptr && step->report.step > written) ||
              (eval != nullptr && eval->step >= written);
    if (is_new) Add(event);
  }
}

int64_t RunLog::LastWrittenStep() const {
  const std::optional<RunEvent> last = folder_.metrics().FindLast(
      [](const RunEvent& event) { return event.As<RunEvent::Step>() != nullptr; });
  return last ? std::get<RunEvent::Step>(last->what).report.step : 0;
}

void RunLog::Close(int64_t step, EndStatus status) {
  Add(EndEvent(step, status));
  if (const int64_t lost = folder_.metrics().Close(); lost > 0) {
    console_.Warn(absl::StrCat("the last ", Plural(lost, "line"), " of ", run_file::kMetrics,
                               " did not fit on the disk"));
  }
}

}  // namespace lockstep
