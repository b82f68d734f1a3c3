#include "core/cluster/membership.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/base/fault.h"
#include "core/base/pausable_timer.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

constexpr int kMaxFruitlessGroups = 3;
constexpr Instant kNever = absl::InfiniteDuration();

std::string Name(const WorkerId& id) {
  return absl::StrCat("worker ", id.local_rank, " of ", id.host);
}

}  // namespace

bool LeavesStateSound(std::string_view kind, const absl::Status& error) {
  // With these codes, the link delivered nothing wrong, and its connections only broke.
  if (kind == fault::kBadLink) return absl::IsUnavailable(error) || absl::IsAborted(error);
  return kind.empty() || kind == fault::kRankLost || kind == fault::kStall ||
         kind == fault::kCutLink || kind == fault::kCollectiveMismatch;
}

Membership::Membership(const MembershipOptions& options, Instant now)
    : options_(options),
      join_deadline_(now + options.join_timeout),
      last_tick_(now),
      restarts_left_(options.max_restarts),
      size_(options.ranks),
      health_(absl::AbortedError("no group has formed")) {}

void Membership::Expect(const Member& member, Instant now) {
  if (workers_.contains(member.id)) return;
  workers_[member.id] = {.member = member, .deadline = now + options_.join_timeout};
  ++options_.ranks;
  if (!has_formed_) ++size_;
}

absl::Status Membership::Heartbeat(const Member& member, int64_t step, Instant now) {
  LS_TRY_ASSIGN(Worker * worker, Admit(member, now));
  worker->has_told_step |= step > 0;
  step_ = std::max(step_, step);
  return absl::OkStatus();
}

absl::Status Membership::Join(const Member& member, int64_t after, const absl::Status& reason,
                              Instant now) {
  LS_TRY_ASSIGN(Worker * worker, Admit(member, now));
  // The worker may come from a group that an earlier coordinator formed.
  if (!has_formed_) generation_ = std::max(generation_, after);
  if (worker->stage == Stage::kRanked) {
    if (after < generation_) return absl::OkStatus();  // It has yet to hear of its rank.
    const Cause cause = CauseFrom(*worker, reason, now);
    if (health_.ok() && !reason.ok()) member_error_ = cause;
    if (!cut_ && cause.kind == fault::kCutLink) cut_ = cause;
    is_being_repaired_ |= !FaultKindOf(reason).empty();
    EndGroup(absl::AbortedError(cause.subject + " has left the group"), now);
    could_be_whole_ = false;
  }
  worker->stage = Stage::kWaiting;
  worker->deadline = kNever;
  Advance(now);
  return absl::OkStatus();
}

absl::Status Membership::Arrive(const Member& member, const Arrival& arrival, Instant now) {
  LS_TRY_ASSIGN(const Worker* worker, Admit(member, now));
  if (BarrierValues(arrival) != nullptr) return absl::OkStatus();
  LS_TRY(HealthOf(arrival.generation));
  if (!worker->rank || arrival.channel < 0 || arrival.channel >= kChannels ||
      !barriers_[arrival.channel].IsInTurn(arrival.sequence)) {
    return absl::FailedPreconditionError(
        absl::StrCat("barrier ", arrival.sequence, " is out of turn"));
  }
  if (const auto trouble = barriers_[arrival.channel].Arrive(*worker->rank, arrival, now)) {
    Fail({.kind = trouble->kind, .ranks = trouble->ranks, .what = trouble->what}, now);
  }
  return health_;
}

