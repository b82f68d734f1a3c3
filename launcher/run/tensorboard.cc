#include "launcher/run/tensorboard.h"

#include "absl/strings/str_replace.h"
#include "proto/tensorboard.pb.h"

namespace lockstep {
namespace {

constexpr const char* kFaults = "faults";

tensorboard::Event EventAt(int64_t step, double time) {
  tensorboard::Event event;
  event.set_step(step);
  event.set_wall_time(time);
  return event;
}

void AddScalar(tensorboard::Event& event, std::string_view tag, double number) {
  tensorboard::Value& value = *event.mutable_summary()->add_value();
  value.set_tag(tag);
  value.set_scalar(static_cast<float>(number));
}

// TensorBoard renders text as Markdown, and a message may quote any path or name.
std::string EscapeMarkdown(std::string_view text) {
  return absl::StrReplaceAll(text, {{"&", "&amp;"},
                                    {"<", "&lt;"},
                                    {"\\", "\\\\"},
                                    {"`", "\\`"},
                                    {"*", "\\*"},
                                    {"_", "\\_"},
                                    {"[", "\\["}});
}

}  // namespace

absl::Status TensorBoardLog::Remove(const std::filesystem::path& folder) {
  LS_TRY(EventFile::RemoveAllIn(folder / kFaults));
  return EventFile::RemoveAllIn(folder);
}

TensorBoardLog::TensorBoardLog(const std::filesystem::path& folder)
    : scalars_(folder), faults_(folder / kFaults) {}

void TensorBoardLog::Add(const RunEvent& event) {
  if (const auto* step = event.As<RunEvent::Step>()) AddStep(*step, event.time);
  if (const auto* fault = event.As<RunEvent::Fault>()) AddFault(*fault, event.time);
  if (const auto* eval = event.As<EvalReport>()) {
    tensorboard::Event scalars = EventAt(eval->step, event.time);
    for (const char* name : kEvalMetrics) {
      if (const std::optional<double> value = eval->Metric(name))
        AddScalar(scalars, absl::StrCat("eval/", name), *value);
    }
    scalars_.Add(scalars);
  }
  if (const auto* pace = event.As<PaceReport>()) {
    tensorboard::Event scalars = EventAt(pace->step, event.time);
    AddScalar(scalars, "pace/fastest", pace->fastest);
    AddScalar(scalars, "pace/median", pace->median);
    AddScalar(scalars, "pace/slowest", pace->slowest);
    scalars_.Add(scalars);
  }
}

void TensorBoardLog::AddStep(const RunEvent::Step& step, double time) {
  const StepReport& report = step.report;
  // Also before a run's very first step, as TensorBoard takes only the later ones for going back.
  if (!last_step_ || report.step <= *last_step_) {
    tensorboard::Event start = EventAt(report.step, time);
    start.mutable_session_log()->set_status(tensorboard::SessionLog::START);
    scalars_.Add(start);
  }
  last_step_ = report.step;
  tensorboard::Event scalars = EventAt(report.step, time);
  AddScalar(scalars, "train/loss", report.loss);
  AddScalar(scalars, "train/lr", report.lr);
  AddScalar(scalars, "train/grad_norm", report.grad_norm);
  AddScalar(scalars, "train/samples_per_second",
            static_cast<double>(report.samples) / step.seconds);
  scalars_.Add(scalars);
}

// Under one tag, TensorBoard keeps only ten texts, and one for each step. So every fault has a tag
// of its own, but for skipped steps, of which there may be thousands.
void TensorBoardLog::AddFault(const RunEvent::Fault& fault, double time) {
  const std::string when = absl::FormatTime(
      "%F %H:%M:%E6S UTC", absl::UnixEpoch() + absl::Seconds(time), absl::UTCTimeZone());
  tensorboard::Event event = EventAt(fault.step, time);
  tensorboard::Value& value = *event.mutable_summary()->add_value();
  value.set_tag(absl::StrCat(fault.kind, "/", fault.action == "skip" ? "skipped steps" : when));
  value.mutable_metadata()->mutable_plugin()->set_name("text");
  value.mutable_tensor()->set_type(tensorboard::Tensor::STRING);
  value.mutable_tensor()->add_strings(
      absl::StrCat("**", EscapeMarkdown(fault.action), "**: ", EscapeMarkdown(fault.message)));
  faults_.Add(event);
}

absl::Status TensorBoardLog::Flush() {
  absl::Status status = scalars_.Flush();
  status.Update(faults_.Flush());
  return status;
}

absl::Status TensorBoardLog::Sync() { return scalars_.Sync(); }

}  // namespace lockstep
