#include "core/cluster/poller.h"

#include <iterator>
#include <utility>

namespace lockstep {
namespace {

bool IsRefusal(const absl::Status& error) {
  return absl::IsInvalidArgument(error) || absl::IsFailedPrecondition(error) ||
         absl::IsUnauthenticated(error) || absl::IsUnimplemented(error);
}

}  // namespace

Poller::Poller(uint64_t nonce, JoinRequest join_request)
    : request_{.nonce = nonce}, introduction_{.join_request = std::move(join_request)} {}

Poller::View Poller::Look() {
  View view = view_;
  view_.events.clear();
  return view;
}

int Poller::AskFor(const Round& round) {
  const int previous = request_.round.number;
  request_.round = round;
  request_.round.number = previous == 0 && missed_number_ > 0 ? missed_number_ : previous + 1;
  request_.has_started = false;
  request_.running.clear();
  request_.suspended.clear();
  request_.exits.clear();
  request_.events_received = 0;
  if (missed_number_ == 0) introduction_.last_group = {};
  view_.is_in_round = false;
  view_.events.clear();
  view_.ending.reset();
  is_urgent_ = true;
  return request_.round.number;
}

void Poller::TellOfWorkers(const std::vector<Member>& running, const std::vector<Member>& suspended,
                           const std::vector<WorkerExit>& exits) {
  request_.has_started = true;
  request_.running = running;
  request_.suspended = suspended;
  request_.exits.insert(request_.exits.end(), exits.begin(), exits.end());
  is_urgent_ |= !exits.empty();
}

void Poller::TellOfStop(const std::string& signal) {
  request_.stop_signal = signal;
  is_urgent_ = true;
}

PollRequest Poller::NextRequest() {
  is_urgent_ = false;
  PollRequest request = request_;
  if (needs_introduction_ && !request.is_leaving) request.introduction = introduction_;
  return request;
}

bool Poller::HandleReply(const PollRequest& request, const absl::StatusOr<PollReply>& reply) {
  view_.trouble = reply.status();
  // A job that is under way is not given up because another job's coordinator has taken the port.
  const bool is_another_jobs =
      view_.is_in_round && (needs_introduction_ || absl::IsUnauthenticated(reply.status()));
  if (IsRefusal(reply.status()) && !is_another_jobs) view_.refusal = reply.status();
  const bool should_look = !view_.refusal.ok() || (reply.ok() && Apply(request, *reply));
  has_ended_ = !view_.refusal.ok() || view_.is_dropped || request.is_leaving;
  return should_look;
}

bool Poller::Apply(const PollRequest& request, const PollReply& reply) {
  period_ = reply.period;
  view_.has_heard = true;
  view_.waits_for = reply.waits_for;
  needs_introduction_ = reply.needs_introduction;
  if (needs_introduction_) {
    request_.events_received = 0;  // Each coordinator numbers its own events.
    is_urgent_ |= !request.introduction;
    return false;
  }
  view_.is_dropped = reply.is_dropped;
  view_.stopped_by = reply.stopped_by;
  // Without the job's id, a spare machine would start a job of its own after a coordinator restart.
  if (reply.job_id != 0) introduction_.join_request.job_id = reply.job_id;
  if (reply.last_group) introduction_.last_group = *reply.last_group;
  if (!reply.assignment) return view_.is_dropped;
  introduction_.server = reply.server;
  if (!view_.assignment) {
    view_.assignment = introduction_.assignment = reply.assignment;
    missed_number_ = reply.round.number;
    if (missed_number_ > 0) view_.missed_round = reply.round.plan;
    return true;
  }
  // The launcher may have asked for the next round while the call was under way.
  if (!reply.is_in_round || request.round.number != request_.round.number) return false;
  // A coordinator that restarts must learn this too.
  view_.is_sharded = request_.round.is_sharded = reply.round.is_sharded;
  if (reply.took_exits) {
    request_.exits.erase(request_.exits.begin(),
                         request_.exits.begin() + std::ssize(request.exits));
  }
  request_.events_received = reply.events_received;
  for (const ClusterEvent& event : reply.events) {
    if (const auto* formed = std::get_if<decision::Formed>(&event.what))
      introduction_.last_group = *formed;
    view_.events.push_back(event);
  }
  const bool has_just_ended = reply.ending && !view_.ending;
  if (reply.ending) view_.ending = reply.ending;
  return !std::exchange(view_.is_in_round, true) || has_just_ended || !reply.events.empty();
}

}  // namespace lockstep