absl::Status Membership::Leave(const Member& member, const absl::Status& outcome, Instant now,
                               ExitReason exit_reason) {
  LS_TRY_ASSIGN(Worker * worker, Admit(member, now));
  Cause cause = CauseFrom(*worker, outcome, now);
  const bool is_of_group = worker->rank || !has_formed_;
  MarkGone(*worker, now);
  if (outcome.ok() && exit_reason == ExitReason::kDeparted) {
    EndGroup(absl::AbortedError(cause.subject + " has left the job"), now);
    was_departed_from_ = true;
  } else if (outcome.ok()) {
    EndGroup(absl::AbortedError(cause.subject + " has finished"), now);
    finished_ |= exit_reason == ExitReason::kFinished;
    over_ = true;
  } else {
    if (!fatal_ && !over_) yet_to_share_fatal_ = size_;
    if (is_of_group && yet_to_share_fatal_ && (!fatal_ || fatal_->what == outcome))
      --*yet_to_share_fatal_;
    cause.subject += " failed:";
    if (!FaultRanksOf(outcome).empty())
      cause = {.kind = cause.kind, .ranks = FaultRanksOf(outcome), .what = outcome};
    Fail(std::move(cause), now);
  }
  Advance(now);
  return absl::OkStatus();
}

void Membership::Exited(const Member& member, const std::string& how, bool would_repeat,
                        Instant now) {
  Admit(member, now).IgnoreError();  // The worker may have died before its first call.
  const auto found = workers_.find(member.id);
  if (found == workers_.end()) return;
  Worker& worker = found->second;
  if (worker.member.incarnation != member.incarnation || worker.stage == Stage::kGone) return;
  if (worker.stage != Stage::kEvicted && would_repeat) {
    Fail(CauseFrom(worker, absl::InternalError(how), now), now);
  } else if (worker.stage != Stage::kEvicted) {
    Lose(worker, how, now);
  }
  MarkGone(worker, now);
  Advance(now);
}

void Membership::Abandon(int64_t node, const std::string& how, Instant now) {
  Cause cause = {.kind = fault::kRankLost, .what = absl::UnavailableError(how), .at = now};
  for (auto& [id, worker] : workers_) {
    if (id.node != node || worker.stage == Stage::kGone) continue;
    cause.subject = "machine " + id.host;
    if (worker.rank) cause.ranks.push_back(*worker.rank);
    worker.gets_replaced = false;
    MarkGone(worker, now);
  }
  if (cause.subject.empty() || over_) return;
  if (!cause.ranks.empty()) {
    absl::StrAppend(&cause.subject, " (", NameRanks(cause.ranks), ")");
    EndGroup(absl::AbortedError(ToFailure(cause).status.message()), now);
  }
  faults_.push_back(std::move(cause));
  Advance(now);
}

void Membership::Suspended(const Member& member, Instant now) {
  const auto found = workers_.find(member.id);
  if (found == workers_.end() || !found->second.last_heard) Admit(member, now).IgnoreError();
}

void Membership::Stop(Instant now) {
  is_stopping_ = true;
  spares_holders_until_ = std::min(spares_holders_until_, now + options_.heartbeat_timeout);
}

void Membership::Tick(Instant now, const std::set<int64_t>& silent_nodes) {
  const absl::Duration gap = now - std::exchange(last_tick_, now);
  if (gap > kLongestPollGap) Postpone(gap, now);
  if (over_) return;
  if (NeedsStateOf([&](const Worker& worker) { return !IsHeard(worker, now); }, now)) {
    if (gap > kLongestPollGap) return;
    holders_awaited_ += gap;
    return Postpone(gap, now);
  }
  holders_awaited_ = absl::ZeroDuration();
  if (std::ssize(workers_) < options_.ranks && now >= join_deadline_) {
    Fail({.kind = fault::kStall,
          .what = absl::DeadlineExceededError(
              absl::StrCat("only ", workers_.size(), " of ", options_.ranks, " workers joined in ",
                           absl::FormatDuration(options_.join_timeout)))},
         now);
  }
  for (auto& [id, worker] : workers_) {
    if (!silent_nodes.contains(id.node)) CheckDeadlines(worker, now);
  }
  for (const BarrierSequence& barriers : barriers_) {
    if (const auto trouble = barriers.CheckDeadline(now); trouble && health_.ok()) {
      Fail({.kind = trouble->kind, .ranks = trouble->ranks, .what = trouble->what}, now);
    }
  }
  Advance(now);
}

