#include "core/cluster/membership.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "core/base/fault.h"

namespace lockstep {
namespace {

constexpr absl::Duration kLongestTickGap = absl::Milliseconds(250);

std::string NameRanks(const std::vector<int>& ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks, ", "));
}

}  // namespace

Membership::Membership(MembershipOptions options, Instant now)
    : options_(options), join_deadline_(now + options.join_timeout), last_tick_(now) {}

absl::Status Membership::Join(const Member& member, Instant now) {
  LS_TRY(health());
  if (const std::optional<int> rank = RankOf(member.id)) {
    if (states_[*rank].member.pid == member.pid) return absl::OkStatus();
    return absl::AlreadyExistsError(absl::StrCat("another process has joined as worker ",
                                                 member.id.slot, " of ", member.id.host));
  }
  if (generation_ > 0) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the job already has all its ", options_.ranks, " ranks"));
  }
  const auto id_of = [](const State& state) { return state.member.id; };
  states_.insert(std::ranges::upper_bound(states_, member.id, {}, id_of), {.member = member});
  if (std::ssize(states_) == options_.ranks) {
    generation_ = 1;
    for (State& state : states_) state.last_heard = now;
  }
  return absl::OkStatus();
}

absl::Status Membership::Heartbeat(const WorkerId& id, int64_t step, Instant now) {
  LS_TRY_ASSIGN(const int rank, Find(id));
  states_[rank].last_heard = std::max(states_[rank].last_heard, now);
  states_[rank].step = std::max(states_[rank].step, step);
  return health();
}

absl::Status Membership::Arrive(const WorkerId& id, int64_t sequence, const std::string& name,
                                std::string value, absl::Duration timeout, Instant now) {
  LS_TRY_ASSIGN(const int rank, Find(id));
  LS_TRY(health());
  if (sequence == barriers_done_ && sequence > 0) return absl::OkStatus();
  if (sequence != barriers_done_ + 1) {
    return absl::FailedPreconditionError(absl::StrCat("barrier ", sequence, " is out of turn"));
  }
  if (!barrier_) barrier_ = {name, rank, timeout, now + timeout};
  if (barrier_->name != name) {
    Fail({.kind = fault::kCollectiveMismatch,
          .ranks = {barrier_->first_rank, rank},
          .what = absl::FailedPreconditionError(
              absl::StrCat("rank ", barrier_->first_rank, " is in barrier '", barrier_->name,
                           "' but rank ", rank, " is in barrier '", name, "'"))});
    return health();
  }
  states_[rank].arrival = std::move(value);
  CloseBarrierIfDecided();
  return absl::OkStatus();
}

absl::Status Membership::Leave(const WorkerId& id, int64_t step, const absl::Status& outcome) {
  LS_TRY_ASSIGN(const int rank, Find(id));
  State& state = states_[rank];
  if (state.outcome) return absl::OkStatus();
  state.outcome = outcome;
  state.step = std::max(state.step, step);
  if (!outcome.ok()) {
    const std::string kind = FaultKindOf(outcome);
    Fail({.kind = kind.empty() ? fault::kRankLost : kind,
          .ranks = {rank},
          .subject = Describe(rank) + " failed:",
          .what = outcome,
          .is_symptom = absl::IsUnavailable(outcome) || absl::IsAborted(outcome)});
  }
  CloseBarrierIfDecided();
  return absl::OkStatus();
}

void Membership::Exited(const WorkerId& id, const std::string& how) {
  Cause cause = {.kind = fault::kRankLost, .what = absl::UnavailableError(how)};
  if (const absl::StatusOr<int> rank = Find(id); rank.ok()) {
    if (states_[*rank].outcome) return;
    cause.ranks = {*rank};
    cause.subject = Describe(*rank);
  } else {
    cause.subject = absl::StrCat("worker ", id.slot, " on ", id.host);
  }
  Fail(std::move(cause));
}

