#include "core/collective/ladder.h"

#include <algorithm>

#include "core/base/fault.h"
#include "core/collective/host_staging.h"
#include "core/collective/link_check.h"

namespace lockstep {
namespace {

bool IsStaged(const CommunicatorDef& def, const Device& device) {
  return def.device_kind.empty() && !device.info().has_host_memory;
}

// Gives the same finding with another message.
absl::Status Reworded(const absl::Status& finding, const std::string& message) {
  return AsFault(FaultKindOf(finding), absl::DataLossError(message), FaultRanksOf(finding));
}

}  // namespace

std::vector<std::string> CommunicatorLadder(const Registry& registry,
                                            std::string_view device_kind) {
  const auto def = [&](const std::string& name) { return *registry.Find<CommunicatorDef>(name); };
  std::vector<std::string> names = registry.Names<CommunicatorDef>();
  std::erase_if(names, [&](const std::string& name) {
    return !def(name)->device_kind.empty() && def(name)->device_kind != device_kind;
  });
  std::ranges::stable_sort(names, std::greater<>(), [&](const std::string& name) {
    return std::pair(!def(name)->device_kind.empty(), def(name)->priority);
  });
  return names;
}

void Ladder::CatchUp(int64_t rung, Failure last_failure) {
  rung_ = std::max(rung_, rung);
  last_failure_ = std::max(last_failure_, last_failure);
}

absl::Status Ladder::Choose(Check check, absl::Status& rejections) {
  rejections = absl::OkStatus();
  for (int64_t rung = rung_; rung < std::ssize(names_); ++rung) {
    absl::Status flaw = check(names_[rung]);
    if (flaw.ok()) {
      rung_ = rung;
      return flaw;
    }
    if (absl::IsUnimplemented(flaw) && rung + 1 < std::ssize(names_)) continue;
    if (FaultKindOf(flaw) != fault::kBadLink) return flaw;
    const std::string text =
        absl::StrCat("communicator ", names_[rung], " failed its check: ", flaw.message());
    rejections = rejections.ok()
                     ? Reworded(flaw, text)
                     : Reworded(rejections, absl::StrCat(rejections.message(), "; ", text));
  }
  return GiveUp(rejections, "");
}

absl::StatusOr<std::string> Ladder::StepDown(const absl::Status& finding, std::string_view why) {
  if (rung_ + 1 == std::ssize(names_)) return GiveUp(finding, absl::StrCat(", ", why));
  ++rung_;
  return absl::StrCat(why, ", so communicator ", name(), " takes over from ", names_[rung_ - 1]);
}

absl::StatusOr<std::string> Ladder::NoteFailure(const absl::Status& finding, int64_t step,
                                                std::string_view steps) {
  constexpr int64_t kProbation = 100;
  const Failure previous = last_failure_;
  last_failure_ = std::max(previous, Failure{rung_, step});
  // Each communicator starts with a clean record.
  if (previous.rung != rung_ || step - previous.step >= kProbation) return "";
  return StepDown(finding, absl::StrCat("the second such fault within ", kProbation, " ", steps));
}

absl::Status Ladder::GiveUp(const absl::Status& finding, std::string_view why) const {
  return Reworded(
      finding,
      absl::StrCat(
          finding.message(), why,
          is_named_
              ? "; set cluster.communicator: auto to fall back to another, or run `lockstep doctor`"
              : "; no other communicator is left, so run `lockstep doctor`"));
}

absl::StatusOr<std::unique_ptr<Communicator>> ConnectCommunicator(const Registry& registry,
                                                                  std::string_view name,
                                                                  Rendezvous& rendezvous,
                                                                  Device& device, LinkTap* tap,
                                                                  const std::string& algorithm) {
  LS_TRY_ASSIGN(const CommunicatorDef* def, registry.Find<CommunicatorDef>(name));
  const auto& connect =
      def->algorithms.contains(algorithm) ? def->algorithms.at(algorithm) : def->connect;
  LS_TRY_ASSIGN(std::unique_ptr<Communicator> communicator, connect(rendezvous, device, tap));
  if (!IsStaged(*def, device)) return communicator;
  return StageThroughHost(std::move(communicator), device);
}

absl::StatusOr<std::unique_ptr<Communicator>> ConnectBest(const Registry& registry, Ladder& ladder,
                                                          Rendezvous& rendezvous, Device& device,
                                                          const ConnectOptions& options,
                                                          absl::Status& rejections) {
  std::unique_ptr<Communicator> chosen;
  const auto check = [&](const std::string& name) -> absl::Status {
    auto communicator = ConnectCommunicator(registry, name, rendezvous, device,
                                            options.tap_for(name), options.algorithm);
    absl::Status flaw = communicator.status();
    if (options.checks_links) {
      LS_TRY_ASSIGN(const LinkVerdict verdict, CheckLinks(communicator, rendezvous, device));
      flaw = verdict.ToStatus();
    }
    if (flaw.ok()) chosen = *std::move(communicator);
    if (FaultKindOf(flaw) == fault::kCutLink) return flaw;
    // A lost peer is no fault of the link, so the error loses its mark.
    return IsLossOfGroup(flaw) ? absl::Status(flaw.code(), flaw.message()) : flaw;
  };
  LS_TRY(ladder.Choose(check, rejections));
  return chosen;
}

std::string DescribeCommunicator(const Registry& registry, std::string_view name,
                                 const Device& device) {
  const bool is_staged = IsStaged(**registry.Find<CommunicatorDef>(name), device);
  return absl::StrCat(name, is_staged ? " (staged through host memory)" : "");
}

}  // namespace lockstep
