#include "launcher/worker/repairs.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "launcher/protocol/encoding.h"
#include "launcher/protocol/events.h"
#include "launcher/system/log.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

// A rank's memory that is damaged this often between two snapshots ends the job.
constexpr int64_t kMostDamages = 3;

// Each kind can cause findings of the kinds below it. A checksum names a link where a wrong sum
// cannot. From kReplicasDiffer up, the state is spoiled.
enum class Severity { kNone, kWrongSum, kBadLink, kReplicasDiffer, kDamage, kBadCompute };

Severity SeverityOf(const absl::Status& finding, bool is_damage) {
  const std::string kind = FaultKindOf(finding);
  return kind == fault::kBadCompute        ? Severity::kBadCompute
         : is_damage                       ? Severity::kDamage
         : kind == fault::kReplicaMismatch ? Severity::kReplicasDiffer
         : kind == fault::kBadLink         ? Severity::kBadLink
         : kind == fault::kBadReduction    ? Severity::kWrongSum
                                           : Severity::kNone;
}
Severity SeverityOf(const absl::Status& finding) { return SeverityOf(finding, IsDamage(finding)); }
Severity SeverityOf(const Findings& findings) {
  return SeverityOf(findings.finding, findings.is_damage);
}

absl::Status WithDetail(const absl::Status& finding, std::string_view detail) {
  return AsFault(FaultKindOf(finding), {finding.code(), absl::StrCat(finding.message(), detail)},
                 FaultRanksOf(finding));
}

}  // namespace

bool Repairs::CanTry(const absl::Status& error) { return SeverityOf(error) > Severity::kNone; }

void Repairs::Note(const absl::Status& finding, int64_t step) {
  if (is_incurable_ || SeverityOf(finding) <= SeverityOf(finding_)) return;
  finding_ = finding;
  finding_step_ = step;
  if (SeverityOf(finding) != Severity::kBadCompute) return;
  const std::vector<int> suspects = FaultRanksOf(finding);
  is_incurable_ = std::ssize(suspects) == size_;
  is_suspect_ = std::ranges::count(suspects, rank_) > 0;
}

absl::StatusOr<Repairs::Agreement> Repairs::Agree(Rendezvous& rendezvous, const Holdings& own,
                                                  absl::FunctionRef<absl::Status()> roll_back) {
  rank_ = rendezvous.rank();
  size_ = rendezvous.size();
  Findings mine = {.finding = finding_,
                   .finding_step = finding_step_,
                   .rung = ladder_.rung(),
                   .last_link_fault = ladder_.last_failure(),
                   .last_roll_back = last_roll_back_,
                   .agreed_step = own.agreed_step,
                   .unsaved_best = own.unsaved_best,
                   .is_damage = IsDamage(finding_),
                   .is_incurable = is_incurable_,
                   .damage_roll_backs = damage_roll_backs_};
  if (own.position) mine.progress = 2 * own.position->steps + (own.position->settled ? 1 : 0);
  LS_TRY_ASSIGN(const auto messages,
                rendezvous.Exchange("findings", EncodeMessage(mine), kSetupTimeout));
  Findings gravest;
  int64_t step = 0;
  int64_t agreed_step = -1;
  bool unsaved_best = false;
  int64_t most_progress = -1;
  int64_t least_progress = INT64_MAX;
  for (const std::string& message : messages) {
    LS_TRY_ASSIGN(const Findings theirs, DecodeMessage<Findings>(message));
    if (std::pair(theirs.is_incurable, SeverityOf(theirs)) >
        std::pair(gravest.is_incurable, SeverityOf(gravest))) {
      gravest = theirs;
    }
    step = std::max(step, theirs.finding_step);
    ladder_.CatchUp(theirs.rung, theirs.last_link_fault);
    last_roll_back_ = std::max(last_roll_back_, theirs.last_roll_back);
    damage_roll_backs_ = std::max(damage_roll_backs_, theirs.damage_roll_backs);
    agreed_step = std::max(agreed_step, theirs.agreed_step.value_or(-1));
    unsaved_best |= theirs.unsaved_best;
    most_progress = std::max(most_progress, theirs.progress.value_or(-1));
    least_progress = std::min(least_progress, theirs.progress.value_or(INT64_MAX));
  }

  const bool is_spoiled = SeverityOf(gravest) >= Severity::kReplicasDiffer;
  const bool is_state_lost = most_progress < 0;
  // Replicas at different steps cannot be compared, and taking the furthest could hide damage.
  const bool is_in_doubt = !gravest.finding.ok() && most_progress > least_progress;
  const bool rolls_back = is_spoiled || ((is_in_doubt || is_state_lost) && agreed_step >= 0);
  if (rolls_back) {
    // A finding is kept until all have rolled back, or a rank that had not could take the lead.
    LS_TRY(roll_back());
    const std::string device =
        absl::StrCat(device_.info().Label(), " of pid ", getpid(), " on ", HostName());
    LS_TRY_ASSIGN(Strings suspects,
                  rendezvous.Exchange("rolled back", is_suspect_ ? device : "", kSetupTimeout));
    std::erase(suspects, "");
    if (!suspects.empty())
      gravest.finding = WithDetail(gravest.finding, " (" + absl::StrJoin(suspects, "; ") + ")");
  }
  finding_ = absl::OkStatus();
  finding_step_ = 0;
  if (is_spoiled) {
    LS_TRY(RepairState(gravest, step, agreed_step));
  } else if (!gravest.finding.ok()) {
    LS_TRY(RepairLink(
        gravest.finding, step,
        rolls_back ? absl::StrCat("from step ", agreed_step + 1) : "with nothing changed"));
  }
  return Agreement{unsaved_best, is_state_lost};
}

