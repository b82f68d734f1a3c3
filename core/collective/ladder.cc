#include "core/collective/ladder.h"

#include <algorithm>

#include "core/base/fault.h"
#include "core/collective/host_staging.h"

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

absl::Status Ladder::StepDown(const absl::Status& finding, std::string_view why) {
  if (rung_ + 1 == std::ssize(names_)) return GiveUp(finding, absl::StrCat(", ", why));
  ++rung_;
  return absl::OkStatus();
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

std::string DescribeCommunicator(const Registry& registry, std::string_view name,
                                 const Device& device) {
  const bool is_staged = IsStaged(**registry.Find<CommunicatorDef>(name), device);
  return absl::StrCat(name, is_staged ? " (staged through host memory)" : "");
}

}  // namespace lockstep
