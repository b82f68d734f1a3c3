#include "launcher/worker/link_trial.h"

#include "core/collective/ladder.h"

namespace lockstep {

absl::StatusOr<LinkTrial> RunLinkTrial(const WorkerParts& parts, const std::string& name,
                                       Rendezvous& rendezvous) {
  LS_TRY_ASSIGN(const CommunicatorDef* def, parts.registry.Find<CommunicatorDef>(name));
  LS_TRY_ASSIGN(LinkVerdict verdict, CheckPaths(*def, rendezvous, parts.device));
  if (!verdict.is_complete) return LinkTrial{std::move(verdict)};
  auto communicator = ConnectCommunicator(parts.registry, name, rendezvous, parts.device,
                                          parts.fault_injector.TapFor(name, rendezvous.rank()),
                                          parts.file.algorithm);
  LS_TRY_ASSIGN(verdict, CheckLinks(communicator, rendezvous, parts.device));
  return LinkTrial{std::move(verdict), std::move(communicator).value_or(nullptr)};
}

}  // namespace lockstep