absl::Status Membership::HealthOf(int64_t generation) const {
  return generation == generation_ ? health_ : absl::AbortedError("the group has ended");
}

bool Membership::newcomer_waits() const {
  return health_.ok() && !must_stop_ && Count(Stage::kWaiting) > 0;
}

absl::StatusOr<std::optional<Assignment>> Membership::AssignmentOf(const Member& member,
                                                                   int64_t after) const {
  LS_TRY(CheckKnown(member));
  const Worker& worker = workers_.at(member.id);
  if (worker.stage == Stage::kRanked && after < generation_) {
    return Assignment{generation_, *worker.rank, size_, must_stop_,
                      !must_stop_ && size_ < options_.min_ranks};
  }
  if (over_) return absl::FailedPreconditionError("the job is over");
  return std::nullopt;
}

const std::vector<std::string>* Membership::BarrierValues(const Arrival& arrival) const {
  if (arrival.generation != generation_ || arrival.channel < 0 || arrival.channel >= kChannels) {
    return nullptr;
  }
  return barriers_[arrival.channel].Values(arrival.sequence);
}

bool Membership::HoldsLastState(int64_t node, Instant now) const {
  return !over_ &&
         NeedsStateOf([&](const Worker& worker) { return worker.member.id.node == node; }, now);
}

std::optional<Failure> Membership::SilenceOfHolders() const {
  // They had been silent for half of the timeout when the wait began.
  if (over_ || holders_awaited_ < options_.heartbeat_timeout / 2) return std::nullopt;
  Cause cause = {.kind = fault::kStall};
  for (const auto& [id, worker] : workers_) {
    if (worker.holds_state() && worker.rank) cause.ranks.push_back(*worker.rank);
  }
  cause.what = absl::DeadlineExceededError(absl::StrCat(
      "no heartbeat has come from ", NameRanks(cause.ranks), " for ",
      absl::FormatDuration(options_.heartbeat_timeout),
      " (cluster.heartbeat_timeout); the job waits, because no other rank holds the state"));
  return ToFailure(cause);
}

std::optional<Ending> Membership::ending() const {
  if (!over_) return std::nullopt;
  if (!fatal_)
    return Ending{.too_few_ranks = must_stop_ ? std::optional(size_) : std::nullopt,
                  .finished = finished_};
  if (yet_to_share_fatal_ != 0 || fatal_->subject.empty()) return Ending{ToFailure(*fatal_)};
  Cause shared = {.kind = fatal_->kind, .ranks = std::vector<int>(size_), .what = fatal_->what};
  std::iota(shared.ranks.begin(), shared.ranks.end(), 0);
  return Ending{ToFailure(shared)};
}

absl::Status Membership::CheckKnown(const Member& member) const {
  const auto found = workers_.find(member.id);
  if (found == workers_.end() || found->second.member.incarnation != member.incarnation ||
      found->second.stage == Stage::kEvicted || found->second.stage == Stage::kGone) {
    return absl::NotFoundError(Name(member.id) + " is no longer part of the job");
  }
  const int pid = found->second.member.pid;
  if (pid == 0 || pid == member.pid) return absl::OkStatus();
  return absl::AlreadyExistsError("another process has joined as " + Name(member.id));
}

// Notes that the worker is alive, and registers it if this is its first message.
absl::StatusOr<Membership::Worker*> Membership::Admit(const Member& member, Instant now) {
  if (!workers_.contains(member.id)) {
    if (std::ssize(workers_) == options_.ranks) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the job already has all its ", options_.ranks, " ranks"));
    }
    workers_[member.id] = {.member = member, .deadline = now + options_.join_timeout};
  }
  LS_TRY(CheckKnown(member));
  Worker& worker = workers_[member.id];
  if (!worker.last_heard) worker.member = member;
  worker.last_heard = now;
  if (now - std::exchange(worker.last_call, now) > options_.heartbeat_timeout / 2)
    worker.was_away_until = now;
  return &worker;
}

