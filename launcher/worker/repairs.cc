#include "launcher/worker/repairs.h"

#include <algorithm>

#include "core/base/fault.h"
#include "core/collective/ladder.h"
#include "core/collective/link_check.h"
#include "launcher/protocol/encoding.h"
#include "launcher/protocol/events.h"
#include "launcher/protocol/rejections.h"
#include "launcher/system/log.h"

namespace lockstep {
namespace {

// A link that fails twice within this many steps is given up.
constexpr int64_t kProbationSteps = 100;

// Wrong weights matter most, and a checksum names a link where a wrong sum cannot.
int Weight(const absl::Status& finding) {
  const std::string kind = FaultKindOf(finding);
  return kind == fault::kReplicaMismatch ? 3
         : kind == fault::kBadLink       ? 2
         : kind == fault::kBadReduction  ? 1
                                         : 0;
}

}  // namespace

bool Repairs::CanTry(const absl::Status& error) { return Weight(error) > 0; }

void Repairs::Note(const absl::Status& finding, int64_t step) {
  if (Weight(finding) <= Weight(finding_)) return;
  finding_ = finding;
  finding_step_ = step;
}

absl::StatusOr<Repairs::Agreement> Repairs::Agree(Rendezvous& rendezvous, const Holdings& own) {
  Findings mine = {.finding = finding_,
                   .finding_step = finding_step_,
                   .rung = rung_,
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
    if (Weight(theirs.finding) > Weight(finding)) finding = theirs.finding;
    step = std::max(step, theirs.finding_step);
    rung_ = std::max(rung_, theirs.rung);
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
                                 std::string_view whence) {
  const Findings::LinkFailure previous = last_link_fault_;
  last_link_fault_ = std::max(previous, Findings::LinkFailure{rung_, step});
  // Each communicator starts with a clean record.
  if (previous.rung == rung_ && step - previous.step < kProbationSteps) {
    return StepDown(finding, step,
                    absl::StrCat("the second such fault within ", kProbationSteps, " steps"));
  }
  RecordFault(finding, step, "redo", absl::StrCat("the ranks try again ", whence));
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
  const Strings& ladder = file_.communicators;
  if (rung_ + 1 == std::ssize(ladder))
    return GiveUp(finding, absl::StrCat(", ", why), file_.communicator_is_named);
  ++rung_;
  RecordFault(finding, step, "fall_back",
              absl::StrCat(why, ", so communicator ", ladder[rung_], " takes over from ",
                           ladder[rung_ - 1]));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Communicator>> Repairs::Connect(Rendezvous& rendezvous,
                                                               Device& device,
                                                               FaultInjector& fault_injector,
                                                               int64_t step, bool only_saves) {
  const Strings& ladder = file_.communicators;
  absl::Status rejections;
  for (int64_t rung = rung_; rung < std::ssize(ladder); ++rung) {
    const bool is_gone =
        only_saves && !(*registry_.Find<CommunicatorDef>(ladder[rung]))->outlives_peers;
    const std::string name = is_gone ? "tcp" : ladder[rung];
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
    if (flaw.ok()) {
      rung_ = rung;
      launcher_.AddRecord(Connected{name});
      if (!rejections.ok())
        RecordFault(rejections, step, "fall_back",
                    "now using " + DescribeCommunicator(registry_, name, device));
      return communicator;
    }
    if (IsLossOfGroup(flaw)) return absl::Status(flaw.code(), flaw.message());
    if (absl::IsUnimplemented(flaw) && rung + 1 < std::ssize(ladder)) continue;
    if (FaultKindOf(flaw) != fault::kBadLink) return flaw;
    AddRejection(rejections, name, flaw);
  }
  return GiveUp(rejections, "", file_.communicator_is_named);
}

void Repairs::RecordFault(const absl::Status& finding, int64_t step, std::string_view action,
                          std::string_view remedy) {
  RunEvent event = FindingEvent(finding, step, action, remedy);
  Log(FormatEvent(event));
  launcher_.AddRecord(std::move(event));
}

}  // namespace lockstep