void Membership::Tick(Instant now) {
  if (const absl::Duration gap = now - std::exchange(last_tick_, now); gap > kLongestTickGap) {
    join_deadline_ += gap;
    if (barrier_) barrier_->deadline += gap;
    for (State& state : states_) state.last_heard = std::min(state.last_heard + gap, now);
  }
  if (generation_ == 0) {
    if (now < join_deadline_) return;
    Fail({.kind = fault::kStall,
          .what = absl::DeadlineExceededError(
              absl::StrCat("only ", states_.size(), " of ", options_.ranks, " workers joined in ",
                           absl::FormatDuration(options_.join_timeout)))});
    return;
  }
  for (int rank = 0; rank < options_.ranks; ++rank) {
    const State& state = states_[rank];
    if (state.outcome || now - state.last_heard <= options_.heartbeat_timeout) continue;
    Fail({.kind = fault::kRankLost,
          .ranks = {rank},
          .subject = Describe(rank),
          .what = absl::UnavailableError(absl::StrCat(
              "sent no heartbeat for ", absl::FormatDuration(options_.heartbeat_timeout),
              " (cluster.heartbeat_timeout); it is frozen or cut off"))});
  }
  if (barrier_ && now >= barrier_->deadline) {
    const std::vector<int> missing = MissingFromBarrier();
    Fail({.kind = fault::kStall,
          .ranks = missing,
          .what = absl::DeadlineExceededError(
              absl::StrCat(NameRanks(missing), " did not reach barrier '", barrier_->name, "' in ",
                           absl::FormatDuration(barrier_->timeout)))});
  }
}

std::vector<Member> Membership::members() const {
  std::vector<Member> members;
  members.reserve(states_.size());
  for (const State& state : states_) members.push_back(state.member);
  return members;
}

std::optional<int> Membership::RankOf(const WorkerId& id) const {
  const auto found =
      std::ranges::find_if(states_, [&](const State& state) { return state.member.id == id; });
  if (found == states_.end()) return std::nullopt;
  return static_cast<int>(found - states_.begin());
}

const std::vector<std::string>* Membership::BarrierValues(int64_t sequence) const {
  return sequence == barriers_done_ ? &last_barrier_values_ : nullptr;
}

int64_t Membership::furthest_step() const {
  int64_t step = 0;
  for (const State& state : states_) step = std::max(step, state.step);
  return step;
}

std::optional<Failure> Membership::failure() const {
  if (!cause_) return std::nullopt;
  // A lost rank's own last report may be stale, but its peers stop at the step that it was in.
  Failure failure = {cause_->kind, cause_->ranks, furthest_step()};
  std::string subject = cause_->subject;
  if (cause_->ranks.size() == 1 && states_[cause_->ranks.front()].outcome == cause_->what) {
    failure.step = states_[cause_->ranks.front()].step;
    const auto agrees = [&](const State& state) { return state.outcome == cause_->what; };
    if (std::ranges::all_of(states_, agrees)) {  // Then no one rank is at fault.
      subject.clear();
      failure.ranks.resize(states_.size());
      std::iota(failure.ranks.begin(), failure.ranks.end(), 0);
    }
  }
  const std::string when =
      failure.step == 0 ? "at start-up, " : absl::StrCat("at step ", failure.step, ", ");
  failure.status = {cause_->what.code(), absl::StrCat(when, subject, subject.empty() ? "" : " ",
                                                      cause_->what.message())};
  return failure;
}

absl::Status Membership::health() const {
  return cause_ ? absl::AbortedError(failure()->status.message()) : absl::OkStatus();
}

absl::StatusOr<int> Membership::Find(const WorkerId& id) const {
  const std::optional<int> rank = RankOf(id);
  if (generation_ > 0 && rank) return *rank;
  return absl::NotFoundError(
      absl::StrCat("worker ", id.slot, " of ", id.host, " is not a member of the group"));
}

std::string Membership::Describe(int rank) const {
  const Member& member = states_[rank].member;
  return absl::StrCat("rank ", rank, " (pid ", member.pid, " on ", member.id.host, ")");
}

std::vector<int> Membership::MissingFromBarrier() const {
  std::vector<int> missing;
  for (int rank = 0; rank < options_.ranks; ++rank) {
    if (!states_[rank].arrival) missing.push_back(rank);
  }
  return missing;
}

void Membership::CloseBarrierIfDecided() {
  if (!barrier_ || cause_) return;
  const std::vector<int> missing = MissingFromBarrier();
  for (const int rank : missing) {
    if (!states_[rank].outcome) continue;
    Fail({.kind = fault::kCollectiveMismatch,
          .ranks = {rank},
          .subject = Describe(rank),
          .what = absl::FailedPreconditionError(
              absl::StrCat("finished while others wait in barrier '", barrier_->name, "'"))});
  }
  if (!missing.empty()) return;
  last_barrier_values_.clear();
  for (State& state : states_) {
    last_barrier_values_.push_back(*std::exchange(state.arrival, std::nullopt));
  }
  barrier_.reset();
  ++barriers_done_;
}

void Membership::Fail(Cause cause) {
  if (!cause_ || (cause_->is_symptom && !cause.is_symptom)) cause_ = std::move(cause);
}

}  // namespace lockstep