int Membership::Count(Stage stage) const {
  return static_cast<int>(std::ranges::count_if(
      workers_, [&](const auto& entry) { return entry.second.stage == stage; }));
}

// Counts the workers that have yet to join for the first time, whether started or not.
int Membership::CountComing() const {
  const auto replacements =
      std::ranges::count_if(workers_, [](const auto& entry) { return entry.second.gets_replaced; });
  return static_cast<int>(options_.ranks - std::ssize(workers_) + replacements) +
         Count(Stage::kStarting);
}

bool Membership::HasTooFewMachines() const {
  if (options_.min_machines == 1) return false;
  std::set<int64_t> nodes;
  for (const auto& [id, worker] : workers_) {
    if (worker.stage == Stage::kWaiting || worker.stage == Stage::kStarting || worker.gets_replaced)
      nodes.insert(id.node);
  }
  return std::ssize(nodes) < options_.min_machines;
}

// A worker that is not heard has missed several heartbeats, but may not be overdue yet.
bool Membership::IsHeard(const Worker& worker, Instant now) const {
  return worker.last_heard && now - *worker.last_heard <= options_.heartbeat_timeout / 2;
}

bool Membership::NeedsStateOf(absl::FunctionRef<bool(const Worker&)> is_chosen, Instant now) const {
  bool is_held = false;
  for (const auto& [id, worker] : workers_) {
    if (!worker.holds_state()) continue;
    if (is_chosen(worker)) {
      is_held = true;
    } else if (IsHeard(worker, now)) {
      return false;
    }
  }
  return is_held && now < spares_holders_until_;
}

Membership::Cause Membership::CauseFrom(const Worker& worker, absl::Status what, Instant now) {
  const Member& member = worker.member;
  const std::string kind = FaultKindOf(what);
  const std::string name = worker.rank ? absl::StrCat("rank ", *worker.rank)
                                       : absl::StrCat("worker ", member.id.local_rank);
  // The pid of a worker that has never called is unknown.
  const std::string pid = member.pid == 0 ? "" : absl::StrCat("pid ", member.pid, " ");
  return {.kind = kind.empty() ? fault::kRankLost : kind,
          .ranks = worker.rank ? std::vector{*worker.rank} : std::vector<int>(),
          .subject = absl::StrCat(name, " (", pid, "on ", member.id.host, ")"),
          .what = std::move(what),
          .lost = member,
          .at = now};
}

// A lost rank's own last heartbeat may be stale, but its peers stop at the step that it was in.
Failure Membership::ToFailure(const Cause& cause) const {
  return {cause.kind,
          cause.ranks,
          step_,
          {cause.what.code(), absl::StrCat(AtStep(step_), cause.subject,
                                           cause.subject.empty() ? "" : " ", cause.what.message())},
          cause.lost};
}

void Membership::Lose(Worker& worker, const std::string& how, Instant now) {
  if (over_) return;
  Cause cause = CauseFrom(worker, absl::UnavailableError(how), now);
  if (worker.stage == Stage::kRanked) {
    EndGroup(absl::AbortedError(ToFailure(cause).status.message()), now);
  }
  worker.gets_replaced = cause.replaced = restarts_left_ > 0 && !is_stopping_;
  if (cause.replaced) --restarts_left_;
  faults_.push_back(std::move(cause));
}

// Notes that the process can do nothing more, and starts its replacement if it gets one.
void Membership::MarkGone(Worker& worker, Instant now) {
  if (worker.rank) could_be_whole_ = false;
  worker.stage = Stage::kGone;
  if (!std::exchange(worker.gets_replaced, false) || over_ || fatal_) return;
  worker = {.member = {.id = worker.member.id, .incarnation = worker.member.incarnation + 1},
            .deadline = now + options_.join_timeout};
  decisions_.push_back({now, decision::Start{worker.member}});
}