absl::Status Repairs::RepairLink(const absl::Status& finding, int64_t step,
                                 std::string_view from_where) {
  LS_TRY_ASSIGN(const std::string change, ladder_.NoteFailure(finding, step));
  if (change.empty()) {
    RecordFault(finding, step, "redo", absl::StrCat("the ranks try again ", from_where));
  } else {
    RecordFault(finding, step, "fall_back", change);
  }
  return absl::OkStatus();
}

// All have rolled back: the bad rank's gradients have reached the others, so taking the majority's
// weights would only hide the damage.
absl::Status Repairs::RepairState(const Findings& gravest, int64_t step, int64_t agreed_step) {
  absl::Status finding = gravest.finding;
  std::string remedy = agreed_step < 0 ? "all ranks go back to the last checkpoint, or to the start"
                                       : absl::StrCat("all ranks go back to step ", agreed_step,
                                                      ", which passed the checks");
  const int64_t target = std::max(agreed_step, file_.job.start.steps);
  is_incurable_ = gravest.is_incurable;
  if (SeverityOf(gravest) == Severity::kReplicasDiffer && !is_incurable_) {
    if (std::exchange(last_roll_back_, target) == target) {
      const std::string why = absl::StrCat("for the second time since step ", target);
      LS_TRY_ASSIGN(const std::string change, ladder_.StepDown(finding, why));
      RecordFault(finding, step, "fall_back", change);
    }
  } else if (gravest.is_damage && !is_incurable_) {
    if (damage_roll_backs_.step < target) damage_roll_backs_ = {target};
    is_incurable_ = ++damage_roll_backs_.count >= kMostDamages;
  } else if (!is_incurable_) {
    remedy += ", and go on without the faulty device";
  }
  RecordFault(finding, step, "roll_back", remedy);
  if (!is_incurable_) return absl::OkStatus();
  if (!gravest.is_incurable) {
    finding = WithDetail(finding, absl::StrCat(", ", kMostDamages, " times since step ", target,
                                               "; that memory is faulty"));
  }
  is_suspect_ = false;  // The finding names the devices already.
  finding_ = finding;
  finding_step_ = step;
  return absl::OkStatus();
}

// A communicator such as MPI is unusable once a peer is gone, so the survivors save over tcp.
Ladder Repairs::LadderForSaving() const {
  Strings names = file_.communicators;
  for (std::string& name : names) {
    if (!(*registry_.Find<CommunicatorDef>(name))->outlives_peers) name = "tcp";
  }
  Ladder ladder(std::move(names), file_.communicator_is_named);
  ladder.CatchUp(ladder_.rung(), {});
  return ladder;
}

absl::StatusOr<std::unique_ptr<Communicator>> Repairs::Connect(Rendezvous& rendezvous,
                                                               Device& device,
                                                               FaultInjector& fault_injector,
                                                               int64_t step, bool only_saves) {
  const auto tap_for = [&](const std::string& name) {
    return fault_injector.TapFor(name, rendezvous.rank());
  };
  Ladder ladder = only_saves ? LadderForSaving() : ladder_;
  absl::Status rejections;
  const absl::Time start = absl::Now();
  LS_TRY_ASSIGN(std::unique_ptr<Communicator> chosen,
                ConnectBest(registry_, ladder, rendezvous, device,
                            {file_.algorithm, file_.job.checks.links, tap_for}, rejections));
  if (file_.job.checks.links) {
    Log("checked the links of ", ladder.name(), " in ",
        absl::ToDoubleMilliseconds(absl::Now() - start), " ms");
  }
  ladder_.CatchUp(ladder.rung(), {});
  launcher_.AddRecord(Connected{ladder.name()});
  if (!rejections.ok()) {
    RecordFault(rejections, step, "fall_back",
                "now using " + DescribeCommunicator(registry_, ladder.name(), device));
  }
  return chosen;
}

void Repairs::RecordFault(const absl::Status& finding, int64_t step, std::string_view action,
                          std::string_view remedy) {
  RunEvent event = FindingEvent(finding, step, action, remedy);
  Log(FormatEvent(event));
  launcher_.AddRecord(std::move(event));
}

}  // namespace lockstep
