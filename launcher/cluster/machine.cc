#include "launcher/cluster/machine.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "core/base/pausable_timer.h"
#include "core/base/random.h"
#include "launcher/system/time_scale.h"

namespace lockstep {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(50);
// Every waiting machine queries the name server at each attempt to serve, so the attempts back off.
const absl::Duration kShortestRetryPeriod = Scaled(absl::Milliseconds(500));
const absl::Duration kLongestRetryPeriod = Scaled(absl::Seconds(5));
const absl::Duration kFirstMessageAfter = Scaled(absl::Seconds(1));
const absl::Duration kNextMessageAfter = Scaled(absl::Seconds(3));
const absl::Duration kLongestLinger = Scaled(absl::Seconds(5));

absl::Status ExplainRefusal(const absl::Status& refusal) {
  if (absl::IsUnauthenticated(refusal))
    return Invalid(refusal.message(),
                   "; give every machine the same LOCKSTEP_TOKEN or --token-file");
  if (absl::IsUnimplemented(refusal))
    return Invalid(refusal.message(),
                   "; another program has that port, or another version of Lockstep, so upgrade "
                   "that or choose another port");
  return absl::IsInvalidArgument(refusal) ? At("this machine cannot join", refusal)
                                          : absl::UnavailableError(refusal.message());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Machine>> Machine::Join(const Placement& placement,
                                                       const JoinRequest& join_request,
                                                       absl::Duration join_timeout) {
  LS_TRY_ASSIGN(SignalWatch signals, SignalWatch::Create());
  std::unique_ptr<Machine> machine(
      new Machine(placement, join_request, join_timeout, std::move(signals)));
  machine->nonce_ = FreshNonce();
  if (placement.is_cluster()) {
    machine->address_ = placement.coordinator->ToString();
  } else {
    LS_TRY(machine->Serve("127.0.0.1:0"));
    machine->address_ = machine->coordinator_->address();
  }
  LS_TRY(machine->AwaitAssignment());
  return machine;
}

Machine::~Machine() {
  link_.reset();
  for (PausableTimer linger;
       coordinator_ && coordinator_->has_other_machines() && linger.Elapsed() < kLongestLinger;)
    signals_.Wait(kPollPeriod);
  for (PausableTimer linger; exits_last_ && linger.Elapsed() < kLongestLinger;) {
    if (!signals_.Wait(kPollPeriod).empty()) break;
  }
}

absl::Status Machine::JoinAgain() {
  link_.reset();
  nonce_ = FreshNonce();
  join_request_.job_id = assignment_.agreement.job_id;
  return AwaitAssignment();
}

absl::Status Machine::Serve(const std::string& listen) {
  LS_TRY_ASSIGN(coordinator_,
                Coordinator::Serve({listen, placement_.access, join_request_.host, nonce_}));
  return absl::OkStatus();
}

// Starts the coordinator if this machine should serve it. An error is a possible reason why no
// coordinator answers.
absl::Status Machine::TryToServe() {
  if (!placement_.is_cluster()) return absl::OkStatus();
  const HostPort& address = *placement_.coordinator;
  const absl::StatusOr<bool> is_own = IsThisMachine(address.host);
  if (coordinator_ || join_request_.job_id != 0) return is_own.status();
  if (!(placement_.follows_scheduler ? placement_.task->serves_coordinator
                                     : is_own.value_or(false)))
    return is_own.status();
  if (!placement_.access.authority.empty() && placement_.access.key.empty()) {
    return Invalid("this machine cannot serve it without --tls-cert and --tls-key");
  }
  LS_TRY(Serve(ListeningAddress(address).ToString()));
  return is_own.status();
}

absl::Status Machine::AwaitAssignment() {
  absl::Status serve_status = TryToServe();
  link_ = MachineLink::Connect(address_, placement_.access, nonce_, join_request_,
                               [] { SignalWatch::Wake(getpid()); });
  absl::Duration next_try = kShortestRetryPeriod;
  absl::Duration next_message = kFirstMessageAfter;
  std::string last_printed;
  for (PausableTimer timer;;) {
    if (const std::vector<int> signals = signals_.Wait(kPollPeriod); !signals.empty()) {
      return absl::CancelledError("stopped by " + SignalName(signals.front()));
    }
    const MachineLink::View view = link_->Look();
    if (!view.refusal.ok()) return ExplainRefusal(view.refusal);
    if (view.assignment) {
      assignment_ = *view.assignment;
      missed_round_ = view.missed_round;
      return absl::OkStatus();
    }
    const absl::Duration waited = timer.Elapsed();
    if (!view.has_heard && waited > next_try) {
      serve_status = TryToServe();
      next_try = waited + std::clamp(waited / 10, kShortestRetryPeriod, kLongestRetryPeriod);
    }
    const std::string state =
        !view.waits_for.empty()
            ? view.waits_for
            : absl::StrCat("no answer from the coordinator at ", address_,
                           serve_status.ok() ? "" : ": ", serve_status.message());
    if (waited > join_timeout_) {
      const std::string detail = view.waits_for.empty() && !view.trouble.ok()
                                     ? absl::StrCat(" (", view.trouble.message(), ")")
                                     : "";
      return absl::DeadlineExceededError(absl::StrCat("gave up after ",
                                                      absl::FormatDuration(join_timeout_),
                                                      " (cluster.join_timeout): ", state, detail));
    }
    if (waited > next_message && state != last_printed && placement_.is_cluster()) {
      std::cerr << absl::StrCat("Waiting: ", state, view.waits_for.empty() ? "; trying again" : "",
                                "\n");
      last_printed = state;
      next_message = waited + kNextMessageAfter;
    }
  }
}

}  // namespace lockstep
