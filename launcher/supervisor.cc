#include "launcher/supervisor.h"

#include <csignal>

#include "absl/functional/overload.h"
#include "absl/time/clock.h"
#include "core/base/patience.h"
#include "core/cluster/coordinator.h"
#include "launcher/workforce.h"

namespace lockstep {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(50);
// Once the job is over, how long workers get to hand in their records and their side of the story.
constexpr absl::Duration kGracePeriod = absl::Milliseconds(750);

class Supervisor {
 public:
  Supervisor(Coordinator& coordinator, Workforce& workforce, JobObserver& observer, bool saves)
      : coordinator_(coordinator), workforce_(workforce), observer_(observer), saves_(saves) {}

  absl::StatusOr<Outcome> Watch(SignalWatch& signals, absl::Duration timeout) {
    Patience patience;
    absl::Time deadline = absl::InfiniteFuture();
    do {
      const bool goes_on = Obey(signals.Wait(kPollPeriod));
      const std::vector<Workforce::Exit> exits = workforce_.Reap();
      for (const auto& [member, how, would_repeat] : exits)
        coordinator_.ReportExit(member, how, would_repeat);
      for (const Member& member : workforce_.Suspended()) coordinator_.ReportSuspension(member);
      outcome_.ending = coordinator_.ending();  // First, so that no news of it is left unheard.
      for (const News& news : coordinator_.TakeNews()) LS_TRY(Hear(news));
      for (const Workforce::Exit& exit : exits) observer_.OnWorkerGone(exit.member.pid);
      if (!goes_on) break;
      if (patience.Elapsed() > timeout)
        return absl::DeadlineExceededError("it hung for " + absl::FormatDuration(timeout));
      if (outcome_.ending) deadline = std::min(deadline, absl::Now() + kGracePeriod);
    } while (!outcome_.ending || (workforce_.any_running() && absl::Now() < deadline));
    if (outcome_.ending && outcome_.ending->failure && outcome_.ending->failure->lost) {
      outcome_.during = workforce_.LastActivity(*outcome_.ending->failure->lost);
    }
    return outcome_;
  }

 private:
  // False if the job must end at once.
  bool Obey(const std::vector<int>& signals) {
    for (const int signal : signals) {
      Stop(SignalName(signal));
      if (!saves_ || (signal == SIGINT && ++interrupts_ > 1)) return false;
    }
    return true;
  }

  void Stop(const std::string& signal) {
    if (outcome_.stop_signal) return;
    outcome_.stop_signal = signal;
    coordinator_.StopReplacing();
    workforce_.AskToStop();
    observer_.OnStopping(signal);
  }

  absl::Status Hear(const News& news) {
    if (const auto* record = std::get_if<News::Record>(&news.what))
      return observer_.OnRecord(record->text);
    if (const auto* encoded = std::get_if<News::Report>(&news.what)) {
      LS_TRY_ASSIGN(const Report report, DecodeReport(encoded->text));
      if (report.kind == Report::Kind::kStopAsked) Stop(report.text);
      return observer_.OnReport(report);
    }
    if (const auto* stall = std::get_if<News::Stall>(&news.what)) {
      observer_.OnStall(news.time, stall->failure);
      return absl::OkStatus();
    }
    std::visit(
        absl::Overload{[&](const decision::Formed& group) { observer_.OnGroup(news.time, group); },
                       [&](const decision::Evict& order) { workforce_.Kill(order.member); },
                       [&](const decision::Start& order) { StartReplacement(order.member); },
                       [&](const decision::Survived& fault) {
                         const std::optional<Member>& lost = fault.failure.lost;
                         observer_.OnFault(news.time, fault,
                                           lost ? workforce_.LastActivity(*lost) : Strings());
                       }},
        std::get<Decision::What>(news.what));
    return absl::OkStatus();
  }

  void StartReplacement(const Member& member) {
    if (const absl::Status status = workforce_.Start(member); !status.ok()) {
      coordinator_.ReportExit(member, absl::StrCat("did not start: ", status.message()),
                              /*would_repeat=*/false);
    }
  }

  Coordinator& coordinator_;
  Workforce& workforce_;
  JobObserver& observer_;
  const bool saves_;
  int interrupts_ = 0;
  Outcome outcome_;
};

}  // namespace

absl::StatusOr<Outcome> Supervise(const Launch& launch, SignalWatch& signals,
                                  JobObserver& observer) {
  LS_TRY_ASSIGN(const auto coordinator, Coordinator::Start(launch.membership));
  observer.OnCoordinator(coordinator->address());
  LS_TRY_ASSIGN(Workforce workforce, Workforce::Create(launch, coordinator->address()));
  for (int slot = 0; slot < launch.membership.ranks; ++slot) {
    LS_TRY(workforce.Start({.id = {HostName(), slot}}));
  }
  return Supervisor(*coordinator, workforce, observer, launch.worker.task == task::kTrain)
      .Watch(signals, launch.timeout);
}

}  // namespace lockstep
