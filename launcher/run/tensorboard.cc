#include "launcher/run/tensorboard.h"

#include <bit>
#include <map>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "proto/tensorboard.pb.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// TensorBoard takes the files with "tfevents" in their names, in the order of those names.
constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr std::string_view kSuffix = ".lockstep";
// From this version on, TensorBoard heeds SessionLog::START.
constexpr const char* kVersion = "brain.Event:2";
constexpr size_t kMostHeldBytes = 64 << 20;  // Half a million steps.

// The key is the time in each file's name.
std::map<int64_t, fs::path> OurFilesIn(const fs::path& folder) {
  std::map<int64_t, fs::path> files;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    const std::string name = file.filename();
    std::string_view rest = name;
    int64_t time = 0;
    if (absl::ConsumePrefix(&rest, kPrefix) && absl::ConsumeSuffix(&rest, kSuffix) &&
        absl::SimpleAtoi(rest, &time)) {
      files[time] = file;
    }
  }
  return files;
}

template <typename Number>
std::string_view BytesOf(const Number& number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// A record is its length and then its bytes, each followed by a masked checksum.
void AddRecord(GrowingFile& file, const tensorboard::Event& event) {
  const std::string record = event.SerializeAsString();
  const uint64_t length = record.size();
  for (const std::string_view part : {BytesOf(length), std::string_view(record)}) {
    const uint32_t masked =
        std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(part)), 15) + 0xa282ead8;
    file.Add(part);
    file.Add(BytesOf(masked));
  }
}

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

absl::Status EventFile::RemoveAllIn(const fs::path& folder) {
  std::error_code error;
  for (const auto& [time, file] : OurFilesIn(folder)) {
    fs::remove(file, error);
    if (error) return Invalid("cannot remove ", file.string(), ": ", error.message());
  }
  if (fs::is_directory(fs::symlink_status(folder, error))) fs::remove(folder, error);
  return absl::OkStatus();
}

void EventFile::Add(const tensorboard::Event& event) {
  if (!file_.descriptor().valid() && file_.held().empty()) {
    tensorboard::Event header;
    header.set_wall_time(event.wall_time());
    header.set_file_version(kVersion);
    AddRecord(file_, header);
  }
  if (file_.held().size() < kMostHeldBytes) AddRecord(file_, event);
}

absl::Status EventFile::Flush() {
  if (!file_.held().empty() && !file_.descriptor().valid()) LS_TRY(Create());
  return file_.Flush();
}

absl::Status EventFile::Sync() {
  LS_TRY(Flush());
  return file_.descriptor().valid() ? file_.Sync() : absl::OkStatus();
}

absl::Status EventFile::Create() {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) return Invalid("cannot create the folder: ", error.message());
  int64_t time = absl::ToUnixMicros(absl::Now());
  // The machine that wrote the last file may have had a clock that is ahead.
  if (const auto earlier = OurFilesIn(folder_); !earlier.empty())
    time = std::max(time, earlier.rbegin()->first + 1);
  return file_.Open(folder_ / absl::StrFormat("%s%016d%s", kPrefix, time, kSuffix));
}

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
  // A START makes TensorBoard forget the later steps. It ignores the first START that it sees, so
  // one also comes before a run's very first step.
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
