#include "launcher/worker/repairs.h"

#include <algorithm>

#include "core/base/fault.h"
#include "core/collective/link_check.h"
#include "launcher/protocol/encoding.h"
#include "launcher/protocol/events.h"
#include "launcher/system/log.h"

namespace lockstep {
namespace {

// A link that fails twice within this many steps is given up.
constexpr int64_t kProbationSteps = 100;

// Wrong weights matter most, and a checksum names a link where a wrong sum cannot.
int Severity(const absl::Status& finding) {
  const std::string kind = FaultKindOf(finding);
  return kind == fault::kReplicaMismatch ? 3
         : kind == fault::kBadLink       ? 2
         : kind == fault::kBadReduction  ? 1
                                         : 0;
}

}  // namespace

bool Repairs::CanTry(const absl::Status& error) { return Severity(error) > 0; }

void Repairs::Note(const absl::Status& finding, int64_t step) {
  if (Severity(finding) <= Severity(finding_)) return;
  finding_ = finding;
  finding_step_ = step;
}

absl::StatusOr<Repairs::Agreement> Repairs::Agree(Rendezvous& rendezvous, const Holdings& own) {
  Findings mine = {.finding = finding_,
                   .finding_step = finding_step_,
                   .rung = ladder_.rung(),
                   .last_link_fault = last_link_fault_,
                   .last_roll_back = last_roll_back_,
                   .agreed_step = own.agreed_step,
                   .unsaved_best = own.unsaved_best};
  if (own.position) mine.progress = 2 * own.position->steps + (own.position->settled ? 1 : 0);
  LS_TRY_ASSIGN(const auto messages,
                rendezvous.Exchange("findings", EncodeMessage(mine), kSetupTimeout));
  absl::Status finding;
  int64_t step = 0;
  int64_t agreed_step = -1;
  bool unsaved_best = false;
  int64_t most_progress = -1;
  int64_t least_progress = INT64_MAX;
  for (const std::string& message : messages) {
    LS_TRY_ASSIGN(const Findings theirs, DecodeMessage<Findings>(message));
    if (Severity(theirs.finding) > Severity(finding)) finding = theirs.finding;
    step = std::max(step, theirs.finding_step);
    ladder_.MoveTo(std::max(ladder_.rung(), theirs.rung));
    last_link_fault_ = std::max(last_link_fault_, theirs.last_link_fault);
    last_roll_back_ = std::max(last_roll_back_, theirs.last_roll_back);
    agreed_step = std::max(agreed_step, theirs.agreed_step.value_or(-1));
    unsaved_best |= theirs.unsaved_best;
    most_progress = std::max(most_progress, theirs.progress.value_or(-1));
    least_progress = std::min(least_progress, theirs.progress.value_or(INT64_MAX));
  }
  finding_ = absl::OkStatus();
  finding_step_ = 0;

  bool rolls_back = FaultKindOf(finding) == fault::kReplicaMismatch;
  if (rolls_back) {
    LS_TRY(RepairReplicas(finding, step, agreed_step));
  } else if (!finding.ok()) {
    // Replicas at different steps cannot be compared, and taking the furthest could hide damage.
    rolls_back = most_progress > least_progress && agreed_step >= 0;
    LS_TRY(RepairLink(
        finding, step,
        rolls_back ? absl::StrCat("from step ", agreed_step + 1) : "with nothing changed"));
  }
  return Agreement{rolls_back, unsaved_best};
}

absl::Status Repairs::RepairLink(const absl::Status& finding, int64_t step,
                                 std::string_view from_where) {
  const Findings::LinkFailure previous = last_link_fault_;
  last_link_fault_ = std::max(previous, Findings::LinkFailure{ladder_.rung(), step});
  // Each communicator starts with a clean record.
  if (previous.rung == ladder_.rung() && step - previous.step < kProbationSteps) {
    return StepDown(finding, step,
                    absl::StrCat("the second such fault within ", kProbationSteps, " steps"));
  }
  RecordFault(finding, step, "redo", absl::StrCat("the ranks try again ", from_where));
  return absl::OkStatus();
}

// All roll back: the bad replica's gradients have reached the others, so taking the majority's
// weights would only hide the damage.
absl::Status Repairs::RepairReplicas(const absl::Status& finding, int64_t step,
                                     int64_t agreed_step) {
  if (agreed_step < 0) return finding;
  if (std::exchange(last_roll_back_, agreed_step) == agreed_step) {
    LS_TRY(StepDown(finding, step, absl::StrCat("for the second time since step ", agreed_step)));
  }
  RecordFault(finding, step, "roll_back",
              absl::StrCat("all ranks go back to step ", agreed_step, ", where they last agreed"));
  return absl::OkStatus();
}

absl::Status Repairs::StepDown(const absl::Status& finding, int64_t step, std::string_view why) {
  const std::string failed = ladder_.name();
  LS_TRY(ladder_.StepDown(finding, why));
  RecordFault(finding, step, "fall_back",
              absl::StrCat(why, ", so communicator ", ladder_.name(), " takes over from ", failed));
  return absl::OkStatus();
}

// A communicator such as MPI is unusable once a peer is gone, so the survivors save over tcp.
Ladder Repairs::LadderForSaving() const {
  Strings names = file_.communicators;
  for (std::string& name : names) {
    if (!(*registry_.Find<CommunicatorDef>(name))->outlives_peers) name = "tcp";
  }
  Ladder ladder(std::move(names), file_.communicator_is_named);
  ladder.MoveTo(ladder_.rung());
  return ladder;
}

absl::StatusOr<std::unique_ptr<Communicator>> Repairs::Connect(Rendezvous& rendezvous,
                                                               Device& device,
                                                               FaultInjector& fault_injector,
                                                               int64_t step, bool only_saves) {
  std::unique_ptr<Communicator> chosen;
  const auto check = [&](const std::string& name) -> absl::Status {
    auto communicator =
        ConnectCommunicator(registry_, name, rendezvous, device,
                            fault_injector.TapFor(name, rendezvous.rank()), file_.algorithm);
    absl::Status flaw = communicator.status();
    if (file_.job.checks.links) {
      const absl::Time start = absl::Now();
      LS_TRY_ASSIGN(const LinkVerdict verdict, CheckLinks(communicator, rendezvous, device));
      flaw = verdict.ToStatus();
      Log("checked the links of ", name, " in ", absl::ToDoubleMilliseconds(absl::Now() - start),
          " ms");
    }
    if (flaw.ok()) chosen = *std::move(communicator);
    if (FaultKindOf(flaw) == fault::kCutLink) return flaw;
    // A lost peer is no fault of the link, so the error loses its mark.
    return IsLossOfGroup(flaw) ? absl::Status(flaw.code(), flaw.message()) : flaw;
  };
  Ladder ladder = only_saves ? LadderForSaving() : ladder_;
  absl::Status rejections;
  LS_TRY(ladder.Choose(check, rejections));
  ladder_.MoveTo(ladder.rung());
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