// The survivors of one rank's error get to save their state in a last group. Any other fault could
// reach that group too, so none forms. The launchers decide whether workers may then save alone.
void Membership::Fail(Cause cause, Instant now) {
  if (over_) return;
  EndGroup(absl::AbortedError(ToFailure(cause).status.message()), now);
  is_stopping_ = true;
  if (cause.kind != fault::kRankLost) over_ = true;
  if (!fatal_) fatal_ = std::move(cause);
}

void Membership::EndGroup(const absl::Status& reason, Instant now) {
  if (!health_.ok()) return;
  health_ = reason;
  for (auto& [id, worker] : workers_) {
    if (worker.stage == Stage::kRanked) worker.deadline = now + options_.rejoin_timeout;
  }
}

void Membership::Postpone(absl::Duration delay, Instant now) {
  join_deadline_ += delay;
  for (BarrierSequence& barriers : barriers_) barriers.Postpone(delay);
  for (auto& [id, worker] : workers_) {
    worker.deadline += delay;
    if (worker.last_heard) worker.last_heard = std::min(*worker.last_heard + delay, now);
  }
}

void Membership::CheckDeadlines(Worker& worker, Instant now) {
  if (worker.stage == Stage::kGone) return;
  if (worker.stage == Stage::kEvicted) {
    // A process that even SIGKILL has not ended by the deadline will never run again.
    if (now >= worker.deadline) MarkGone(worker, now);
    return;
  }
  if (worker.last_heard && now - *worker.last_heard > options_.heartbeat_timeout) {
    Lose(worker,
         absl::StrCat("sent no heartbeat for ", absl::FormatDuration(options_.heartbeat_timeout),
                      " (cluster.heartbeat_timeout); it is frozen or cut off"),
         now);
  } else if (now >= worker.deadline &&
             !NeedsStateOf([&](const Worker& other) { return &other == &worker; }, now)) {
    const bool is_new = worker.stage == Stage::kStarting;
    Lose(worker,
         "did not join in " +
             absl::FormatDuration(is_new ? options_.join_timeout : options_.rejoin_timeout),
         now);
  } else {
    return;
  }
  worker.stage = Stage::kEvicted;
  worker.deadline = now + options_.join_timeout;
  decisions_.push_back({now, decision::Evict{worker.member}});
}

// Forms the next group, or ends the job, if the time has come.
void Membership::Advance(Instant now) {
  if (over_) return;
  // While the group is healthy, any faults are those of workers outside it.
  if (health_.ok()) return AnnounceFaults(must_stop_);
  if (Count(Stage::kRanked) > 0 || could_be_whole_) return;
  MendCutLink(now);
  CountFruitlessGroup(now);
  const int waiting = Count(Stage::kWaiting);
  const int possible = waiting + CountComing();
  if (possible == 0 && !fatal_ && was_departed_from_) {
    over_ = true;
  } else if (possible == 0 && !fatal_) {
    fatal_ = {.kind = fault::kRankLost, .what = absl::UnavailableError("no rank is left to go on")};
    if (!faults_.empty()) {
      fatal_ = std::move(faults_.back());
      faults_.pop_back();
      fatal_->what = absl::UnavailableError(
          absl::StrCat(fatal_->what.message(), ", and no rank is left to go on"));
    }
  }
  const bool must_stop =
      fatal_ || (is_stopping_ ? waiting : possible) < options_.min_ranks || HasTooFewMachines();
  AnnounceFaults(must_stop);
  if (fatal_ && (!has_formed_ || waiting == 0)) over_ = true;  // There is nothing to save.
  const bool saves_first = options_.saves_before_waiting && has_formed_ && waiting < size_;
  const int enough = must_stop || saves_first ? 1 : options_.min_ranks;
  if (!over_ && waiting >= (!has_formed_ && !is_stopping_ ? possible : enough))
    Form(must_stop, now);
}

