#include "launcher/worker/repairs.h"

#include <array>
#include <cstring>

#include "core/base/fault.h"
#include "core/collective/ladder.h"
#include "core/collective/link_check.h"
#include "launcher/protocol/events.h"
#include "launcher/protocol/rejections.h"
#include "launcher/system/log.h"

namespace lockstep {
namespace {

// A link that fails twice within this many steps is given up.
constexpr int64_t kProbationSteps = 100;

// More steps than any run has, so that each communicator starts with a clean record.
constexpr int64_t kRungSpan = int64_t{1} << 56;

// What ranks merge by taking the largest.
enum Number {
  kRung,
  kLastLinkFault,
  kLastRollBack,
  kAgreedStep,
  kUnsavedBest,
  kFindingStep,
  kFurthest,
  kNegatedLeast,
  kNumbers
};
using Numbers = std::array<int64_t, kNumbers>;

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
  std::optional<int64_t> progress;
  if (own.position) progress = 2 * own.position->steps + (own.position->settled ? 1 : 0);
  Numbers most = {rung_,
                  last_link_fault_,
                  last_roll_back_,
                  own.agreed_step.value_or(-1),
                  own.unsaved_best ? 1 : 0,
                  finding_step_,
                  progress.value_or(-1),
                  -progress.value_or(INT64_MAX)};
  const std::string message =
      std::string(reinterpret_cast<const char*>(most.data()), sizeof(most)) + PackStatus(finding_);
  LS_TRY_ASSIGN(const auto messages, rendezvous.Exchange("findings", message, kSetupTimeout));
  absl::Status finding;
  for (const std::string& theirs : messages) {
    Numbers numbers;
    CHECK_GE(theirs.size(), sizeof(numbers));
    std::memcpy(numbers.data(), theirs.data(), sizeof(numbers));
    for (int i = 0; i < kNumbers; ++i) most[i] = std::max(most[i], numbers[i]);
    const absl::Status candidate = UnpackStatus(std::string_view(theirs).substr(sizeof(numbers)));
    if (Weight(candidate) > Weight(finding)) finding = candidate;
  }
  finding_ = absl::OkStatus();
  finding_step_ = 0;
  rung_ = most[kRung];
  last_link_fault_ = most[kLastLinkFault];
  last_roll_back_ = most[kLastRollBack];

  bool rolls_back = FaultKindOf(finding) == fault::kReplicaMismatch;
  if (rolls_back) {
    LS_TRY(RepairReplicas(finding, most[kFindingStep], most[kAgreedStep]));
  } else if (!finding.ok()) {
    // Replicas at different steps cannot be compared, and taking the furthest could hide damage.
    rolls_back = most[kFurthest] > -most[kNegatedLeast] && most[kAgreedStep] >= 0;
    LS_TRY(RepairLink(
        finding, most[kFindingStep],
        rolls_back ? absl::StrCat("from step ", most[kAgreedStep] + 1) : "with nothing changed"));
  }
  return Agreement{rolls_back, most[kUnsavedBest] > 0};
}

absl::Status Repairs::RepairLink(const absl::Status& finding, int64_t step,
                                 std::string_view whence) {
  const int64_t moment = rung_ * kRungSpan + step;
  const int64_t previous = std::exchange(last_link_fault_, std::max(last_link_fault_, moment));
  if (previous >= 0 && moment - previous < kProbationSteps) {
    return StepDown(finding, step,
                    absl::StrCat("the second such fault within ", kProbationSteps, " steps"));
  }
  Record(finding, step, "redo", absl::StrCat("the ranks try again ", whence));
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
  Record(finding, step, "roll_back",
         absl::StrCat("all ranks go back to step ", agreed_step, ", where they last agreed"));
  return absl::OkStatus();
}

absl::Status Repairs::StepDown(const absl::Status& finding, int64_t step, std::string_view why) {
  const Strings& ladder = file_.communicators;
  if (rung_ + 1 == std::ssize(ladder))
    return GiveUp(finding, absl::StrCat(", ", why), file_.communicator_is_named);
  ++rung_;
  Record(finding, step, "fall_back",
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
      launcher_.AddRecord(ConnectedEvent(name));
      if (!rejections.ok())
        Record(rejections, step, "fall_back",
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

void Repairs::Record(const absl::Status& finding, int64_t step, std::string_view action,
                     std::string_view remedy) {
  const std::string event = FindingEvent(finding, step, action, remedy);
  Log(event);
  launcher_.AddRecord(event);
}

}  // namespace lockstep
