#include "comm/group.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "backends/cpu/plain/device.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/collective/error_text.h"

namespace lockstep::comm {
namespace {

// After this long, a rank says what it is waiting in.
constexpr absl::Duration kNotableWait = absl::Seconds(60);
// Once the job is lost, the ranks get this long to say where they are.
constexpr absl::Duration kTimeToTestify = absl::Seconds(10);

// Each kind of failure can cause those before it, on other ranks.
enum class Gravity { kNone, kLostPeer, kWrongSum, kBadLink, kBeyondRepair };

Gravity GravityOf(const absl::Status& failure) {
  const std::string kind = FaultKindOf(failure);
  return failure.ok()                                   ? Gravity::kNone
         : kind == fault::kBadLink                      ? Gravity::kBadLink
         : kind == fault::kBadReduction                 ? Gravity::kWrongSum
         : kind.empty() && absl::IsUnavailable(failure) ? Gravity::kLostPeer
                                                        : Gravity::kBeyondRepair;
}

int64_t NanosecondsSince(std::chrono::steady_clock::time_point start) {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

struct Group::Testimony {
  int64_t transactions = 0;
  int64_t calls = 0;
  std::string whereabouts;
  absl::Status failure;
};

Group::Group(const Registry& registry, GroupOptions options)
    : registry_(registry),
      options_(std::move(options)),
      device_(cpu::NewDevice()),
      ladder_(CommunicatorLadder(registry, cpu::kDeviceKind), /*is_named=*/false),
      drills_(options_.drills, ladder_.name(),
              [this](const Drill& drill) { options_.report("drill fired: " + drill.text); }),
      times_(options_.size) {}

absl::Status Group::Connect() {
  SetDeadline(options_.timeout);
  const auto store = std::make_shared<StoreRendezvous>(options_.rank, options_.size,
                                                       options_.location, options_.token,
                                                       options_.share, [this] { return Health(); });
  LS_TRY_ASSIGN(channel_, ConnectPeerChannel(registry_, store, *device_));
  return Reconnect();
}

void Group::SetDeadline(absl::Duration timeout) {
  since_ = Clock::now();
  patience_ = timeout;
  has_noted_wait_ = false;
}

absl::Status Group::Health() {
  if (is_aborted_)
    return absl::CancelledError(absl::StrCat("rank ", options_.rank, " aborted the group"));
  const absl::Duration waited = absl::Nanoseconds(NanosecondsSince(since_));
  const auto say = [&](absl::Duration time) {
    return absl::StrCat("rank ", options_.rank, " has waited ", absl::ToDoubleSeconds(time), " s");
  };
  if (waited > patience_) return absl::DeadlineExceededError(say(patience_));
  if (waited > kNotableWait && !std::exchange(has_noted_wait_, true))
    options_.report(absl::StrCat(say(kNotableWait), " for other ranks, and ", whereabouts_));
  return absl::OkStatus();
}

absl::Status Group::Reconnect() {
  connection_.reset();
  const auto tap_for = [&](const std::string& name) { return drills_.TapFor(name, options_.rank); };
  absl::Status rejections;
  LS_TRY_ASSIGN(auto communicator, ConnectBest(registry_, ladder_, *channel_.rendezvous, *device_,
                                               {.tap_for = tap_for}, rejections));
  connection_.emplace(std::move(communicator));
  if (!rejections.ok()) ReportFault(rejections, "now using " + ladder_.name());
  return absl::OkStatus();
}

void Group::Begin(std::string_view call) {
  const auto [description, site] =
      std::pair<std::string_view, std::string_view>(absl::StrSplit(call, absl::MaxSplits('\n', 1)));
  whereabouts_ = absl::StrCat("is in ", description, site);
  drills_.BeginStep(++calls_);
  unannounced_ = HashBytes(description);
  timed_until_ = Clock::now();
}

absl::Status Group::Transact(Attempt attempt) {
  for (bool is_done = false; !is_done;) {
    // Such an error may be older than this call, and could not say where any rank is.
    if (FaultKindOf(error_) == fault::kRankLost) {
      return {error_.code(),
              absl::StrCat(error_.message(), "; rank ", options_.rank, " ", whereabouts_)};
    }
    LS_TRY(error_);
    SetDeadline(options_.timeout);
    absl::Status failure = is_aborted_ ? Health() : Announce();
    if (failure.ok()) failure = attempt(*connection_);
    const bool has_result = failure.ok();
    if (has_result) failure = HoldBallot();
    if (failure.ok()) break;
    const absl::StatusOr<bool> has_passed = Recover(failure);
    error_ = has_passed.status();
    // A peer that came through the ballot may have ended since. This rank's result is still right.
    is_done = has_passed.value_or(has_result);
    CHECK(has_result || !is_done);
  }
  ++transactions_;
  unannounced_.reset();
  return absl::OkStatus();
}

absl::Status Group::Announce() {
  if (!unannounced_) return absl::OkStatus();
  const Clock::time_point start = Clock::now();
  const auto calls = connection_->checked.Gather(*unannounced_, "a call's description");
  waited_ += NanosecondsSince(start);
  LS_TRY(calls.status());
  if (std::ranges::count(*calls, *unannounced_) == options_.size) return absl::OkStatus();
  return AsFault(fault::kCollectiveMismatch,
                 absl::FailedPreconditionError("the ranks have called different collectives"));
}

absl::Status Group::HoldBallot() {
  const CallTimes::Spent own = {waited_, NanosecondsSince(timed_until_) - waited_};
  timed_until_ = Clock::now();
  waited_ = 0;
  LS_TRY_ASSIGN(const auto all, connection_->checked.Gather(own, "a ballot"));
  times_.Add(all);
  return absl::OkStatus();
}

void Group::Tend(std::string_view site) {
  if (!error_.ok()) return;
  whereabouts_ = absl::StrCat("is in no collective of this group, but", site);
  SetDeadline(options_.timeout);
  const absl::Status failure = connection_->communicator->ProbePeers();
  if (!failure.ok()) error_ = Recover(failure).status();
}

absl::StatusOr<bool> Group::Recover(const absl::Status& failure) {
  connection_->communicator->Abort(failure);
  const bool is_lost = GravityOf(failure) == Gravity::kBeyondRepair;
  SetDeadline(is_lost ? kTimeToTestify : options_.timeout);
  const absl::StatusOr<std::vector<Testimony>> testimonies = Meet(failure);
  if (!testimonies.ok()) {
    const absl::Status& cause = testimonies.status();
    const bool is_news = is_lost && !absl::IsCancelled(failure) && failure != cause;
    const std::string text = absl::StrCat(
        is_news ? absl::StrCat(failure.message(), "; asking why, ") : "", cause.message(),
        absl::IsUnavailable(cause) ? ", which has ended or failed" : "");
    return AsFault(fault::kRankLost, {cause.code(), text});
  }
  const absl::Status& finding =
      std::ranges::max_element(*testimonies, {}, [](const Testimony& testimony) {
        return GravityOf(testimony.failure);
      })->failure;
  if (GravityOf(finding) == Gravity::kBeyondRepair) return Explain(finding, *testimonies);

  const int64_t call = std::ranges::max(*testimonies, {}, &Testimony::calls).calls;
  LS_TRY(NoteFault(ladder_, finding, call));
  LS_TRY(Reconnect());
  return std::ranges::max(*testimonies, {}, &Testimony::transactions).transactions > transactions_;
}

absl::StatusOr<std::vector<Group::Testimony>> Group::Meet(const absl::Status& failure) {
  const std::string own = absl::StrJoin(
      std::tuple(transactions_, calls_, whereabouts_, ErrorAsText(failure)), std::string(1, '\0'));
  LS_TRY_ASSIGN(const auto texts, channel_.rendezvous->Exchange("testimonies", own, kSetupTimeout));
  std::vector<Testimony> testimonies;
  for (const std::string& text : texts) {
    const std::vector<std::string> fields = absl::StrSplit(text, absl::MaxSplits('\0', 3));
    testimonies.push_back({std::stoll(fields.at(0)), std::stoll(fields.at(1)), fields.at(2),
                           ErrorFromText(fields.at(3))});
  }
  return testimonies;
}

absl::Status Group::Explain(const absl::Status& finding,
                            std::span<const Testimony> testimonies) const {
  std::map<std::string_view, std::vector<int>> ranks_at;
  for (int rank = 0; rank < options_.size; ++rank)
    ranks_at[testimonies[rank].whereabouts].push_back(rank);
  std::string text(finding.message());
  for (int rank = 0; rank < options_.size; ++rank) {
    const std::vector<int>& alike = ranks_at[testimonies[rank].whereabouts];
    if (alike.front() != rank) continue;
    absl::StrAppend(&text, "\n  ", alike.size() > 1 ? "each of " : "", NameRanks(alike), " ",
                    testimonies[rank].whereabouts);
  }
  return AsFault(FaultKindOf(finding), {finding.code(), text});
}

absl::Status Group::NoteFault(Ladder& ladder, const absl::Status& finding, int64_t call) const {
  LS_TRY_ASSIGN(const std::string change, ladder.NoteFailure(finding, call, "collectives"));
  ReportFault(finding, change.empty() ? "the ranks check their links and try again" : change);
  return absl::OkStatus();
}

void Group::ReportFault(const absl::Status& finding, std::string_view remedy) const {
  if (options_.rank == 0) options_.report(absl::StrCat(finding.message(), "; ", remedy));
}

void Group::Summarize() const {
  if (options_.rank == 0 && options_.size > 1 && times_.is_notable())
    options_.report(times_.Summarize(calls_));
}

}  // namespace lockstep::comm