// Goes on without one end of a cut link. If an end was lost, or was out of the coordinator's reach
// too, that explains the report, and the next group simply tries the link again.
void Membership::MendCutLink(Instant now) {
  std::optional<Cause> cut = std::exchange(cut_, std::nullopt);
  if (!cut) return;
  cut->ranks = FaultRanksOf(cut->what);
  std::ranges::sort(cut->ranks);
  std::vector<WorkerId> ends;
  for (const auto& [id, worker] : workers_) {
    if (worker.stage == Stage::kWaiting && worker.rank &&
        std::ranges::count(cut->ranks, *worker.rank) > 0 &&
        worker.was_away_until < cut->at - options_.heartbeat_timeout)
      ends.push_back(id);
  }
  if (ends.size() != 2) return;
  const std::string why =
      absl::StrCat("the link between ", ends[0].host, " and ", ends[1].host, " is cut");
  cut->subject = why + ":";
  cut->lost.reset();

  for (const WorkerId& end : ends) ++cuts_by_host_[end.host];
  const bool is_within_host = ends[0].host == ends[1].host;
  std::erase_if(ends, [&](const WorkerId& end) {
    return is_within_host || end.host == options_.server_host ||
           NeedsStateOf([&](const Worker& worker) { return worker.member.id.host == end.host; },
                        now);
  });
  if (ends.empty()) return Fail(*std::move(cut), now);
  // A host that is cut off from many goes first, and otherwise the one that came last.
  const std::string host = std::ranges::max(ends, {}, [&](const WorkerId& end) {
                             return std::pair(cuts_by_host_[end.host], end);
                           }).host;
  for (auto& [id, worker] : workers_) {
    if (id.host != host) continue;
    worker.gets_replaced = false;
    MarkGone(worker, now);
  }
  cut->what = absl::UnavailableError(absl::StrCat(cut->what.message(), "; ", host, " is left out"));
  faults_.push_back(*std::move(cut));
  left_out_.push_back({host, why});
}

// A group that ended with an error, though nobody was lost, may well do so again.
void Membership::CountFruitlessGroup(Instant now) {
  std::optional<Cause> member_error = std::exchange(member_error_, std::nullopt);
  if (!member_error || is_being_repaired_ || !faults_.empty()) return;
  member_error->kind = fault::kBadLink;
  member_error->subject += " reports:";
  member_error->lost.reset();
  if (std::exchange(fruitless_step_, step_) != step_) fruitless_groups_ = 0;
  if (++fruitless_groups_ < kMaxFruitlessGroups) return faults_.push_back(*std::move(member_error));
  member_error->what = {member_error->what.code(),
                        absl::StrCat(member_error->what.message(), ", ", kMaxFruitlessGroups,
                                     " times in a row; try another cluster.communicator")};
  Fail(*std::move(member_error), now);
}

void Membership::AnnounceFaults(bool must_stop) {
  for (const Cause& cause : std::exchange(faults_, {})) {
    decisions_.push_back(
        {cause.at, decision::Survived{ToFailure(cause), cause.replaced, must_stop}});
  }
}

void Membership::Form(bool must_stop, Instant now) {
  decision::Formed formed = {++generation_};
  for (auto& [id, worker] : workers_) {
    worker.rank.reset();
    if (worker.stage != Stage::kWaiting) continue;
    worker.stage = Stage::kRanked;
    worker.rank = formed.members.size();
    formed.members.push_back(worker.member);
  }
  size_ = static_cast<int>(formed.members.size());
  must_stop_ = must_stop;
  health_ = absl::OkStatus();
  could_be_whole_ = has_formed_ = true;
  was_departed_from_ = false;
  is_being_repaired_ = false;
  if (!fatal_) step_ = 0;  // A group with no survivor goes back to a checkpoint.
  barriers_.fill(BarrierSequence(size_));
  decisions_.push_back({now, std::move(formed)});
}

}  // namespace lockstep
