#include "launcher/run/status.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/state/folder_lock.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

template <typename Kind>
std::optional<RunEvent> LastEventOfKind(std::string_view metrics) {
  return FindLastEvent(metrics, [](const RunEvent& event) { return event.As<Kind>() != nullptr; });
}

// Gives the first host of the job's latest group, unless this one is in that group.
std::string OtherHostOf(std::string_view metrics) {
  const std::optional<RunEvent> event = LastEventOfKind<RunEvent::Group>(metrics);
  if (!event) return "";
  const std::vector<Member>& members = event->As<RunEvent::Group>()->members;
  const auto is_here = [](const Member& member) { return member.id.host == HostName(); };
  return members.empty() || std::ranges::any_of(members, is_here) ? "" : members.front().id.host;
}

std::string DescribeLastStep(std::string_view metrics) {
  const std::optional<RunEvent> event = LastEventOfKind<RunEvent::Step>(metrics);
  if (!event) return "it has made no step";
  const absl::Duration age = absl::Now() - absl::UnixEpoch() - absl::Seconds(event->time);
  return absl::StrCat(
      "it made step ", event->As<RunEvent::Step>()->report.step, " ",
      absl::FormatDuration(absl::Ceil(std::max(age, absl::Seconds(1)), absl::Seconds(1))), " ago");
}

}  // namespace

absl::StatusOr<RunStatus> RunStatus::Of(const std::filesystem::path& folder) {
  // This comes first, so that a job which ends meanwhile is not taken for killed.
  const absl::StatusOr<bool> is_locked = FolderLock::IsHeld(folder);
  RunStatus status = {.contact = RunFolder::FindCoordinator(folder)};
  status.is_running = is_locked.value_or(false) || (is_locked.ok() && status.contact);
  const auto file = MapForReading(folder / run_file::kMetrics);
  if (absl::IsPermissionDenied(file.status()) && !status.is_running) return file.status();
  if (!file.ok() && !status.is_running)
    return Invalid(folder.string(), " holds no run; name a run folder, or pass --coordinator");
  const std::string_view metrics = file.ok() ? (*file)->bytes() : "";
  const std::string host = OtherHostOf(metrics);
  const std::optional<RunEvent> last = FindLastEvent(metrics, [](const RunEvent&) { return true; });
  const auto* end = last ? last->As<RunEvent::End>() : nullptr;

  // A job that made its own token listens on loopback, which leads elsewhere from another machine.
  if (status.contact && !status.contact->token.empty() && !host.empty()) status.contact.reset();
  if (status.is_running) {
    status.summary = end != nullptr || !last ? absl::StrCat("A job is running in ", folder.string())
                                             : absl::StrCat("A job is running in ", folder.string(),
                                                            host.empty() ? "" : " on ", host, "; ",
                                                            DescribeLastStep(metrics));
    if (!status.contact)
      absl::StrAppend(&status.summary, ". Only its owner", host.empty() ? "" : ", on that machine,",
                      " can see its ranks");
    return status;
  }
  if (end != nullptr) {
    status.contact.reset();
    status.summary = absl::StrCat("No job is running in ", folder.string(), "; its last ended as ",
                                  end->status, " after step ", end->step);
  } else if (!is_locked.ok()) {
    status.summary = absl::StrCat("The job in ", folder.string(), " has not ended, and may be ",
                                  "running or killed (", is_locked.status().message(), "); ",
                                  DescribeLastStep(metrics));
  } else if (!host.empty()) {
    status.summary = absl::StrCat(
        "No job holds the lock of ", folder.string(), ", so its last was ",
        "killed, unless locks do not reach here from ", host, "; ", DescribeLastStep(metrics));
  } else {
    status.summary = absl::StrCat("No job is running in ", folder.string(),
                                  "; its last was killed, and --resume goes on with it");
  }
  return status;
}

}  // namespace lockstep
